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
};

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

Rotation::Rotation(Call& call, nb::handle table, nb::handle positions) {
  const Vocabulary& words = vocabulary();
  rotation_.cos = call.read_required("table.cos", words.cos("table", table));
  rotation_.sin = call.read_required("table.sin", words.sin("table", table));

  rk_positions& out = rotation_.positions;
  if (positions.is_none() || framework_of(positions) != nullptr) {
    out.ids = call.read("positions", positions);
    return;
  }
  const auto get = [&](const Field& field) { return field("positions", positions); };
  out.ids = call.read("positions.ids", get(words.ids));
  out.starts = call.read("positions.starts", get(words.starts));
  out.cu_seqlens = call.read("positions.cu_seqlens", get(words.cu_seqlens));
  const nb::object axes = get(words.axis_map);
  if (!axes.is_none() && !call.declined()) read_axis_map(axes);
}

void Rotation::read_axis_map(nb::handle axes) {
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

const rk_rotation& Rotation::with(nb::handle pairing, nb::handle offset, nb::handle rounding,
                                  nb::handle bad_position, nb::handle inverse) {
  const Vocabulary& words = vocabulary();
  rotation_.pairing = words.pairing(pairing);
  rotation_.offset = to_integer("offset", offset);
  rotation_.rounding = words.rounding(rounding);
  rotation_.bad_position = words.bad_position(bad_position);
  rotation_.inverse = to_bool("inverse", inverse) ? 1 : 0;
  return rotation_;
}

Norm::Norm(Call& call, const char* name, const char* weight_name, nb::handle object) {
  if (object.is_none() || call.declined()) return;
  const Vocabulary& words = vocabulary();
  weight_ = words.weight(name, object);
  norm_.weight = call.read(weight_name, weight_);
  norm_.eps = to_float("eps", words.eps(name, object));
  for (const Flag& flag : words.norm_flags) {
    if (to_bool(flag.name, flag.field(name, object))) norm_.flags |= flag.bit;
  }
}

rk_cache read_cache(Call& call, nb::handle cache) {
  const Vocabulary& words = vocabulary();
  const auto get = [&](const Field& field) { return field("cache", cache); };
  return {.k = call.write_required("cache.k", get(words.k)),
          .v = call.write("cache.v", get(words.v)),
          .slots = call.read("cache.slots", get(words.slots)),
          .k_scale = call.read("cache.k_scale", get(words.k_scale)),
          .v_scale = call.read("cache.v_scale", get(words.v_scale)),
          .layout = words.cache_layout(get(words.layout))};
}

}  // namespace rk::python
