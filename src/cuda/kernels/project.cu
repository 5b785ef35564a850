// A projection of a few tokens, with its two epilogues: a gate and a residual, or the pass.
#include "core/activate.h"
#include "cuda/device/head_pass.cuh"
#include "cuda/device/instantiate.cuh"
#include "cuda/device/product.cuh"

namespace rk::cuda {

// A thread's elements of a bias, a residual or the output: one in each half of each group.
template <typename T>
class OutputColumn {
 public:
  // `first` is the offset of the element in the block's first row. The tensor may be absent.
  RK_DEVICE OutputColumn(const View& view, int64_t first)
      : first_(view ? static_cast<char*>(view.data) + (first * int{sizeof(T)}) : nullptr),
        stride_(view.channel * int{sizeof(T)}) {}

  // As loaded, or zero.
  RK_DEVICE Words<1> load(int row, bool wanted) const {
    Words<1> bits = {};
    if (first_ != nullptr && wanted) load_part<sizeof(T)>(bits, 0, address(row));
    return bits;
  }

  RK_DEVICE char* address(int row) const { return first_ + (row * stride_); }

 private:
  char* first_;
  int64_t stride_;
};

template <typename T>
RK_DEVICE Two<Words<1>> load_biases(const BlockRows& rows, int column, int done, int count) {
  return tabulate<2>([&](int half) {
    const View& bias = rows.linear_of(half).bias;
    const int row = rows.half_start(half) + column;
    if (!bias) return Words<1>{};
    return OutputColumn<T>(bias, 0).load(rows.first + done + row, row < count);
  });
}

// nvcc would widen them right after their loads, and so stall the main loop.
template <typename T>
RK_DEVICE Floats<2> as_floats(const Two<Words<1>>& loaded) {
  const Two<Words<1>> elements = keep_in_register(loaded);
  return {unpack<T, 1>(elements[0])[0], unpack<T, 1>(elements[1])[0]};
}

template <typename C>
__global__ void __launch_bounds__(C::kMaxThreads)
    project_kernel(const __grid_constant__ ProjectParams params) {
  using T = typename C::T;
  const Projection& projection = params.projection;
  const BlockRows rows(params, true);
  Product<C, false> product(params, rows);
  const FastDivmod::Result at = params.per_batch_row.divide(product.token);
  const auto column_of = [&](const View& view) {
    const int output = params.splits[rows.linear].first_output + rows.first + product.column;
    return OutputColumn<T>(view, view.offset(at.quotient, at.remainder) + (output * view.channel));
  };
  const OutputColumn<T> residual = column_of(projection.residual);
  const OutputColumn<T> out = column_of(projection.out);
  // With a gate, both halves make one output.
  const auto has_output = [&](int half, int count) {
    return product.token < params.tokens && rows.half_start(half) + product.column < count &&
           (half == 1 || !rows.gated);
  };
  const auto round = [](const Floats<2>& values) { return unpack<T, 2>(pack<T>(values)); };

  ptx::grid_dependency_wait(product.dependency());
  product.start();
  Two<Words<1>> biases;
  Two<Words<1>> residuals;
  const auto begin = [&](int done, int count) {
    biases = load_biases<T>(rows, product.column, done, count);
    residuals = tabulate<2>([&](int half) {
      return residual.load(done + rows.half_start(half), has_output(half, count));
    });
  };
  product.run(begin, [&](int done, int count, const Floats<2>& sums) {
    if (product.token >= params.tokens) return;
    Floats<2> y = round(sums + as_floats<T>(biases));
    if (rows.gated) y = round({0, round({activate(projection.activation, y[0])})[0] * y[1]});
    if (projection.residual) y = as_floats<T>(residuals) + y;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (has_output(half, count))
        store_part<sizeof(T)>(pack<T>(y), half, out.address(done + rows.half_start(half)));
    }
  });
}

// A cluster takes one head. Its blocks split the head's rows for the product, and then the tokens
// for the pass: each block sends a token's products to the inbox of the block that finishes it.
template <typename C>
__global__ void __launch_bounds__(C::kMaxThreads)
    project_append_kernel(const __grid_constant__ ProjectAppendParams both) {
  using T = typename C::T;
  const ProjectParams& params = both.project;
  const BlockRows rows(params, false);
  Product<C, true> product(params, rows);
  const RowSplit& split = params.splits[rows.linear];
  const FastDivmod& blocks = split.span_blocks;
  const auto inbox = [&](int place) {
    return reinterpret_cast<float*>(ptx::smem() + params.inbox) + (place * split.span_rows);
  };
  const Mailbox mailbox(params.mailboxes + Mailbox::kBytes);
  mailbox.expect(blocks.divide(params.tokens + blocks.value - 1 - rows.rank).quotient *
                 split.span_rows);
  ptx::cluster_arrive();

  const auto [place, fragment] =
      both.pass.operands[rows.linear].layout.fragments.divide(threadIdx.x);
  const int token = (place * blocks.value) + rows.rank;
  const HeadMap<C> map(both.pass, rows.linear, token, rows.span, fragment, token < params.tokens);
  HeadPass<C> pass(both.pass, map);
  TokenLoader<C> ids(both.pass, map.token);
  if (map.leads()) ids.prefetch(both.pass.index, 0);
  ptx::cluster_wait();

  ptx::grid_dependency_wait(product.dependency());
  if (map.active) ids.load(both.pass.index);
  product.start();
  if (map.active) pass.load(ids);
  Two<Words<1>> biases;
  const auto begin = [&](int done, int count) {
    biases = load_biases<T>(rows, product.column, done, count);
  };
  product.run(begin, [&](int done, int count, const Floats<2>& sums) {
    if (product.token >= params.tokens) return;
    const auto [their_place, owner] = blocks.divide(product.token);
    const Floats<2> y = sums + as_floats<T>(biases);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = rows.half_start(half) + product.column;
      if (row < count) mailbox.send(owner, inbox(their_place) + rows.in_span + done + row, y[half]);
    }
  });
  // Shuffles need only the threads that have a token.
  if (C::kReduce == Reduce::kShuffle && !map.active) return;

  if (C::kReduce == Reduce::kSmem) __syncthreads();  // its sums take the pipeline's memory
  HeadReduce<C, 1> reduce(both.pass, map, pass.settings());
  mailbox.wait();
  const auto x = tabulate<2>([&](int i) {
    Words<C::kVec> floats;
    const float* from = inbox(map.active ? place : 0) + (map.vectors[i] * C::kVec);
    load_part<sizeof floats>(floats, 0, reinterpret_cast<const char*>(from));
    return pack<T>(tabulate<kVecSize<T>>([&](int k) { return bits_as<float>(floats[k]); }));
  });
  pass.finish({x}, reduce);
}

RK_INSTANTIATE(kProject, project_kernel);
RK_INSTANTIATE(kProjectAppend, project_append_kernel);

}  // namespace rk::cuda
