// Deals a gradient's work to blocks and threads. The plan depends on the shapes alone, and so does the
// order in which a weight's gradient is summed.
#include <algorithm>

#include "cuda/cuda.h"
#include "cuda/device.h"
#include "cuda/kernels.h"
#include "cuda/layout.h"
#include "cuda/tuning.h"

namespace rk::cuda {
namespace {

// The launch for the streams that have wide rows, or for the others.
class Part {
 public:
  Part(const Backward& backward, bool wide) : wide_(wide) {
    Pass& pass = plan_.plan.pass = backward.pass;
    plan_.upstream_sum = backward.upstream_sum;
    pass.stream_count = 0;
    for (int i = 0; i < backward.pass.stream_count; ++i) {
      if (has_wide_rows(backward.pass.streams[i]) != wide) continue;
      const int kept = pass.stream_count++;
      pass.streams[kept] = backward.pass.streams[i];
      plan_.gradients[kept].upstream = backward.upstream[i];
      reduction_.matrices[kept].result = backward.weight_gradient[i];
    }
    if (pass.stream_count == 0) return;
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
    if (pass.stream_count == 0) return;
    plan_.plan.faults = faults;
    const int chunk = chunk_size(pass);
    bool aligned = is_aligned(plan_.upstream_sum, chunk);
    for (int i = 0; i < pass.stream_count; ++i) {
      aligned &= is_aligned(pass, pass.streams[i]) && is_aligned(plan_.gradients[i].upstream, chunk);
      Reduction::Matrix& matrix = reduction_.matrices[i];
      if (!matrix.result) continue;
      matrix.partials = plan_.gradients[i].partials = workspace;
      workspace += floats_of(matrix);
    }
    Kernel kernel = Kernel::kRowsBackward;
    if (!wide_) {
      const bool direct = aligned && !plan_.upstream_sum && is_direct(plan_.plan);
      kernel = direct ? Kernel::kDirectHeadsBackward : Kernel::kHeadsBackward;
    }
    launch(find_kernel(kernel, pass.dtype(), aligned), geometry_, &plan_, device, context);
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

  int64_t row_items(int i) const {
    const Stream& stream = plan_.plan.pass.streams[i];
    return int64_t{plan_.plan.layouts[i].items.value} *
           (stream.norm.across_heads ? stream.heads : 1);
  }

  void deal() {
    const Plan& plan = plan_.plan;
    const int count = plan.pass.stream_count;
    int64_t token_items = 0;
    int64_t most = 0;
    for (int i = 0; i < count; ++i) {
      token_items += int64_t{plan.pass.streams[i].heads} * plan.layouts[i].items.value;
      most = std::max(most, row_items(i));
    }
    geometry_.grid = dim3(0);
    if (wide_) {
      geometry_.threads = whole_warps(std::min<int64_t>(most, kMaxRowThreads));
      geometry_.shared_bytes = sizeof(float) * 4 * kPartials;
    } else {
      geometry_.threads = most * 4 > tuning::kHeadThreads ? kMaxHeadThreads : tuning::kHeadThreads;
    }
    for (int i = 0; i < count; ++i) deal_stream(i, token_items);
  }

  void deal_stream(int i, int64_t token_items) {
    const Plan& plan = plan_.plan;
    const Stream& stream = plan.pass.streams[i];
    Layout& layout = plan_.plan.layouts[i];
    GradientLayout& gradient = plan_.gradients[i];
    Reduction::Matrix& matrix = reduction_.matrices[i];
    const int64_t threads = geometry_.threads;
    const int64_t wave = wide_ ? tuning::kRowBackwardThreads : tuning::kBackwardThreads;

    gradient.per_head = stream.norm.weight.head != 0 || matrix.result.head != 0;
    if (wide_) {
      layout.rows = 1;
      layout.run = stream.norm.across_heads ? stream.heads : 1;
    } else {
      layout.rows = static_cast<int>(threads / layout.items.value);
      const int64_t longest =
          std::min<int64_t>(plan.total * token_items / wave, tuning::kLongestBackwardRun);
      layout.run = gradient.per_head ? 1 : even_run(stream.heads, longest);
      geometry_.shared_bytes =
          std::max(geometry_.shared_bytes, stage_bytes(layout, 2 * layout.rows));
    }
    const int64_t groups = ceil_div(stream.heads, layout.run);
    layout.groups = Divisor::of(groups);
    gradient.tasks = countable(plan.total * groups);

    // The stream's share of the wave, trimmed so that every slot takes as many tasks.
    const int64_t share = wave / threads * stream.heads * layout.items.value / token_items;
    const int64_t rounds = ceil_div(gradient.tasks, std::max<int64_t>(share, 1) * layout.rows);
    const int64_t multiple = gradient.per_head ? groups : 1;
    gradient.slots = ceil_div(ceil_div(gradient.tasks, rounds), multiple) * multiple;
    const int64_t blocks = ceil_div(gradient.slots, layout.rows);
    layout.first_block = geometry_.grid.x;
    geometry_.grid.x = countable(geometry_.grid.x + blocks);

    if (!matrix.result) return;
    const int64_t heads_written = wide_ ? blocks * layout.run
                                  : gradient.per_head ? gradient.slots
                                                      : blocks;
    const int heads = matrix.result.head != 0 ? stream.heads : 1;
    matrix.width = stream.width;
    matrix.columns = heads * stream.width;
    matrix.rows = static_cast<int>(countable(heads_written / heads));
  }

  bool wide_;
  BackwardPlan plan_;
  Geometry geometry_;
  Reduction reduction_;
};

}  // namespace

size_t workspace_bytes(const Backward& backward) {
  if (backward.pass.stream_count == 0) return 0;
  return sizeof(float) * std::max(Part(backward, true).workspace_floats(),
                                  Part(backward, false).workspace_floats());
}

void run(const Backward& backward, void* workspace, int device, const rk_context& context) {
  FaultRecord* faults = open_sink(context, device);
  for (const bool wide : {true, false}) {
    Part(backward, wide).run(static_cast<float*>(workspace), device, context, faults);
  }
}

void fill_zero(const View& weight_gradient, int heads, int width, int device,
               const rk_context& context) {
  Reduction reduction;
  reduction.matrices[0] = {.columns = heads * width, .width = width, .result = weight_gradient};
  Part::reduce(reduction, 1, device, context);
}

}  // namespace rk::cuda
