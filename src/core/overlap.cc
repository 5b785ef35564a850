#include "core/overlap.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <functional>
#include <utility>

#include "core/error.h"

namespace rk {
namespace {

constexpr int kPassRank = 4;
using Sizes = std::array<int64_t, kPassRank>;

// The bytes that a tensor or a view touches. Not initialised, since a call has room for many.
// Checking is much of a one-token call's time, so a pass's four axes have code of their own rank.
template <int kRank>
struct Region {
  // axis(i) gives a size and a stride. False if there is no element.
  template <typename AxisAt>
  bool locate(const char* region_name, const void* data, DType type, int count,
              const AxisAt& axis) {
    int64_t below = 0;
    int64_t above = 1;
    bool steps_over = true;
#pragma GCC unroll 4
    for (int i = count - 1; i >= 0; --i) {
      const auto [size, stride] = axis(i);
      sizes[i] = size;
      strides[i] = stride;
      if (size == 1) continue;
      if (size == 0) return false;
      steps_over = steps_over && stride >= above - below;
      (stride < 0 ? below : above) += stride * (size - 1);
    }
    nested = steps_over;
    used = count;
    name = region_name;
    dtype = type;
    const int64_t bytes = size_of(type);
    begin = reinterpret_cast<intptr_t>(data) + (below * bytes);
    end = reinterpret_cast<intptr_t>(data) + (above * bytes);
    return true;
  }

  int rank() const { return kRank == kPassRank ? kRank : used; }
  int64_t element() const { return size_of(dtype); }

  const char* name;
  const View* view;
  const View* may_equal;
  int64_t begin;
  int64_t end;
  int used;
  DType dtype;
  bool nested;  // each stride steps over the axes after it, so no two elements share memory
  std::array<int64_t, kRank> sizes;
  std::array<int64_t, kRank> strides;  // elements
};

// Of two regions with the same sizes.
template <int kRank>
bool same_elements(const Region<kRank>& a, const Region<kRank>& b) {
  return a.begin == b.begin && a.dtype == b.dtype &&
         std::equal(a.strides.begin(), a.strides.begin() + a.rank(), b.strides.begin(),
                    std::equal_to());
}

// Each stride must step over all that the smaller ones span.
template <int kRank>
[[gnu::noinline]] bool overlaps_itself(const Region<kRank>& region) {
  for (int i = 0; i < region.rank(); ++i) {
    if (region.sizes[i] == 1) continue;
    const int64_t stride = std::abs(region.strides[i]);
    int64_t span = 1;
    for (int j = 0; j < region.rank(); ++j) {
      const int64_t other = std::abs(region.strides[j]);
      if (j != i && other <= stride) span += other * (region.sizes[j] - 1);
    }
    if (stride < span) return true;
  }
  return false;
}

// Slices of a packed QKV interleave, so comparing ranges is not enough. Two regions share a byte if
// sum(stride * index) = distance has a solution within the indices' bounds. Axes of equal stride
// merge into one term, which leaves two or three candidates a term for views of one array.
class Intersection {
 public:
  template <int kRank>
  Intersection(const Region<kRank>& a, const Region<kRank>& b) : distance_(b.begin - a.begin) {
    for (int i = 0; i < a.rank(); ++i) add(std::abs(a.strides[i]) * a.element(), 0, a.sizes[i] - 1);
    for (int i = 0; i < b.rank(); ++i) add(std::abs(b.strides[i]) * b.element(), 1 - b.sizes[i], 0);
    add(1, 1 - b.element(), a.element() - 1);
  }

  // Also true if the search gives up, which takes strides that no slicing produces.
  bool possible() { return solve(0, distance_, low_, high_); }

 private:
  struct Term {
    int64_t stride;
    int64_t low;
    int64_t high;
  };

  // Keeps the terms in falling order of stride.
  void add(int64_t stride, int64_t low, int64_t high) {
    if (stride == 0 || low == high) return;
    low_ += stride * low;
    high_ += stride * high;
    int i = 0;
    while (i < count_ && terms_[i].stride > stride) ++i;
    if (i == count_ || terms_[i].stride != stride) {
      for (int j = count_++; j > i; --j) terms_[j] = terms_[j - 1];
      terms_[i] = {stride, 0, 0};
    }
    terms_[i].low += low;
    terms_[i].high += high;
  }

  // Terms from `first` on can sum to values in [low, high].
  bool solve(int first, int64_t target, int64_t low, int64_t high) {
    if (target < low || target > high) return false;
    if (first == count_ || --budget_ < 0) return true;
    const Term& term = terms_[first];
    const int64_t rest_low = low - (term.stride * term.low);
    const int64_t rest_high = high - (term.stride * term.high);
    const int64_t from = std::max(term.low, term.high - ((high - target) / term.stride));
    const int64_t to = std::min(term.high, term.low + ((target - low) / term.stride));
    for (int64_t index = from; index <= to; ++index) {
      if (solve(first + 1, target - (index * term.stride), rest_low, rest_high)) return true;
    }
    return false;
  }

