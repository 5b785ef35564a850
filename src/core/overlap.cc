#include "core/overlap.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "core/error.h"

namespace rk {
namespace {

using Sizes = std::array<int64_t, 4>;

struct Axis {
  int64_t stride;  // bytes, never negative
  int64_t last;    // the largest index
};

// The bytes that a view touches. Not initialised, since a call has room for many.
struct Region {
  const char* name;
  const View* view;
  const View* may_equal;
  int64_t begin;
  int64_t end;
  Sizes sizes;

  int64_t element() const { return size_of(view->dtype); }
  std::array<Axis, 4> axes() const {
    const auto axis = [&](int64_t stride, int i) {
      return Axis{std::abs(stride) * element(), sizes[i] - 1};
    };
    return {axis(view->batch, 0), axis(view->token, 1), axis(view->head, 2),
            axis(view->channel, 3)};
  }
};

bool same_elements(const View& a, const View& b) {
  return a.data == b.data && a.dtype == b.dtype && a.batch == b.batch && a.token == b.token &&
         a.head == b.head && a.channel == b.channel;
}

// Each stride must step over all that the smaller ones span.
bool overlaps_itself(const Region& region) {
  const auto axes = region.axes();
  for (const Axis& axis : axes) {
    if (axis.last == 0) continue;
    int64_t span = region.element();
    for (const Axis& other : axes) {
      if (&other != &axis && other.stride <= axis.stride) span += other.stride * other.last;
    }
    if (axis.stride < span) return true;
  }
  return false;
}

// Slices of a packed QKV interleave, so comparing ranges is not enough. Two regions share a byte if
// sum(stride * index) = distance has a solution within the indices' bounds. Axes of equal stride
// merge into one term, which leaves two or three candidates a term for views of one array.
class Intersection {
 public:
  Intersection(const Region& a, const Region& b) : distance_(b.begin - a.begin) {
    for (const Axis& axis : a.axes()) add(axis.stride, 0, axis.last);
    for (const Axis& axis : b.axes()) add(axis.stride, -axis.last, 0);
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

  std::array<Term, 9> terms_{};
  int64_t distance_;
  int64_t low_ = 0;
  int64_t high_ = 0;
  int count_ = 0;
  int budget_ = 1 << 22;
};

class Regions {
 public:
  void read(const char* name, const View& view, const Sizes& sizes) {
    if (view && locate(reads_[read_count_], name, view, sizes)) ++read_count_;
  }

  void write(const char* name, const View& view, const Sizes& sizes,
             const View* may_equal = nullptr) {
    Region& region = writes_[write_count_];
    if (!view || !locate(region, name, view, sizes)) return;
    region.may_equal = may_equal;
    ++write_count_;
  }

  void check() const {
    for (int w = 0; w < write_count_; ++w) {
      const Region& out = writes_[w];
      require(!overlaps_itself(out), out.name,
              " is written, so its elements must not share memory, but its strides make them");
      for (int other = 0; other < w; ++other) require_apart(out, writes_[other]);
      for (int r = 0; r < read_count_; ++r) {
        const Region& in = reads_[r];
        if (in.view != out.may_equal || !same_elements(*in.view, *out.view)) require_apart(out, in);
      }
    }
  }

 private:
  static bool locate(Region& region, const char* name, const View& view, const Sizes& sizes) {
    const Sizes strides = {view.batch, view.token, view.head, view.channel};
    int64_t below = 0;
    int64_t above = 1;
    for (size_t i = 0; i < sizes.size(); ++i) {
      region.sizes[i] = sizes[i];
      if (sizes[i] == 0) return false;
      (strides[i] < 0 ? below : above) += strides[i] * (sizes[i] - 1);
    }
    region.name = name;
    region.view = &view;
    region.begin = reinterpret_cast<intptr_t>(view.data) + (below * region.element());
    region.end = reinterpret_cast<intptr_t>(view.data) + (above * region.element());
    return true;
  }

  static void require_apart(const Region& out, const Region& other) {
    require(out.end <= other.begin || other.end <= out.begin || !intersect(out, other), out.name,
            " overlaps ", other.name,
            ": an output must be exactly its own input, or share no memory with any argument");
  }

  [[gnu::noinline]] static bool intersect(const Region& a, const Region& b) {
    return Intersection(a, b).possible();
  }

  std::array<Region, 24> reads_;
  std::array<Region, 8> writes_;
  int read_count_ = 0;
  int write_count_ = 0;
};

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

void add_inputs(Regions& regions, const Pass& pass) {
  for (int i = 0; i < pass.operand_count; ++i) {
    const Operand& operand = pass.operands[i];
    regions.read(names_of(pass, i).in, operand.in, sizes_of(pass, operand));
    regions.read("a norm's weight", operand.norm.weight, sizes_of(pass, operand));
    regions.read("a cache's scale", operand.scale, {1, 1, operand.heads, 1});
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
  regions.read("slots", pass.slots.ids, {pass.batch, pass.tokens, 1, 1});
}

}  // namespace

void reject_overlap(const Pass& pass) {
  Regions regions;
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
  regions.write("the sum", extras.sum, sizes, &extras.residual);
  regions.write("the float32 output", extras.widened, sizes);
  regions.write("the inverse rms", extras.inverse_rms,
                {pass.batch, pass.tokens, first.norm.across_heads ? 1 : first.heads, 1});
  regions.check();
}

void reject_overlap(const Backward& backward) {
  const Pass& pass = backward.pass;
  Regions regions;
  add_inputs(regions, pass);
  for (int i = 0; i < pass.operand_count; ++i) {
    const Operand& operand = pass.operands[i];
    const View& weight = backward.weight_gradient[i];
    regions.read("an upstream gradient", backward.upstream[i], sizes_of(pass, operand));
    regions.write("an input's gradient", operand.out, sizes_of(pass, operand));
    regions.write("a weight's gradient", weight,
                  {1, 1, weight.head == 0 ? 1 : operand.heads, operand.width});
  }
  regions.read("the sum's gradient", backward.upstream_sum, sizes_of(pass, pass.operands[0]));
  regions.check();
}

}  // namespace rk
