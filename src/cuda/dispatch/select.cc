#include "cuda/dispatch/select.h"

#include <algorithm>
#include <ostream>

#include "core/error.h"
#include "cuda/dispatch/tuning.h"

namespace rk::cuda {
namespace {

bool stores(Storage storage, uint32_t dtypes, const Problem& problem) {
  const DType dtype = storage == Storage::kSame ? problem.pass().dtype() : DType::kFloat32;
  return storage == Storage::kAny || (dtypes & ~bit_of(dtype)) == 0;
}

bool has_options(const Variant& variant, Options options) {
  return ((options & ~variant.options) | (variant.required & ~options)) == 0;
}

// Whether the variant has the code that the problem needs.
bool is_compiled_for(const Variant& variant, const Problem& problem) {
  if (!has_options(variant, problem.options)) return false;
  if (problem.is_gradient != (variant.kernel >= Kernel::kRowNormBackward)) return false;
  if (variant.kernel == Kernel::kGeneric || variant.kernel == Kernel::kGenericBackward) return true;

  // Asynchronous copies take whole Vecs.
  const int vec = variant.kernel == Kernel::kRowNormBackward ? problem.full_vec() : variant.vec;
  const int input_vec = (variant.options & kUnalignedInput) != 0 ? 1 : vec;
  if (problem.vec < vec || problem.input_vec < input_vec ||
      !stores(variant.table, problem.table_dtypes, problem) ||
      !stores(variant.weight, problem.weight_dtypes, problem)) {
    return false;
  }
  if (variant.kernel == Kernel::kRowNorm || variant.kernel == Kernel::kRowNormBackward)
    return problem.only_normalises;
  // Terms are summed where they were read.
  const bool sums_moved = std::ranges::any_of(problem.settings, [](const Settings& settings) {
    return settings.has(kNormAfterRotation) && settings.has(kMovesChannels);
  });
  return !sums_moved && (variant.reduce == Reduce::kSmem || problem.heads_are_segments);
}

// Whether threads of several fragments would keep the device busy, and be more than half full.
bool fills_fragments(const Variant& variant, const Problem& problem, const DeviceInfo& device) {
  int64_t channels = 0;
  for (const Operand& operand : problem.operands())
    channels += int64_t{operand.heads} * operand.width;
  const int wanted =
      (problem.options & kNorm) != 0 ? tuning::kNormThreads : tuning::kRotationThreads;
  const int64_t threads = int64_t{wanted} * device.multiprocessors;
  const int vecs = 2 * variant.fragments;
  if (problem.tokens() * channels < threads * vecs * problem.full_vec()) return false;
  const int thread_heads = variant.fragments * problem.full_vec() / variant.vec;
  int64_t room = 0;
  for (const Operand& operand : problem.operands())
    room += round_up(operand.heads, thread_heads) * operand.width;
  return 2 * channels > room;
}

// False if a variant further down the list does better.
bool is_worthwhile(const Variant& variant, const Problem& problem, const DeviceInfo& device) {
  if (variant.kernel == Kernel::kQkv || variant.kernel == Kernel::kQkvBackward) {
    // An fp8 q moves so few bytes that a thread's set-up counts.
    if (variant.fragments > 2 && !problem.settings[0].has(kQuantise)) return false;
    return variant.fragments == 1 || fills_fragments(variant, problem, device);
  }
  if (variant.kernel == Kernel::kGeneric || variant.kernel == Kernel::kGenericBackward) return true;

  const Operand& operand = problem.operands()[0];
  if (variant.reduce == Reduce::kShuffle) {
    return (!problem.is_gradient && operand.width >= tuning::kNarrowestRow) ||
           (problem.options & ~(variant_list::kAnyQkv | kWeightPerHead)) != 0;
  }
  if (variant.fragments == 1 || problem.is_gradient) return true;
  if (variant.fragments > 2) return segment_threads(problem) > variant.max_threads;
  const bool many = problem.tokens() * operand.heads >= tuning::kManyRows;
  return segment_threads(problem) > tuning::kRowThreads / (many ? 2 : 1);
}

}  // namespace

Plan select(const Problem& problem, const DeviceInfo& device) {
  for (const Variant& variant : variants_of(problem.pass().dtype())) {
    // Most variants fail the first test, and a small call would wait for the others.
    if (!has_options(variant, problem.options) || is_projection(variant) ||
        !is_compiled_for(variant, problem) || !is_worthwhile(variant, problem, device))
      continue;
    if (const std::optional<Plan> plan = plan_for(variant, problem, device)) return *plan;
  }
  fail(RK_INTERNAL_ERROR, "not even the generic kernel takes this call");
}

const Variant& compiled(const Variant& variant, DType dtype) {
  const std::span<const Variant> variants = variants_of(dtype);
  const auto found = std::ranges::find(variants, variant);
  if (found == variants.end()) fail(RK_UNSUPPORTED, variant, " was not compiled for ", dtype);
  return *found;
}

std::optional<Plan> force(const Variant& variant, const Problem& problem,
                          const DeviceInfo& device) {
  const Variant& listed = compiled(variant, problem.pass().dtype());
  return is_compiled_for(listed, problem) ? plan_for(listed, problem, device) : std::nullopt;
}

std::ostream& operator<<(std::ostream& out, const Variant& variant) {
  constexpr const char* kKernels[] = {
      "row_norm",          "qkv",          "generic",         "project", "project_append",
      "row_norm_backward", "qkv_backward", "generic_backward"};
  constexpr const char* kReductions[] = {"shuffle", "smem", "block"};
  constexpr const char* kStorages[] = {"same", "float32", "any"};
  return out << kKernels[static_cast<int>(variant.kernel)] << "<vec " << variant.vec
             << ", fragments " << variant.fragments << ", "
             << kReductions[static_cast<int>(variant.reduce)] << ", table "
             << kStorages[static_cast<int>(variant.table)] << ", weight "
             << kStorages[static_cast<int>(variant.weight)] << ", options 0x" << std::hex
             << variant.options << std::dec << ">";
}

}  // namespace rk::cuda
