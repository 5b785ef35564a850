// rope(q, cos, sin, position_ids?, q_weight?, k?, k_weight?, v?, past_key?, past_value?,
//      slots?)
//   -> q, k or present_key?, present_value?

#include "onnxruntime/operator.h"
#include "onnxruntime/past.h"
#include "onnxruntime/view.h"

namespace rk::ort {
namespace {

enum Input {
  kQ,
  kCos,
  kSin,
  kPositions,
  kQWeight,
  kK,
  kKWeight,
  kV,
  kPastKey,
  kPastValue,
  kSlots,
  kInputs
};
static_assert(kInputs <= kMaxInputs);

// Batch, Sequence, Number of heads, head Dimension; H is N * D.
enum class Layout : uint8_t { kBSH, kBSND, kBNSD };

Layout read_layout(const Attributes& attributes, const char* name) {
  const std::string text = attributes.text(name, "BSH");
  if (text == "BSH") return Layout::kBSH;
  if (text == "BSND") return Layout::kBSND;
  require(text == "BNSD", name, " must be BSH, BSND or BNSD, got '", text, "'");
  return Layout::kBNSD;
}

template <typename Size>
struct Extent {
  Size batch, tokens, heads, width;

  // The first rank(layout) entries are the tensor's shape.
  std::array<Size, 4> shape(Layout layout) const {
    if (layout == Layout::kBSH) return {batch, tokens, heads * width};
    if (layout == Layout::kBSND) return {batch, tokens, heads, width};
    return {batch, heads, tokens, width};
  }
};

constexpr size_t rank(Layout layout) { return layout == Layout::kBSH ? 3 : 4; }

// As [batch, tokens, heads, width], repeated along the first two axes where `seen` is larger than
// its own extent `e`. A head-major tensor may hold `before` earlier tokens.
const DLTensor* by_token(View& view, const DLTensor& tensor, Layout layout,
                         const Extent<int64_t>& e, const Extent<int64_t>& seen,
                         int64_t before = 0) {
  const int64_t total = before + e.tokens;
  const int64_t token = layout == Layout::kBNSD ? e.width : e.heads * e.width;
  const int64_t head = layout == Layout::kBNSD ? total * e.width : e.width;
  const int64_t batch = total * e.heads * e.width;
  return view.set(tensor, {seen.batch, seen.tokens, e.heads, e.width},
                  {e.batch == seen.batch ? batch : 0, e.tokens == seen.tokens ? token : 0, head, 1},
                  before * token);
}

// A model may give two axes one name, and still be run with a size of 1 in either.
Extent<int64_t> broadcast_with_tables(Extent<int64_t> e, const Run& run) {
  for (const Input input : {kCos, kSin}) {
    const Shape table = shape_of(*run.input(input));
    if (run.input(kPositions) != nullptr || table.size() != 3) continue;
    if (e.batch == 1) e.batch = table[0];
    if (e.tokens == 1) e.tokens = table[1];
  }
  return e;
}

bool same_tokens(const rk_operand& a, const rk_operand& b) {
  return b.in == nullptr || (a.in->shape[0] == b.in->shape[0] && a.in->shape[1] == b.in->shape[1]);
}

class Rope final : public Kernel {
 public:
  explicit Rope(const Attributes& attributes)
      : norm_(read_norm(attributes)),
        normalise_(attributes.flag("norm")),
        width_(attributes.integer("head_size", 0)),
        rotated_(attributes.integer("rotary_dim", width_)),
        from_(read_layout(attributes, "input_layout")),
        to_(read_layout(attributes, "output_layout")),
        rotation_{.pairing = attributes.flag("interleaved"),
                  .rounding = attributes.flag("stepwise"),
                  .bad_position = attributes.flag("bad_position")} {
    require(width_ > 0 && width_ <= INT32_MAX, "head_size must be from 1 to 2^31 - 1, got ",
            width_);
    require(rotated_ > 0 && rotated_ <= width_ && rotated_ % 2 == 0,
            "rotary_dim must be even and from 2 to head_size ", width_, ", got ", rotated_);
  }