  std::array<Term, (2 * kMaxRank) + 1> terms_;
  int64_t distance_;
  int64_t low_ = 0;
  int64_t high_ = 0;
  int count_ = 0;
  int budget_ = 1 << 22;
};

template <int kRank>
[[gnu::noinline]] bool intersect(const Region<kRank>& a, const Region<kRank>& b) {
  return Intersection(a, b).possible();
}

template <int kRank>
void require_apart(const Region<kRank>& out, const Region<kRank>& other) {
  require(out.end <= other.begin || other.end <= out.begin || !intersect(out, other), out.name,
          " overlaps ", other.name,
          ": an output must be exactly its own input, or share no memory with any argument");
}

// The views of one pass, over all its launches.
template <int kRank>
class Regions {
 public:
  explicit Regions(const OuterAxes& outer = {}) : outer_(outer) {}

  void read(const char* name, const View& view, const Sizes& sizes) {
    if (view && locate(reads_[read_count_], name, view, sizes)) ++read_count_;
  }

  void write(const char* name, const View& view, const Sizes& sizes,
             const View* may_equal = nullptr) {
    Region<kRank>& region = writes_[write_count_];
    if (!view || !locate(region, name, view, sizes)) return;
    region.may_equal = may_equal;
    ++write_count_;
  }

  void check() const {
    for (int w = 0; w < write_count_; ++w) {
      const Region<kRank>& out = writes_[w];
      require(out.nested || !overlaps_itself(out), out.name,
              " is written, so its elements must not share memory, but its strides make them");
      for (int other = 0; other < w; ++other) require_apart(out, writes_[other]);
      for (int r = 0; r < read_count_; ++r) {
        const Region<kRank>& in = reads_[r];
        if (in.view != out.may_equal || !same_elements(in, out)) require_apart(out, in);
      }
    }
  }

 private:
  bool locate(Region<kRank>& region, const char* name, const View& view, const Sizes& sizes) const {
    const Sizes strides = {view.batch, view.token, view.head, view.channel};
    const int rank = kPassRank + (kRank == kPassRank ? 0 : static_cast<int>(outer_.axes.size()));
    region.view = &view;
    return region.locate(name, view.data, view.dtype, rank, [&](int i) {
      if (i < kPassRank) return std::pair(sizes[i], strides[i]);
      const Axis& axis = outer_.axes[i - kPassRank];
      const size_t index = std::ranges::find(outer_.views, &view) - outer_.views.begin();
      return std::pair(axis.size, index < outer_.views.size() ? axis.strides[index] : 0);
    });
  }

