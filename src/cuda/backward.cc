// Deals a gradient's work to blocks and threads. The plan depends on the shapes alone, and so does
// the order in which a weight's gradient is summed.
#include <algorithm>

#include "cuda/cuda.h"
#include "cuda/deal.h"
#include "cuda/device.h"
#include "cuda/kernels.h"
#include "cuda/layout.h"
#include "cuda/tuning.h"

namespace rk::cuda {
namespace {

// The kernel that a stream needs, unless it turns out to suit the direct one.
Kernel kernel_for(const Pass& pass, const Stream& stream) {
  if (stream.rotate) return Kernel::kHeadsBackward;
  if (stream.norm.across_heads || stream.width > 2 * chunk_size(pass) * kMaxRowThreads) {
    return Kernel::kLongNormBackward;
  }
  return stream.width > kNarrowWidth ? Kernel::kWideNormBackward : Kernel::kNarrowNormBackward;
}

// One launch, and the sum of its partial weight gradients.
class Part {
 public:
  // Takes streams [first, first + count), which need one kernel.
  Part(const Backward& backward, int first, int count) {
    Pass& pass = plan_.plan.pass = backward.pass;
    pass.stream_count = count;
    plan_.upstream_sum = backward.upstream_sum;
    for (int i = 0; i < count; ++i) {
      pass.streams[i] = backward.pass.streams[first + i];
      View& upstream = plan_.gradients[i].upstream = backward.upstream[first + i];
      View& result = reduction_.matrices[i].result = backward.weight_gradient[first + i];
      merge_heads(pass.streams[i], {&upstream, &result, &plan_.upstream_sum});
    }
    kernel_ = kernel_for(pass, pass.streams[0]);
    lay_out_channels(plan_.plan);
    deal();
  }

  size_t workspace_floats() const {
    size_t floats = 0;
    for (const Reduction::Matrix& matrix : reduction_.matrices) floats += floats_of(matrix);
    return floats;
  }

  void run(float* workspace, int device, const rk_context& context, FaultRecord* faults) {
    const Pass& pass = plan_.plan.pass;
    plan_.plan.faults = faults;
    const int chunk = chunk_size(pass);
    bool aligned = is_aligned(plan_.upstream_sum, chunk);
    bool direct = !plan_.upstream_sum && plan_.plan.vector_table && folds_directly(pass);
    for (int i = 0; i < pass.stream_count; ++i) {
      aligned &=
          is_aligned(pass, pass.streams[i]) && is_aligned(plan_.gradients[i].upstream, chunk);
      direct &= plan_.plan.layouts[i].vector_weight && !regroups(pass, pass.streams[i]);
      Reduction::Matrix& matrix = reduction_.matrices[i];
      if (!matrix.result) continue;
      matrix.partials = plan_.gradients[i].partials = workspace;
      workspace += floats_of(matrix);
    }
    const Kernel kernel = aligned && direct ? Kernel::kDirectHeadsBackward : kernel_;
    launch(find_kernel(pass.dtype(), {kernel, aligned}), geometry_, &plan_, device, context);
    reduce(reduction_, pass.stream_count, device, context);
  }

  static void reduce(const Reduction& reduction, int count, int device, const rk_context& context) {
    int columns = 0;
    for (const auto& matrix : reduction.matrices) columns = std::max(columns, matrix.columns);
    if (columns == 0) return;
    const Geometry geometry = {dim3(ceil_div(columns, Reduction::kColumns), count),
                               Reduction::kThreads, sizeof(float) * Reduction::kThreads};
    launch(reduction_kernel(), geometry, &reduction, device, context);
  }

 private:
  // Keeps the next matrix aligned.
  static size_t floats_of(const Reduction::Matrix& matrix) {
    return ceil_div(int64_t{matrix.rows} * matrix.columns, 4) * 4;
  }

  bool takes_one_row() const {
    return kernel_ == Kernel::kWideNormBackward || kernel_ == Kernel::kLongNormBackward;
  }

