// Predicates, the strided copy and Range. A thread works on vectors of 16 bytes.
#include <type_traits>

#include "core/elementwise.h"
#include "core/error.h"
#include "cuda/cuda.h"
#include "cuda/device/pdl.cuh"
#include "cuda/device/vec.cuh"
#include "cuda/dispatch/tuning.h"
#include "cuda/runtime/device.h"

namespace rk::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kVecsPerThread = 2;

template <typename T, int kCount>
struct alignas(sizeof(T) * kCount) Aligned {
  T values[kCount];
};

template <typename Aligned>
RK_HOST_DEVICE bool is_aligned_for(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % sizeof(Aligned) == 0;
}

// The index of the first element of this thread's i-th vector.
template <int kCount>
RK_DEVICE int64_t vec_start(int i) {
  return ((((int64_t{blockIdx.x} * kVecsPerThread) + i) * kThreads) + threadIdx.x) * kCount;
}

template <typename T, int kCount>
RK_DEVICE void store(const Aligned<T, kCount>& vec, T* out, int64_t first, int64_t count) {
  if (first + kCount <= count && is_aligned_for<Aligned<T, kCount>>(out)) {
    *reinterpret_cast<Aligned<T, kCount>*>(out + first) = vec;
    return;
  }
#pragma unroll
  for (int j = 0; j < kCount; ++j) {
    if (first + j < count) out[first + j] = vec.values[j];
  }
}

struct Location {
  int64_t offset = 0;
  int64_t run = 0;  // how many elements of its row are left, with itself
};

template <typename Index>
RK_DEVICE Location divide(const Elements& in, Index index) {
  Location at;
  for (int axis = in.rank - 1; axis >= 0; --axis) {
    const auto size = static_cast<Index>(in.sizes[axis]);
    const Index outer = axis > 0 ? index / size : 0;
    const Index along = index - (outer * size);
    if (axis == in.rank - 1) at.run = static_cast<int64_t>(size - along);
    at.offset += static_cast<int64_t>(along) * in.strides[axis];
    index = outer;
  }
  return at;
}

RK_DEVICE Location locate(const Elements& in, int64_t index) {
  return in.count <= UINT32_MAX ? divide<uint32_t>(in, index) : divide<uint64_t>(in, index);
}

// Loads 16 bytes' worth of elements, at once where they are adjacent and aligned.
template <typename Bits, bool kDense>
RK_DEVICE uint4 load(const Elements& in, int64_t first) {
  constexpr int kCount = kVecBytes / sizeof(Bits);
  const auto* data = static_cast<const Bits*>(in.data);
  if (first >= in.count) return {};
  Location at = kDense ? Location{first, in.count - first} : locate(in, first);
  const int64_t stride = kDense ? 1 : in.strides[in.rank - 1];
  const Bits* source = data + at.offset;
  if (at.run >= kCount && (kDense || (stride == 1 && is_aligned_for<uint4>(source)))) {
    return *reinterpret_cast<const uint4*>(source);
  }
  Aligned<Bits, kCount> vec{};
  if (at.run >= kCount) {
#pragma unroll
    for (int j = 0; j < kCount; ++j) vec.values[j] = source[j * stride];
  } else {
#pragma unroll
    for (int j = 0; j < kCount; ++j, at.offset += stride, --at.run) {
      if (first + j >= in.count) continue;
      if (!kDense && at.run == 0) at = locate(in, first + j);
      vec.values[j] = data[at.offset];
    }
  }
  uint4 words;
  memcpy(&words, &vec, sizeof words);
  return words;
}

template <typename Bits>
struct Identity {
  using Result = Bits;
  RK_DEVICE Bits operator()(Bits bits) const { return bits; }
};

template <typename Bits>
struct Predicate : BitTest<Bits> {
  using Result = uint8_t;
};

template <typename Function>
struct Map {
  typename Function::Result* out;
  Function function;
  Elements in;
};

template <typename Bits, typename Function, bool kDense>
__global__ void __launch_bounds__(kThreads) map_kernel(const __grid_constant__ Map<Function> map) {
  constexpr int kCount = kVecBytes / sizeof(Bits);
  wait_for_previous_kernel();
  uint4 loaded[kVecsPerThread];
#pragma unroll
  for (int i = 0; i < kVecsPerThread; ++i) {
    loaded[i] = load<Bits, kDense>(map.in, vec_start<kCount>(i));
  }
#pragma unroll
  for (int i = 0; i < kVecsPerThread; ++i) {
    Aligned<Bits, kCount> vec;
    memcpy(&vec, &loaded[i], sizeof vec);
    Aligned<typename Function::Result, kCount> result;
#pragma unroll
    for (int j = 0; j < kCount; ++j) result.values[j] = map.function(vec.values[j]);
    store(result, map.out, vec_start<kCount>(i), map.in.count);
  }
}