  OuterAxes outer_;
  int read_count_ = 0;
  int write_count_ = 0;
  std::array<Region<kRank>, 20> reads_;
  std::array<Region<kRank>, 8> writes_;
};

bool locate(Region<kMaxRank>& region, const Tensor& tensor) {
  return region.locate(tensor.name(), tensor.data(), tensor.dtype(), tensor.rank(),
                       [&](int i) { return std::pair(tensor.size(i), tensor.stride(i)); });
}

struct Names {
  const char* in;
  const char* out;
  const char* cache;
};

const Names& names_of(const Pass& pass, int operand) {
  static constexpr Names kAlone = {"the input", "the output", "the cache"};
  static constexpr std::array<Names, kMaxOperands> kNames = {{
      {"q", "q's output", "q's cache"},
      {"k", "k's output", "the k cache"},
      {"v", "v's output", "the v cache"},
  }};
  return pass.operand_count == 1 ? kAlone : kNames[operand];
}

Sizes sizes_of(const Pass& pass, const Operand& operand) {
  return {pass.batch, pass.tokens, operand.heads, operand.width};
}

template <int kRank>
void add_inputs(Regions<kRank>& regions, const Pass& pass) {
  for (int i = 0; i < pass.operand_count; ++i) {
    const Operand& operand = pass.operands[i];
    regions.read(names_of(pass, i).in, operand.in, sizes_of(pass, operand));
    regions.read("a norm's weight", operand.norm.weight, sizes_of(pass, operand));
    regions.read(operand.to_cache ? "a cache's scale" : "q_scale", operand.scale,
                 {1, 1, operand.heads, 1});
  }
  const Rotation& rotation = pass.rotation;
  const Positions& positions = pass.positions;
  const int64_t columns = int64_t{rotation.pairs} * (rotation.full_width ? 2 : 1);
  const Sizes table = positions.source == PositionSource::kTableRows
                          ? Sizes{pass.batch, pass.tokens, 1, columns}
                          : Sizes{1, rotation.rows, 1, columns};
  regions.read("cos", rotation.cos, table);
  regions.read("sin", rotation.sin, table);
  const bool packed = positions.source == PositionSource::kPacked;
  regions.read("positions", positions.ids,
               {packed ? positions.sequences : pass.batch, pass.tokens, positions.axes, 1});
  regions.read("cu_seqlens", positions.bounds, {int64_t{positions.sequences} + 1, 1, 1, 1});
  regions.read("slots", pass.slots.ids,
               {pass.batch, std::min(pass.tokens, pass.slots.tokens), 1, 1});
}

template <int kRank>
void add_pass(Regions<kRank>& regions, const Pass& pass) {
  add_inputs(regions, pass);
  const Slots& slots = pass.slots;
  for (int i = 0; i < pass.operand_count; ++i) {
    const Operand& operand = pass.operands[i];
    if (operand.to_cache) {
      const int64_t blocks = slots.dense ? pass.batch : slots.capacity / slots.block_size;
      const int64_t block_size = slots.dense ? slots.capacity : slots.block_size;
      regions.write(names_of(pass, i).cache, operand.out,
                    {blocks, block_size, operand.heads, operand.width});
    } else {
      regions.write(names_of(pass, i).out, operand.out, sizes_of(pass, operand), &operand.in);
    }
  }
  const Extras& extras = pass.extras;
  const Operand& first = pass.operands[0];
  const Sizes sizes = sizes_of(pass, first);
  regions.read("the residual", extras.residual, sizes);
  regions.read("the bias", extras.bias, sizes);
  regions.read("the gate", extras.gate, sizes);
  regions.write("the sum", extras.sum, sizes, &extras.residual);
  regions.write("the float32 output", extras.widened, sizes);
  regions.write("the inverse rms", extras.inverse_rms,
                {pass.batch, pass.tokens, first.norm.across_heads ? 1 : first.heads, 1});
}

template <int kRank>
[[gnu::flatten]] void check_pass(const Pass& pass, const OuterAxes& outer) {
  Regions<kRank> regions(outer);
  add_pass(regions, pass);
  regions.check();
}

void add_projection(Regions<kPassRank>& regions, const Projection& projection,
                    const char* out_name) {
  const auto add_linear = [&](const Linear& linear) {
    regions.read("a weight", linear.weight, {1, 1, linear.outputs, projection.hidden});
    regions.read("a bias", linear.bias, {1, 1, 1, linear.outputs});
  };
  regions.read("x", projection.x, {projection.batch, projection.tokens, 1, projection.hidden});
  regions.read("a norm's weight", projection.norm.weight, {1, 1, 1, projection.hidden});
  add_linear(projection.gate);
  Sizes sizes = {projection.batch, projection.tokens, 1, 0};
  for (int i = 0; i < projection.linear_count; ++i) {
    add_linear(projection.linears[i]);
    sizes.back() += projection.linears[i].outputs;
  }
  regions.read("the residual", projection.residual, sizes);
  regions.write(out_name, projection.out, sizes, &projection.residual);
}

}  // namespace

void reject_overlap(const Pass& pass, const OuterAxes& outer) {
  if (outer.axes.empty()) return check_pass<kPassRank>(pass, outer);
  check_pass<kMaxRank>(pass, outer);
}

void reject_overlap(const Backward& backward, const rk_workspace& workspace) {
  const Pass& pass = backward.pass;
  Regions<kPassRank> regions;
  add_inputs(regions, pass);
  for (int i = 0; i < pass.operand_count; ++i) {
    const Operand& operand = pass.operands[i];
    const View& weight = backward.weight_gradient[i];
    regions.read("an upstream gradient", backward.upstream[i], sizes_of(pass, operand));
    regions.write("an input's gradient", operand.out, sizes_of(pass, operand));
    regions.write("a weight's gradient", weight,
                  {1, 1, weight.head == 0 ? 1 : operand.heads, operand.width});
  }
  const Sizes sizes = sizes_of(pass, pass.operands[0]);
  regions.read("the sum's gradient", backward.upstream_sum, sizes);
  regions.read("the gate", pass.extras.gate, sizes);
  regions.write("the gate's gradient", backward.gate_gradient, sizes);
  const View bytes = {.data = workspace.data, .channel = 1, .dtype = DType::kBool};
  regions.write("the workspace", bytes, {1, 1, 1, static_cast<int64_t>(workspace.bytes)});
  regions.check();
}

void reject_overlap(const Projection& projection) {
  Regions<kPassRank> regions;
  add_projection(regions, projection, "the output");
  regions.check();
}

void reject_overlap(const Projection& projection, const Pass& pass) {
  Regions<kPassRank> regions;
  add_pass(regions, pass);
  add_projection(regions, projection, "the workspace");
  regions.check();
}

void reject_overlap(const Tensor& out, const Tensor& other) {
  Region<kMaxRank> written;
  Region<kMaxRank> rest;
  if (locate(written, out) && locate(rest, other)) require_apart(written, rest);
}

}  // namespace rk
