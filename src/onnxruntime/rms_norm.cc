// rms_norm(x, weight?, residual?) -> y, sum?

#include "onnxruntime/operator.h"
#include "onnxruntime/view.h"

namespace rk::ort {
namespace {

enum Input { kX, kWeight, kResidual, kInputs };

class RmsNorm final : public Kernel {
 public:
  explicit RmsNorm(const Attributes& attributes)
      : norm_(read_norm(attributes)), width_(attributes.integer("width", 0)) {
    require(width_ >= 0, "width must not be negative, got ", width_);
  }

  void infer(Shapes& shapes) const override {
    // A residual is shaped like x, and only one of them may be known.
    for (const Input input : {kX, kResidual}) {
      if (const auto like = shapes.input(input)) shapes.set_output(like->type, like->dims);
    }
  }

  void compute(Run& run, uint32_t outputs) const override {
    const DLTensor* residual = run.input(kResidual);
    const Shape shape = shape_of(*run.input(kX));
    require((residual != nullptr) == (outputs == 0b11),
            "the input residual and the output sum go together, got only one of them");
    rk_rms_norm_args args{.x = run.input(kX),
                          .out = run.allocate(0, shape),
                          .norm = norm_,
                          .residual = residual,
                          .sum = residual != nullptr ? run.allocate(1, shape) : nullptr};
    args.norm.weight = run.input(kWeight);

    View views[2];
    if (width_ > 0) {
      require(residual == nullptr, "width must be 0 with a residual, got ", width_);
      require(!shape.empty() && shape.back() % width_ == 0,
              "the last axis of x must be a multiple of width ", width_, ", got ", Sizes{shape});
      int64_t values = 1;
      for (const int64_t size : shape) values *= size;
      args.x = views[0].set(*args.x, {values / width_, width_}, {width_, 1});
      args.out = views[1].set(*args.out, {values / width_, width_}, {width_, 1});
    }
    check(rk_rms_norm(&args, run.context()));
  }

 private:
  rk_norm norm_;
  int64_t width_;
};

}  // namespace

Operator rms_norm_operator() {
  return {.name = "rms_norm",
          .inputs = kInputs,
          .optional_inputs = 1U << kWeight | 1U << kResidual,
          .outputs = {kAnyType, kAnyType},
          .create = [](const Attributes& given) { return std::make_unique<RmsNorm>(given); }};
}

}  // namespace rk::ort
