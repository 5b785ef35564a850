// Deals a gradient's work to blocks and threads. The plan depends on the shapes and strides alone,
// and so does the order in which a weight's gradient is summed.
#include <algorithm>

#include "cuda/backward.h"
#include "cuda/cuda.h"
#include "cuda/deal.h"
#include "cuda/device.h"
#include "cuda/kernels.h"
#include "cuda/layout.h"
#include "cuda/tuning.h"

namespace rk::cuda {
namespace {

Kernel kernel_for(const Operand& operand) {
  if (operand.rotate) return Kernel::kHeadsBackward;
  if (operand.norm.across_heads || operand.width > kWidestHeldRow) {
    return Kernel::kLongNormBackward;
  }
  return operand.width > kNarrowWidth ? Kernel::kWideNormBackward : Kernel::kNarrowNormBackward;
}

bool has_weight_of_t(const Pass& pass) {
  const View& weight = pass.operands[0].norm.weight;
  return weight && weight.dtype == pass.dtype();
}

// A thread takes several items if a block cannot have one for each, or if a block that did would
// leave a third of its SM idle.
int wide_row_items(const Pass& pass, int64_t items) {
  const bool idles =
      2 * items > tuning::kBackwardThreads && 3 * items <= int64_t{2} * tuning::kBackwardThreads;
  const bool several = items > kMaxRowThreads || (idles && has_weight_of_t(pass));
  return several ? most_backward_items(chunk_size(pass)) : 1;
}

// One launch, and the sum of its partial weight gradients.
class Part {
 public:
  // Takes operands [first, first + count), which need one kernel.
  Part(const Backward& backward, int first, int count) {
    Pass& pass = plan_.plan.pass = backward.pass;
    pass.operand_count = count;
    plan_.upstream_sum = backward.upstream_sum;
    for (int i = 0; i < count; ++i) {
      pass.operands[i] = backward.pass.operands[first + i];
      View& upstream = plan_.gradients[i].upstream = backward.upstream[first + i];
      View& result = reduction_.matrices[i].result = backward.weight_gradient[first + i];
      merge_heads(pass.operands[i], {&upstream, &result, &plan_.upstream_sum});
    }
    variant_.kernel = kernel_for(pass.operands[0]);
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
    for (int i = 0; i < pass.operand_count; ++i) {
      Reduction::Matrix& matrix = reduction_.matrices[i];
      if (!matrix.result) continue;
      matrix.partials = plan_.gradients[i].partials = workspace;
      workspace += floats_of(matrix);
    }
    variant_.aligned =
        is_all_aligned() && (variant_.kernel == Kernel::kLongNormBackward || digest());
    variant_.table = pass.rotation.cos.dtype;
    variant_.staged = !folds_directly(pass);
    variant_.mode = pass.positions.axes > 1 ? Mode::kExtra : Mode::kPlain;
    launch(find_kernel(pass.dtype(), variant_), geometry_, &plan_, device, context);
    reduce(reduction_, pass.operand_count, device, context);
  }

  static void reduce(const Reduction& reduction, int count, int device, const rk_context& context) {
    int columns = 0;
    for (const auto& matrix : reduction.matrices) columns = std::max(columns, matrix.columns);
    if (columns == 0) return;
    const bool wide = count * ceil_div(columns, Reduction::kColumns) > tuning::kReductionBlocks;
    const Geometry geometry = {
        dim3(ceil_div(columns, wide ? Reduction::kWideColumns : Reduction::kColumns), count),
        Reduction::kThreads, sizeof(float) * Reduction::kThreads};
    launch(reduction_kernel(wide), geometry, &reduction, device, context);
  }

 private:
  // Keeps the next matrix aligned.
  static size_t floats_of(const Reduction::Matrix& matrix) {
    return ceil_div(int64_t{matrix.rows} * matrix.columns, 4) * 4;
  }

  bool is_all_aligned() const {
    const Pass& pass = plan_.plan.pass;
    const int chunk = chunk_size(pass);
    bool aligned = is_aligned(plan_.upstream_sum, chunk);
    for (int i = 0; i < pass.operand_count; ++i) {
      aligned = aligned && is_aligned(pass, pass.operands[i], chunk) &&
                is_aligned(plan_.gradients[i].upstream, chunk);
    }
    return aligned;
  }

  // Returns whether DirectRows can take the plan, which is aligned.
  bool digest() {
    const Pass& pass = plan_.plan.pass;
    // Kernels for several axes have tables of T, and those for several items weights of T.
    const bool compiled = (pass.positions.axes == 1 || pass.rotation.cos.dtype == pass.dtype()) &&
                          (variant_.run == 1 || has_weight_of_t(pass));
    if (!compiled || !has_direct_tables(pass) || pass.rotation.scale != 1 ||
        needs_full_width(pass)) {
      return false;
    }
    Digester digester(plan_.plan, chunk_size(pass));
    plan_.tokens = digester.tokens();
    plan_.sum_steps = digester.steps(plan_.upstream_sum, 0);
    for (int i = 0; i < pass.operand_count; ++i) {
      const Operand& operand = pass.operands[i];
      GradientLayout& gradient = plan_.gradients[i];
      if (gradient.token_slots == 0 || regroups(pass, operand) ||
          !is_aligned(operand.norm.weight, chunk_size(pass))) {
        return false;
      }
      plan_.operands[i] = digester.operand(i);
      gradient.upstream_steps = digester.steps(gradient.upstream, i);
    }
    return digester.fits();
  }