  void infer(Shapes& shapes) const override {
    const auto q = shapes.input(kQ);
    if (!q || q->dims.size() != rank(from_)) return;
    Extent<Dim> e{q->dims[0], q->dims[1], q->dims[2], {width_}};
    if (from_ == Layout::kBNSD) std::swap(e.tokens, e.heads);
    if (from_ == Layout::kBSH) e.heads = {e.heads.size < 0 ? -1 : e.heads.size / width_};
    for (const Input input : {kCos, kSin}) {
      const auto table = shapes.input(input);
      if (!table || table->dims.size() != 3) continue;
      e.batch = broadcast(e.batch, table->dims[0]);
      e.tokens = broadcast(e.tokens, table->dims[1]);
    }
    const auto shape = e.shape(to_);
    shapes.set_output(q->type, {shape.begin(), shape.begin() + rank(to_)});
  }

  void compute(Run& run, uint32_t outputs) const override {
    check_presence(run, outputs);
    rk_rope_args fresh{};
    rk_operand* const operands[] = {&fresh.q, &fresh.k, &fresh.v};
    rk_norm norms[] = {norm_, norm_};
    View views[3][2];
    Growth growths[3];
    const DLTensor* slots = run.input(kSlots);
    const DLTensor* caches[3] = {};
    for (size_t i = 0; i < std::size(kOperands); ++i) {
      const Operand& operand = kOperands[i];
      const DLTensor* in = run.input(operand.input);
      if (in == nullptr) continue;
      const Extent<int64_t> given = extent_of(*in, operand.name);
      const Extent<int64_t> e = operand.input == kV ? given : broadcast_with_tables(given, run);
      const DLTensor* past = operand.past != kInputs ? run.input(operand.past) : nullptr;
      operands[i]->in = by_token(views[i][0], *in, from_, given, e);
      if (past != nullptr && slots != nullptr) {
        caches[i] = run.allocate(i, shape_of(*past));
        growths[i] = checked_static(operand.name, *past, *caches[i], {e.batch, e.heads, e.width});
      } else {
        const int64_t before = past != nullptr && past->ndim == 4 ? past->shape[2] : 0;
        const auto shape = Extent{e.batch, before + e.tokens, e.heads, e.width}.shape(to_);
        const DLTensor& out = *run.allocate(i, {shape.data(), rank(to_)});
        // Like Concat, this asks nothing more of a past that has no tokens.
        if (past != nullptr && (past->ndim != 4 || before > 0)) {
          growths[i] = checked_growth(operand.name, *past, out);
        }
        operands[i]->out = by_token(views[i][1], out, to_, e, e, before);
      }
      if (normalise_ && operand.weight != kInputs) {
        norms[i].weight = run.input(operand.weight);
        operands[i]->norm = &norms[i];
      }
    }
    copy_past(growths[1], growths[2], run);
    if (slots != nullptr) {
      const rk_cache cache{
          .k = caches[1], .v = caches[2], .slots = slots, .layout = RK_CACHE_DENSE};
      scatter(fresh, cache, run);
    } else if (same_tokens(fresh.q, fresh.k) && same_tokens(fresh.q, fresh.v)) {
      rotate(fresh, run);
    } else {
      rotate({.q = fresh.q}, run);
      rotate({.q = fresh.k}, run);
      const rk_rope_args copy{.q = fresh.v, .rotation = {.pairing = RK_PAIRING_NONE}};
      if (fresh.v.in != nullptr) check(rk_rope(&copy, run.context()));
    }
  }

 private:
  struct Operand {
    const char* name;
    Input input, weight, past;  // kInputs where there is none
  };
  static constexpr Operand kOperands[] = {
      {"q", kQ, kQWeight, kInputs}, {"k", kK, kKWeight, kPastKey}, {"v", kV, kInputs, kPastValue}};

  void check_presence(const Run& run, uint32_t outputs) const {
    const auto has = [&](Input input) { return run.input(input) != nullptr; };
    require(has(kK) || !(has(kKWeight) || has(kPastKey) || has(kV)),
            "k_weight, past_key and v need k, which is absent");
    require(has(kV) == has(kPastValue), "v and past_value go together, got only one of them");
    require(!has(kSlots) || (has(kV) && has(kPastKey)), "slots need past_key, v and past_value");
    require(normalise_ || !(has(kQWeight) || has(kKWeight)), "weights need norm=1, got norm=0");
    require(to_ == Layout::kBNSD || !(has(kPastKey) || has(kPastValue)),
            "past_key and past_value need output_layout=BNSD");
    require(outputs == (1U | (has(kK) ? 2U : 0U) | (has(kV) ? 4U : 0U)),
            "the node must have one output for each of q, k and v that it is given");
  }