struct Fill {
  Progression progression;
  void* out;
};

template <typename T, typename Index>
RK_DEVICE T element(const Progression& progression, Index index) {
  if constexpr (std::is_integral_v<T>) {
    return static_cast<T>(progression.integer_start + (index * progression.integer_delta));
  } else if constexpr (std::is_same_v<T, double>) {
    return __dadd_rn(progression.start, __dmul_rn(static_cast<double>(index), progression.delta));
  } else {
    return static_cast<T>(__fadd_rn(
        progression.single_start, __fmul_rn(static_cast<float>(index), progression.single_delta)));
  }
}

template <typename T, typename Index>
__global__ void __launch_bounds__(kThreads) fill_kernel(const Fill fill) {
  constexpr int kCount = kVecBytes / sizeof(T);
  wait_for_previous_kernel();
#pragma unroll
  for (int i = 0; i < kVecsPerThread; ++i) {
    const int64_t first = vec_start<kCount>(i);
    Aligned<T, kCount> vec;
#pragma unroll
    for (int j = 0; j < kCount; ++j)
      vec.values[j] = element<T>(fill.progression, static_cast<Index>(first) + j);
    store(vec, static_cast<T*>(fill.out), first, fill.progression.count);
  }
}

template <typename Parameter>
void launch_over(void (*kernel)(Parameter), const Parameter& parameter, int64_t bytes, int device,
                 const rk_context& context) {
  constexpr int64_t kBlockBytes = int64_t{kThreads} * kVecsPerThread * kVecBytes;
  const int64_t blocks = (bytes + kBlockBytes - 1) / kBlockBytes;
  require(blocks <= INT32_MAX, "a tensor of ", bytes, " bytes is too large for one launch");
  begin_call(context);
  launch(reinterpret_cast<const void*>(kernel),
         {.blocks_x = static_cast<int>(blocks),
          .threads = kThreads,
          .overlaps = bytes > tuning::kOverlapBytes},
         &parameter, device, context);
}

template <typename Bits, typename Function>
void launch_map(const Map<Function>& map, int device, const rk_context& context) {
  const Elements& in = map.in;
  const bool dense = in.rank == 1 && in.strides[0] == 1 && is_aligned_for<uint4>(in.data);
  launch_over(dense ? map_kernel<Bits, Function, true> : map_kernel<Bits, Function, false>, map,
              in.count * in.bytes, device, context);
}

template <typename T>
void launch_fill(const Fill& fill, int device, const rk_context& context) {
  const int64_t count = fill.progression.count;
  launch_over(count <= UINT32_MAX ? fill_kernel<T, uint32_t> : fill_kernel<T, uint64_t>, fill,
              count * static_cast<int64_t>(sizeof(T)), device, context);
}

}  // namespace

void test_bits(const Elements& in, BitTest<uint64_t> test, uint8_t* out, int device,
               const rk_context& context) {
  with_bits(in.bytes, [&]<typename Bits>(Bits) {
    launch_map<Bits>(Map<Predicate<Bits>>{out, {test.narrowed<Bits>()}, in}, device, context);
  });
}

void copy(const Elements& in, void* out, int device, const rk_context& context) {
  // Only the compute types are ever copied.
  if (in.bytes == 2) {
    launch_map<uint16_t>(Map<Identity<uint16_t>>{static_cast<uint16_t*>(out), {}, in}, device,
                         context);
  } else {
    launch_map<uint32_t>(Map<Identity<uint32_t>>{static_cast<uint32_t*>(out), {}, in}, device,
                         context);
  }
}

void fill(const Progression& progression, void* out, int device, const rk_context& context) {
  const Fill fill{progression, out};
  switch (progression.dtype) {
    case DType::kFloat32:
      return launch_fill<float>(fill, device, context);
    case DType::kFloat16:
      return launch_fill<__half>(fill, device, context);
    case DType::kBFloat16:
      return launch_fill<__nv_bfloat16>(fill, device, context);
    case DType::kFloat64:
      return launch_fill<double>(fill, device, context);
    case DType::kInt16:
      return launch_fill<uint16_t>(fill, device, context);
    case DType::kInt32:
      return launch_fill<uint32_t>(fill, device, context);
    default:
      return launch_fill<uint64_t>(fill, device, context);
  }
}

}  // namespace rk::cuda
