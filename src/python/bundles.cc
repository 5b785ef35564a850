#include "python/bundles.h"

#include <array>
#include <utility>

#include "python/arguments.h"

namespace rk::python {
namespace {

struct Flag {
  const char* name;
  uint32_t bit;
  Field field{"Norm", name};
  Name key{name, intern(name).ptr()};
};

struct NormNames {
  Name bundle, weight, eps, form;
  const char* weight_in_errors;
};

// In a torch operator's schema, a norm's form is its flags, or this.
constexpr int64_t kNoNorm = -1;

constexpr const char* kPositions = "Positions or an array";

struct Vocabulary {
  Field cos{"Table", "cos"};
  Field sin{"Table", "sin"};
  Field ids{kPositions, "ids"};
  Field starts{kPositions, "starts"};
  Field cu_seqlens{kPositions, "cu_seqlens"};
  Field axis_map{kPositions, "axis_map"};
  Field weight{"Norm", "weight"};
  Field eps{"Norm", "eps"};
  Field k{"Cache", "k"};
  Field v{"Cache", "v"};
  Field slots{"Cache", "slots"};
  Field k_scale{"Cache", "k_scale"};
  Field v_scale{"Cache", "v_scale"};
  Field layout{"Cache", "layout"};
  std::array<Flag, 5> norm_flags{{{"divide", RK_NORM_DIVIDE},
                                  {"round_before_weight", RK_NORM_ROUND_BEFORE_WEIGHT},
                                  {"unit_offset", RK_NORM_UNIT_OFFSET},
                                  {"across_heads", RK_NORM_ACROSS_HEADS},
                                  {"after_rotation", RK_NORM_AFTER_ROTATION}}};
  // In the order of Norm::Of.
  std::array<NormNames, 4> norms{
      {{"q_norm"_name, "q_weight"_name, "q_eps"_name, "q_form"_name, "q_norm.weight"},
       {"k_norm"_name, "k_weight"_name, "k_eps"_name, "k_form"_name, "k_norm.weight"},
       {"v_norm"_name, "v_weight"_name, "v_eps"_name, "v_form"_name, "v_norm.weight"},
       {"norm"_name, "x_weight"_name, "x_eps"_name, "x_form"_name, "norm.weight"}}};
  // Each in the order of its C enum.
  Choice pairing{"pairing", {"half", "interleaved", "interleaved_to_half", "half_to_interleaved"}};
  Choice rounding{"rounding", {"fp32", "stepwise"}};
  Choice bad_position{"bad_position", {"error", "keep"}};
  Choice cache_layout{"cache.layout", {"paged", "head_major", "dense"}};
};

const Vocabulary& vocabulary() {
  static const Vocabulary words;
  return words;
}

}  // namespace

Rotation::Rotation(Call& call, const Arguments& arguments) {
  const Vocabulary& words = vocabulary();
  if (const nb::handle table = arguments.find("table"_name); table.is_valid()) {
    rotation_.cos = call.read_required("table.cos", words.cos("table", table));
    rotation_.sin = call.read_required("table.sin", words.sin("table", table));
    read_positions(call, arguments["positions"_name].value);
  } else {
    rotation_.cos = call.read_required("table.cos", arguments["cos"_name].value);
    rotation_.sin = call.read_required("table.sin", arguments["sin"_name].value);
    rk_positions& out = rotation_.positions;
    out.ids = call.read("positions", arguments["ids"_name].value);
    out.starts = call.read("positions.starts", arguments["starts"_name].value);
    out.cu_seqlens = call.read("positions.cu_seqlens", arguments["cu_seqlens"_name].value);
    read_axis_map(arguments["axis_map"_name].value);
  }
  rotation_.pairing = words.pairing(arguments["pairing"_name].value);
  rotation_.offset = arguments["offset"_name].integer();
  rotation_.rounding = words.rounding(arguments["rounding"_name].value);
  rotation_.bad_position = words.bad_position(arguments["bad_position"_name].value);
  rotation_.inverse = arguments["inverse"_name].flag() ? 1 : 0;
}

void Rotation::read_positions(Call& call, nb::handle positions) {
  const Vocabulary& words = vocabulary();
  rk_positions& out = rotation_.positions;
  if (positions.is_none() || framework_of(positions) != nullptr) {
    out.ids = call.read("positions", positions);
    return;
  }
  const auto get = [&](const Field& field) { return field("positions", positions); };
  out.ids = call.read("positions.ids", get(words.ids));
  out.starts = call.read("positions.starts", get(words.starts));
  out.cu_seqlens = call.read("positions.cu_seqlens", get(words.cu_seqlens));
  read_axis_map(get(words.axis_map));
}

void Rotation::read_axis_map(nb::handle axes) {
  if (axes.is_none()) return;
  if (PySequence_Check(axes.ptr()) == 0) {
    raise(PyExc_TypeError, "positions.axis_map must be a sequence of integers, got ",
          type_of(axes));
  }
  const nb::tuple entries(axes);
  if (entries.empty()) {
    raise(PyExc_ValueError, "positions.axis_map must have one entry per table column, got none");
  }
  axis_map_.reserve(entries.size());
  for (const nb::handle entry : entries) {
    const int64_t axis = to_integer("an entry of positions.axis_map", entry);
    if (!std::in_range<uint8_t>(axis)) {
      raise(PyExc_ValueError, "positions.axis_map must hold axes of positions.ids, got ", axis);
    }
    axis_map_.push_back(static_cast<uint8_t>(axis));
  }
  rotation_.positions.axis_map = axis_map_.data();
  rotation_.positions.axis_map_size = std::ssize(axis_map_);
}

Norm::Norm(Call& call, const Arguments& arguments, Of operand) {
  const Vocabulary& words = vocabulary();
  const NormNames& names = words.norms[operand];
  if (const nb::handle object = arguments.find(names.bundle); object.is_valid()) {
    if (object.is_none()) return;
    const char* name = names.bundle.text;
    norm_.weight = call.read(names.weight_in_errors, words.weight(name, object));
    norm_.eps = to_float("eps", words.eps(name, object));
    for (const Flag& flag : words.norm_flags) {
      if (to_bool(flag.name, flag.field(name, object))) norm_.flags |= flag.bit;
    }
  } else {
    const int64_t form = arguments[names.form].integer();
    if (form == kNoNorm) return;
    const int64_t limit = (int64_t{1} << words.norm_flags.size()) - 1;
    if (form < 0 || form > limit) {
      raise(PyExc_ValueError, "a norm's form must be from -1 to ", limit, ", got ", form);
    }
    norm_ = {call.read(names.weight_in_errors, arguments[names.weight].value),
             arguments[names.eps].real(), static_cast<uint32_t>(form)};
  }
  present_ = true;
}

rk_norm read_row_norm(Call& call, const Arguments& arguments) {
  rk_norm norm{call.read(arguments["weight"_name]), arguments["eps"_name].real()};
  for (const Flag& flag : vocabulary().norm_flags) {
    const nb::handle value = arguments.find(flag.key);
    if (value.is_valid() && to_bool(flag.name, value)) norm.flags |= flag.bit;
  }
  return norm;
}

nb::dict norm_flags() {
  nb::dict bits;
  for (const Flag& flag : vocabulary().norm_flags) bits[flag.name] = flag.bit;
  return bits;
}

rk_cache read_cache(Call& call, const Arguments& arguments) {
  const Vocabulary& words = vocabulary();
  const nb::handle cache = arguments.find("cache"_name);
  const auto get = [&](const Field& field, Name part) {
    return cache.is_valid() ? field("cache", cache) : nb::borrow(arguments[part].value);
  };
  return {.k = call.write_required("cache.k", get(words.k, "k_cache"_name)),
          .v = call.write("cache.v", get(words.v, "v_cache"_name)),
          .slots = call.read("cache.slots", get(words.slots, "slots"_name)),
          .k_scale = call.read("cache.k_scale", get(words.k_scale, "k_scale"_name)),
          .v_scale = call.read("cache.v_scale", get(words.v_scale, "v_scale"_name)),
          .layout = words.cache_layout(get(words.layout, "layout"_name))};
}

}  // namespace rk::python
