// rms_norm(x, weight?, residual?) -> y, sum?

#include "onnxruntime/operator.h"
#include "onnxruntime/view.h"

namespace rk::ort {
namespace {

enum Input { kX, kWeight, kResidual, kInputs };

// One term of the sum, repeated along each axis where it has size 1 and the other term has not.
class Stretched {
 public:
  const DLTensor* set(const DLTensor& term, const DLTensor& other) {
    const auto require_fit = [&](bool fits) {
      require(fits, "x and residual must have one rank and broadcast, got ", Sizes{shape_of(term)},
              " and ", Sizes{shape_of(other)});
    };
    require_fit(term.ndim == other.ndim);
    shape_.resize(term.ndim);
    strides_.resize(term.ndim);
    int64_t stride = 1;
    for (int32_t axis = term.ndim - 1; axis >= 0; --axis) {
      const int64_t size = term.shape[axis];
      require_fit(size == 1 || other.shape[axis] == 1 || size == other.shape[axis]);
      shape_[axis] = size == 1 ? other.shape[axis] : size;
      strides_[axis] = size == 1 ? 0 : stride;
      stride *= size;
    }
    tensor_ = term;
    tensor_.shape = shape_.data();
    tensor_.strides = strides_.data();
    return &tensor_;
  }

 private:
  DLTensor tensor_;
  std::vector<int64_t> shape_;
  std::vector<int64_t> strides_;
};

class RmsNorm final : public Kernel {
 public:
  explicit RmsNorm(const Attributes& attributes)
      : norm_(read_norm(attributes)), width_(attributes.integer("width", 0)) {
    require(width_ >= 0, "width must not be negative, got ", width_);
  }

  void infer(Shapes& shapes) const override {
    auto x = shapes.input(kX);
    const auto residual = shapes.input(kResidual);
    if (!x || (x->dims.empty() && residual)) x = residual;
    if (!x) return;
    if (residual && residual->dims.size() == x->dims.size()) {
      for (size_t i = 0; i < x->dims.size(); ++i) {
        x->dims[i] = broadcast(x->dims[i], residual->dims[i]);
      }
    }
    shapes.set_output(x->type, x->dims);
  }

  void compute(Run& run, uint32_t outputs) const override {
    const DLTensor* x = run.input(kX);
    const DLTensor* residual = run.input(kResidual);
    Stretched terms[2];
    if (residual != nullptr && !std::ranges::equal(shape_of(*x), shape_of(*residual))) {
      x = terms[0].set(*run.input(kX), *run.input(kResidual));
      residual = terms[1].set(*run.input(kResidual), *run.input(kX));
    }
    const Shape shape = shape_of(*x);
    require((residual != nullptr) == (outputs == 0b11),
            "the input residual and the output sum go together, got only one of them");
    rk_rms_norm_args args{.x = x,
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
