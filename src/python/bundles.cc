#include "python/bundles.h"

#include <array>
#include <utility>

#include "python/arguments.h"

namespace rk::python {
namespace {

struct Flag {
  Name key;
  uint32_t bit;
  const char* name = key.text;
  Field field{"Norm", name};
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
  Field dtype{"Cache", "dtype"};
  Field padding_slot{"Cache", "padding_slot"};
  Field padded{"Cache", "padded"};
  std::array<Flag, 5> norm_flags{{{"divide"_name, RK_NORM_DIVIDE},
                                  {"round_before_weight"_name, RK_NORM_ROUND_BEFORE_WEIGHT},
                                  {"unit_offset"_name, RK_NORM_UNIT_OFFSET},
                                  {"across_heads"_name, RK_NORM_ACROSS_HEADS},
                                  {"after_rotation"_name, RK_NORM_AFTER_ROTATION}}};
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
  Choice cache_dtype{"cache.dtype", {"float8_e4m3fn", "float8_e5m2"}};
};

const Vocabulary& vocabulary() {
  static const Vocabulary words;
  return words;
}

// Of a string, or a dtype of torch's, NumPy's or ml_dtypes'.
nb::object dtype_spelling(nb::handle dtype) {
  if (PyUnicode_Check(dtype.ptr())) return nb::borrow(dtype);
  if (dtype.is_type()) return attribute(dtype, "__name__"_name.interned);
  return invoke(attribute(nb::str(dtype), "removeprefix"_name.interned),
                nb::handle("torch."_name.interned));
}

// `tensor` as `dtype`, if it holds that or its bytes.
const DLTensor* retyped(const char* name, const DLTensor* tensor, DType dtype, DLTensor& room) {
  if (tensor == nullptr) return nullptr;
  const bool bytes = tensor->dtype.code == kDLUInt && tensor->dtype.bits == 8;
  if (dtype == DType::kOther) {
    if (!bytes) return tensor;
    raise(PyExc_TypeError, name, " is uint8, so cache.dtype must say which float8 it holds");
  }
  if (!bytes && to_dtype(tensor->dtype) != dtype) {
    raise(PyExc_TypeError, "with that cache.dtype, ", name, " must be uint8 or ",
          dtypes::entry(dtype).name);
  }
  room = *tensor;
  room.dtype = to_dlpack(dtype);
  return &room;
}

}  // namespace

const DLTensor* ArrayOrNumber::read(Call& call, const char* name, nb::handle value, DType dtype) {
  // A tracer's symbolic integer goes to the dispatcher.
  if (call.declined() && framework_of(value) == nullptr && PyIndex_Check(value.ptr()) != 0)
    return nullptr;
  if (!PyLong_CheckExact(value.ptr()) && !PyFloat_Check(value.ptr())) return call.read(name, value);
  tensor_ = {.device = {kDLCPU, 0}, .dtype = to_dlpack(dtype)};
  if (dtype == DType::kInt64) {
    tensor_.data = &(integer_ = to_integer(name, value));
  } else {
    tensor_.data = &(real_ = to_float(name, value));
  }
  return &tensor_;
}

Rotation::Rotation(Call& call, const Arguments& arguments, bool optional) {
  const Vocabulary& words = vocabulary();
  bool rotates = true;
  if (const nb::handle table = arguments.find("table"_name); table.is_valid()) {
    rotates = !optional || !table.is_none();
    if (rotates) {
      rotation_.cos = call.read_required("table.cos", words.cos("table", table));
      rotation_.sin = call.read_required("table.sin", words.sin("table", table));
    }
    read_positions(call, arguments["positions"_name].value);
  } else {
    const nb::handle cos = arguments["cos"_name].value;
    const nb::handle sin = arguments["sin"_name].value;
    rotates = !optional || !cos.is_none() || !sin.is_none();
    if (rotates) {
      rotation_.cos = call.read_required("table.cos", cos);
      rotation_.sin = call.read_required("table.sin", sin);
    }
    rk_positions& out = rotation_.positions;
    out.ids = call.read("positions", arguments["ids"_name].value);
    out.starts = starts_.read(call, "positions.starts", arguments["starts"_name].value,
                              arguments.optional("start"_name).value, DType::kInt64);
    out.cu_seqlens = call.read("positions.cu_seqlens", arguments["cu_seqlens"_name].value);
    read_axis_map(arguments["axis_map"_name].value);
  }
  rotation_.pairing = words.pairing(arguments["pairing"_name].value);
  if (!rotates) rotation_.pairing = RK_PAIRING_NONE;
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
  out.starts = starts_.read(call, "positions.starts", get(words.starts), DType::kInt64);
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
  for (const Flag& flag : std::span(vocabulary().norm_flags).first<3>()) {  // the rest are of heads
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

Cache::Cache(Call& call, const Arguments& arguments) {
  const Vocabulary& words = vocabulary();
  const nb::handle cache = arguments.find("cache"_name);
  // The first operators lack some of the parts.
  const auto get = [&](const Field& field, Name part) {
    return cache.is_valid() ? field("cache", cache) : nb::borrow(arguments.optional(part).value);
  };
  const auto scale = [&](int i, const char* name, nb::handle array, Name number) {
    return scales_[i].read(call, name, array,
                           cache.is_valid() ? Py_None : arguments.optional(number).value,
                           DType::kFloat32);
  };
  DType dtype = DType::kOther;
  if (const nb::object name = get(words.dtype, "cache_dtype"_name); !name.is_none())
    dtype =
        words.cache_dtype(dtype_spelling(name)) == 0 ? DType::kFloat8E4M3FN : DType::kFloat8E5M2;
  cache_ = {
      .k = retyped("cache.k", call.write_required("cache.k", get(words.k, "k_cache"_name)), dtype,
                   retyped_[0]),
      .v = retyped("cache.v", call.write("cache.v", get(words.v, "v_cache"_name)), dtype,
                   retyped_[1]),
      .slots = call.read("cache.slots", get(words.slots, "slots"_name)),
      .k_scale = scale(1, "cache.k_scale", get(words.k_scale, "k_scale"_name), "k_number"_name),
      .v_scale = scale(2, "cache.v_scale", get(words.v_scale, "v_scale"_name), "v_number"_name),
      .layout = words.cache_layout(get(words.layout, "layout"_name))};
  serving_.q_scale = scale(0, "q_scale", arguments.optional("q_scale"_name).value, "q_number"_name);
  serving_.padded = to_bool("cache.padded", get(words.padded, "padded"_name)) ? 1 : 0;
  if (const nb::object slot = get(words.padding_slot, "padding_slot"_name); !slot.is_none())
    serving_.padding_slot = &(padding_slot_ = to_integer("cache.padding_slot", slot));
}

DLDataType Cache::q_dtype(DLDataType unscaled) const {
  if (serving_.q_scale == nullptr) return unscaled;
  return is_fp8(to_dtype(cache_.k->dtype)) ? cache_.k->dtype : to_dlpack(DType::kFloat8E4M3FN);
}

}  // namespace rk::python