  Extent<int64_t> extent_of(const DLTensor& tensor, const char* name) const {
    const Shape s = shape_of(tensor);
    if (from_ == Layout::kBSH) {
      require(s.size() == 3 && s[2] % width_ == 0, name, " must be [batch, tokens, heads * ",
              width_, "], got ", Sizes{s});
      return {s[0], s[1], s[2] / width_, width_};
    }
    require(s.size() == 4 && s[3] == width_, name, " must have rank 4 and end in head_size ",
            width_, ", got ", Sizes{s});
    return from_ == Layout::kBSND ? Extent{s[0], s[1], s[2], s[3]} : Extent{s[0], s[2], s[1], s[3]};
  }

  void rotate(rk_rope_args args, const Run& run) const {
    View tables[3];
    args.rotation = rotation_;
    set_tables(run, *args.q.in, args.rotation, tables);
    check(rk_rope(&args, run.context()));
  }

  void scatter(rk_rope_args args, const rk_cache& cache, const Run& run) const {
    View no_heads;
    if (!same_tokens(args.q, args.k)) {  // a call with a cache needs a q of k's tokens
      rotate({.q = args.q}, run);
      const DLTensor& k = *args.k.in;
      args.q.in = args.q.out = no_heads.set(k, {k.shape[0], k.shape[1], 0, width_}, {0, 0, 0, 1});
      args.q.norm = nullptr;
    }
    args.cache = &cache;
    rotate(args, run);
  }

  // Only the first rotary_dim / 2 columns are read, so tables with repeated halves need no Slice.
  void set_tables(const Run& run, const DLTensor& q, rk_rotation& rotation, View* views) const {
    const DLTensor* positions = run.input(kPositions);
    const int64_t pairs = rotated_ / 2;
    const int64_t batch = q.shape[0];
    const int64_t tokens = q.shape[1];
    const auto table = [&](Input input, const char* name, View& view) {
      const DLTensor& t = *run.input(input);
      const Shape s = shape_of(t);
      if (positions != nullptr) {
        require(s.size() == 2 && s[1] >= pairs, name, " must be [rows, at least ", pairs, "], got ",
                Sizes{s});
        return view.set(t, {s[0], pairs}, {s[1], 1});
      }
      require(s.size() == 3 && (s[0] == batch || s[0] == 1) && (s[1] == tokens || s[1] == 1) &&
                  s[2] >= pairs,
              name, " must be [", batch, " or 1, ", tokens, " or 1, at least ", pairs, "], got ",
              Sizes{s});
      return view.set(t, {batch, tokens, pairs},
                      {s[0] == batch ? s[1] * s[2] : 0, s[1] == tokens ? s[2] : 0, 1});
    };
    rotation.cos = table(kCos, "cos", views[0]);
    rotation.sin = table(kSin, "sin", views[1]);
    if (positions == nullptr) return;
    if (positions->ndim == 2) {
      rotation.positions.ids = positions;
      return;
    }
    require(positions->ndim == 0 || (positions->ndim == 1 && positions->shape[0] == 1),
            "position_ids must be [batch, tokens] or one start, got ", Sizes{shape_of(*positions)});
    rotation.positions.starts = views[2].set(*positions, {1}, {1});
  }

  rk_norm norm_;
  bool normalise_;
  int64_t width_;
  int64_t rotated_;
  Layout from_;
  Layout to_;
  rk_rotation rotation_;
};

}  // namespace

Operator rope_operator() {
  return {.name = "rope",
          .inputs = kInputs,
          .optional_inputs = ~(1U << kQ | 1U << kCos | 1U << kSin),
          .outputs = {kAnyType, kAnyType, kAnyType},
          .create = [](const Attributes& given) { return std::make_unique<Rope>(given); }};
}

}  // namespace rk::ort