  void deal() {
    const Plan& plan = plan_.plan;
    const int count = plan.pass.stream_count;
    int64_t token_items = 0;
    int64_t widest = 0;
    for (int i = 0; i < count; ++i) {
      token_items += int64_t{plan.pass.streams[i].heads} * plan.layouts[i].items.value;
      widest = std::max(widest, row_threads(plan.pass.streams[i], plan.layouts[i]));
    }
    if (kernel_ == Kernel::kWideNormBackward) widest = segment_threads(plan.pass, plan.layouts[0]);
    geometry_.grid = dim3(0);
    geometry_.threads = takes_one_row() ? whole_warps(std::min<int64_t>(widest, kMaxRowThreads))
                                        : block_threads(widest);
    for (int i = 0; i < count; ++i) deal_stream(i, token_items);
  }

  void deal_stream(int i, int64_t token_items) {
    const Plan& plan = plan_.plan;
    const Stream& stream = plan.pass.streams[i];
    Layout& layout = plan_.plan.layouts[i];
    GradientLayout& gradient = plan_.gradients[i];
    Reduction::Matrix& matrix = reduction_.matrices[i];
    const int64_t threads = geometry_.threads;

    gradient.per_head = stream.norm.weight.head != 0 || matrix.result.head != 0;
    layout.row_threads = takes_one_row() ? Divisor::of(threads) : layout.items;
    layout.rows = layout.row_threads.divide(threads).quotient;
    const int64_t fitting =
        plan.total * token_items / tuning::kWaveMultiprocessors / tuning::kBackwardThreads;
    const bool runs = stream.rotate && !gradient.per_head;
    set_run(layout, stream.heads,
            runs ? std::min<int64_t>(fitting, tuning::kLongestBackwardRun) : 1);
    const size_t shared = kernel_ == Kernel::kLongNormBackward   ? use_row_sums(stream, layout, 2)
                          : kernel_ == Kernel::kWideNormBackward ? use_segment_sums(layout, 2)
                                                                 : use_staged_sums(layout, 2);
    geometry_.shared_bytes = std::max(geometry_.shared_bytes, shared);
    const int64_t groups = layout.groups.value;
    gradient.tasks = countable(plan.total * groups);

    // The stream's share of the wave, trimmed so that every slot takes as many tasks.
    const int64_t wave = tuning::kWaveMultiprocessors * (tuning::kBackwardThreads / threads);
    const int64_t share = wave * stream.heads * layout.items.value / token_items;
    const int64_t rounds = ceil_div(gradient.tasks, std::max<int64_t>(share, 1) * layout.rows);
    const int64_t multiple = gradient.per_head ? groups : 1;
    gradient.slots = ceil_div(ceil_div(gradient.tasks, rounds), multiple) * multiple;
    const int64_t blocks = ceil_div(gradient.slots, layout.rows);
    add_blocks(layout, blocks, geometry_);

    if (!matrix.result) return;
    const int64_t heads_written = takes_one_row()     ? blocks * layout.run
                                  : gradient.per_head ? gradient.slots
                                                      : blocks;
    const int heads = matrix.result.head != 0 ? stream.heads : 1;
    matrix.width = stream.width;
    matrix.columns = heads * stream.width;
    matrix.rows = static_cast<int>(countable(heads_written / heads));
  }

  Kernel kernel_;
  BackwardPlan plan_;
  Geometry geometry_;
  Reduction reduction_;
};

// Streams that rotate share a launch. The others each have their own.
template <typename Visit>
void for_each_part(const Backward& backward, const Visit& visit) {
  const int streams = backward.pass.stream_count;
  const int count = backward.pass.streams[0].rotate ? streams : 1;
  for (int first = 0; first < streams; first += count) visit(Part(backward, first, count));
}

}  // namespace

size_t workspace_bytes(const Backward& backward) {
  size_t floats = 0;
  for_each_part(backward,
                [&](const Part& part) { floats = std::max(floats, part.workspace_floats()); });
  return sizeof(float) * floats;
}

void run(const Backward& backward, void* workspace, int device, const rk_context& context) {
  FaultRecord* faults = open_sink(context, device);
  for_each_part(backward, [&](Part&& part) {
    part.run(static_cast<float*>(workspace), device, context, faults);
  });
}

void fill_zero(const View& weight_gradient, int heads, int width, int device,
               const rk_context& context) {
  Reduction reduction;
  reduction.matrices[0] = {.columns = heads * width, .width = width, .result = weight_gradient};
  Part::reduce(reduction, 1, device, context);
}

}  // namespace rk::cuda