  bool takes_one_row() const {
    return variant_.kernel == Kernel::kWideNormBackward ||
           variant_.kernel == Kernel::kLongNormBackward;
  }

  void deal() {
    const Plan& plan = plan_.plan;
    const int count = plan.pass.operand_count;
    const int64_t token_items = total_items(plan) / plan.total;
    int64_t widest = widest_row(plan);
    if (variant_.kernel == Kernel::kWideNormBackward) {
      widest = segment_threads(plan.pass, plan.layouts[0]);
      variant_.run = wide_row_items(plan.pass, widest);
      widest = ceil_div(widest, variant_.run);
    }
    geometry_.grid = dim3(0);
    geometry_.threads = takes_one_row() ? whole_warps(std::min<int64_t>(widest, kMaxRowThreads))
                                        : block_threads(widest);
    for (int i = 0; i < count; ++i) deal_operand(i, token_items);
  }

  void deal_operand(int i, int64_t token_items) {
    const Plan& plan = plan_.plan;
    const Operand& operand = plan.pass.operands[i];
    Layout& layout = plan_.plan.layouts[i];
    GradientLayout& gradient = plan_.gradients[i];
    Reduction::Matrix& matrix = reduction_.matrices[i];
    const int64_t threads = geometry_.threads;

    const bool across = operand.norm.across_heads;
    gradient.per_head = across || operand.norm.weight.head != 0 || matrix.result.head != 0;
    layout.row_threads = Divisor::of(takes_one_row() ? threads : row_threads(operand, layout));
    layout.rows = layout.row_threads.divide(threads).quotient;
    set_run(layout, operand.heads, across ? operand.heads : 1);
    const size_t shared =
        variant_.kernel == Kernel::kLongNormBackward   ? use_row_sums(operand, layout, 2)
        : variant_.kernel == Kernel::kWideNormBackward ? use_segment_sums(layout, 2)
                                                       : use_stage(layout, 2);
    geometry_.shared_bytes = std::max(geometry_.shared_bytes, shared);
    const int64_t groups = layout.groups.value;
    gradient.tasks = countable(plan.total * groups);

    // The operand's share of the wave, trimmed so that every slot takes as many tasks.
    const int64_t wave = tuning::kWaveMultiprocessors * (tuning::kBackwardThreads / threads);
    const int64_t share = wave * operand.heads * layout.items.value / token_items;
    const int64_t most = std::max<int64_t>(share, 1) * layout.rows;
    const auto trimmed = [](int64_t count, int64_t limit) {
      return ceil_div(count, ceil_div(count, limit));
    };
    // A slot keeps to one head if it must, or if that leaves little of the wave unused.
    if (gradient.per_head || groups * 8 <= most) {
      gradient.token_slots = trimmed(plan.total, std::max<int64_t>(most / groups, 1));
      gradient.slots = gradient.token_slots * groups;
    } else {
      gradient.slots = trimmed(gradient.tasks, most);
    }
    const int64_t blocks = ceil_div(gradient.slots, layout.rows);
    add_blocks(layout, blocks, geometry_);

    if (!matrix.result) return;
    const int64_t heads_written = gradient.per_head ? int64_t{gradient.slots} * layout.run : blocks;
    const int heads = matrix.result.head != 0 ? operand.heads : 1;
    matrix.width = Divisor::of(operand.width);
    matrix.columns = heads * operand.width;
    matrix.rows = static_cast<int>(countable(heads_written / heads));
  }

  Variant variant_ = {};
  BackwardPlan plan_;
  Geometry geometry_;
  Reduction reduction_;
};

// Operands that rotate share a launch. The others each have their own.
template <typename Visit>
void for_each_part(const Backward& backward, const Visit& visit) {
  const int operands = backward.pass.operand_count;
  const int count = backward.pass.operands[0].rotate ? operands : 1;
  for (int first = 0; first < operands; first += count) visit(Part(backward, first, count));
}

}  // namespace

bool fuses_gradient(const Pass& pass, const Operand& operand) {
  constexpr int kLongestRow = 5120 + 512;  // whose two sums fit in shared memory
  const int chunk = chunk_size(pass);
  // Whole chunks with ragged halves: two fast kernels beat a slow one, unless launches are what
  // counts.
  const int64_t elements = pass.batch * pass.tokens * operand.heads * operand.width;
  if (operand.width % chunk == 0 && !is_cut_at(pass, operand, chunk) &&
      elements * size_of(pass.dtype()) > tuning::kLargeBytes) {
    return false;
  }
  Layout layout;
  cut_items(pass, operand, chunk, layout);
  return row_threads(operand, layout) <= kMaxRowThreads &&
         int64_t{operand.width} * (operand.norm.across_heads ? operand.heads : 1) <= kLongestRow;
}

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
  reduction.matrices[0] = {.columns = heads * width,
                           .width = Divisor::of(std::max(width, 1)),
                           .result = weight_gradient};
  Part::reduce(reduction, 1, device, context);
}

}  // namespace rk::cuda
