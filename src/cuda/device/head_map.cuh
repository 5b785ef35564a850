// The thread map of the qkv kernels: which channels of which heads a thread holds, as a HeadLayout
// describes it, and how it loads, stores and prefetches them.
#pragma once

#include "cuda/device/compiled.cuh"

namespace rk::cuda {

// The two vectors of a head's fragment `index`. A rotated one has a vector of each half, or if
// asked two neighbours. A plain one that has only one vector has it twice.
RK_DEVICE Two<int> vectors_of(const HeadLayout& layout, int index, bool neighbours) {
  const int half = layout.rotated_fragments;
  if (index < half) {
    const int first = layout.leading_vectors + (neighbours ? 2 * index : index);
    return {first, first + (neighbours ? 1 : half)};
  }
  const auto plain = [&](int i) { return i < layout.leading_vectors ? i : i + (2 * half); };
  const int first = plain(index - half);
  const int second = plain(index - half + layout.plain_fragments);
  return {first, second < layout.vectors ? second : first};
}

// Neighbouring threads hold neighbouring vectors, so that a warp's accesses coalesce, however
// narrow they are: L2 takes as long for part of a 32-byte sector as for all of it.
template <typename C>
struct HeadMap {
  using Heads = Array<Fragment, C::kFragments>;

  int operand;
  const HeadLayout& layout;
  int index;  // of the thread's fragment in each of its heads
  int head;   // the first
  int heads;  // at most C::kHeads
  uint32_t token;
  bool active;  // an idle thread reads token 0, and writes nothing
  Two<int> vectors;

  RK_DEVICE explicit HeadMap(const QkvParams& params)
      : operand(int{blockIdx.x >= params.second_block} + int{blockIdx.x >= params.third_block}),
        layout(params.operands[operand].layout) {
    const auto [task, fragment] =
        layout.fragments.divide(((blockIdx.x - layout.first_block) * layout.threads) + threadIdx.x);
    const auto [in_tile, group] = layout.groups.divide(task);
    index = fragment;
    head = group * C::kHeads;
    heads = C::kHeads == 1 ? 1 : min(layout.heads - head, C::kHeads);
    token = (blockIdx.y * params.tokens.tile) + in_tile;
    active = in_tile < params.tokens.tile && token < params.tokens.total &&
             (C::kReduce == Reduce::kShuffle || threadIdx.x < layout.threads);
    if (C::kReduce != Reduce::kShuffle && !active) token = 0;
    find_vectors(params);
  }

  // Fragment `fragment` of one head.
  RK_DEVICE HeadMap(const QkvParams& params, int of_operand, uint32_t of_token, int of_head,
                    int fragment, bool is_active)
      : operand(of_operand),
        layout(params.operands[operand].layout),
        index(fragment),
        head(of_head),
        heads(1),
        token(is_active ? of_token : 0),
        active(is_active) {
    find_vectors(params);
  }

  RK_DEVICE void find_vectors(const QkvParams& params) {
    // Single channels are read where their pairs lie. Wider vectors are shuffled in registers.
    const Settings settings = params.operands[operand].settings;
    vectors = vectors_of(layout, index, C::kVec == 1 && settings.has(kReadInterleaved));
  }

  RK_DEVICE bool is_rotated() const { return index < layout.rotated_fragments; }
  // Holds for one thread of each token.
  RK_DEVICE bool leads() const { return active && (index | head) == 0; }
  RK_DEVICE bool has_head(int h) const { return h == 0 || h < heads; }
  // A head past the thread's last is read as the last again.
  RK_DEVICE int clamped(int h) const { return h == 0 ? 0 : min(h, heads - 1); }
  RK_DEVICE const char* to_head(const char* first, int h, int stride) const {
    return h == 0 ? first : step(first, clamped(h), stride);
  }

  // The thread's first vector in token 0, if a vector of the tensor has so many bytes.
  RK_DEVICE char* first(const Tensor32& tensor, int bytes = C::kAccessBytes) const {
    return step(step(tensor.data, head, tensor.strides.head), vectors[0], bytes);
  }

  RK_DEVICE Fragment load(const char* first, int head_stride, int f) const {
    const Two<const char*> at = {first, step(first, vectors[1] - vectors[0], C::kAccessBytes)};
    Fragment x;
#pragma unroll
    for (int part = 0; part < 2 * C::kPack; ++part) {
      const int p = part / 2;
      const char* address = to_head(at[part % 2], (f * C::kPack) + p, head_stride);
      if constexpr (C::takes(kUnalignedInput)) {
        x[part] = load_unaligned<typename C::T>(address);
      } else {
        load_part<C::kAccessBytes>(x[part % 2], p, address);
      }
    }
    return x;
  }

  RK_DEVICE Heads load(const char* first, int head_stride) const {
    return tabulate<C::kFragments>([&](int f) { return load(first, head_stride, f); });
  }

  // Stores head h out of what its fragment became, in elements of any size. `gap` counts the
  // vectors from the first to the second.
  template <int kWords>
  RK_DEVICE void store_head(char* first, int head_stride, int gap, int h,
                            const Two<Words<kWords>>& words) const {
    constexpr int kBytes = kWords * 4 / C::kPack;
    const Two<char*> at = {first, step(first, gap, kBytes)};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      char* address = h == 0 ? at[i] : keep_in_register(step(at[i], h, head_stride));
      if (has_head(h)) store_part<kBytes, true>(words[i], h % C::kPack, address);
    }
  }

  // Stores fragment f where it was read.
  template <int kWords>
  RK_DEVICE void store(char* first, int head_stride, int f, const Two<Words<kWords>>& words) const {
#pragma unroll
    for (int p = 0; p < C::kPack; ++p)
      store_head(first, head_stride, vectors[1] - vectors[0], (f * C::kPack) + p, words);
  }

  // Where a thread prefetches, from its first vector. A group's threads split its heads evenly
  // among them, since one line that nobody asks for stalls the block. More requests would only slow
  // L2.
  struct Share {
    int head;
    int bytes;
  };

  RK_DEVICE Share prefetch_share() const {
    const int start = layout.plain_fragments == 0 ? layout.leading_vectors : 0;
    const auto [h, pair] =
        C::kHeads == 1 ? FastDivmod::Result{0, index} : layout.fragments.divide(index * C::kHeads);
    return {min(h, heads - 1), (start + (2 * pair) - vectors[0]) * C::kAccessBytes};
  }

  RK_DEVICE static void prefetch(const char* first, int head_stride, Share share) {
    ptx::prefetch_l2((C::kHeads == 1 ? first : step(first, share.head, head_stride)) + share.bytes);
  }
};

}  // namespace rk::cuda
