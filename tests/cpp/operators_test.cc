// What only C callers of the named operators can do. tests/ops has the arithmetic and the errors.
#include <gtest/gtest.h>
#include <ropekit/ops.h>

#include <cstdint>
#include <string>
#include <vector>

namespace {

constexpr DLDataType kFloat{kDLFloat, 32, 1};
constexpr DLDataType kHalf{kDLFloat, 16, 1};
constexpr DLDataType kInt{kDLInt, 32, 1};
constexpr DLDataType kBool{kDLBool, 8, 1};

template <typename T>
struct Host {
  const DLTensor* get() {
    tensor = {values.data(), {kDLCPU, 0}, static_cast<int32_t>(shape.size()), dtype, shape.data()};
    return &tensor;
  }

  DLDataType dtype;
  std::vector<int64_t> shape;
  std::vector<T> values;
  DLTensor tensor{};
};

rk_status run(const char* name, const std::vector<const DLTensor*>& inputs,
              const std::vector<rk_attribute>& attributes, const DLTensor* output) {
  const rk_op_args args{name, inputs.data(), static_cast<int32_t>(inputs.size()), attributes.data(),
                        static_cast<int32_t>(attributes.size())};
  const auto give = [](void* user, int32_t, DLDataType, int32_t, const int64_t*) {
    return *static_cast<const DLTensor**>(user);
  };
  return rk_op_run(&args, give, static_cast<void*>(&output), nullptr);
}

bool failed_with(const char* text) {
  return std::string(rk_last_error()).find(text) != std::string::npos;
}

TEST(Operators, WorkInPlaceAndTakeAnIntegerForAFloat) {
  Host<float> x{kFloat, {2}, {3, -3}};
  Host<float> scale{kFloat, {}, {2}};
  ASSERT_EQ(
      run("rms_normalization", {x.get(), scale.get()}, {{.name = "epsilon", .i = 7}}, x.get()),
      RK_OK);
  EXPECT_EQ(x.values, (std::vector{1.5F, -1.5F}));
}

TEST(Operators, RefuseAValueThatIsNotOfTheAttributesType) {
  Host<float> x{kFloat, {2}, {3, -3}};
  Host<float> scale{kFloat, {}, {2}};
  const int64_t axis = -1;
  const auto refuses = [&](const rk_attribute& attribute, const char* message) {
    return run("rms_normalization", {x.get(), scale.get()}, {attribute}, x.get()) ==
               RK_INVALID_TYPE &&
           failed_with(message);
  };
  EXPECT_TRUE(
      refuses({.name = "epsilon", .f = 1e-6}, "in .f, so its .type must be RK_ATTRIBUTE_FLOAT"));
  EXPECT_TRUE(refuses({.name = "epsilon", .type = RK_ATTRIBUTE_FLOAT, .i = 7}, "in .i,"));
  EXPECT_TRUE(refuses({.name = "axis", .f = -1}, "in .f,"));
  EXPECT_TRUE(refuses({.name = "axis", .count = 1, .ints = &axis}, "in .ints,"));
  EXPECT_EQ(x.values, (std::vector{3.0F, -3.0F}));
}

TEST(Operators, RefuseAMeanThatOverlapsAnInput) {
  Host<float> x{kFloat, {1, 1}, {3}};
  Host<float> y = x;
  Host<float> gamma{kFloat, {1}, {2}};
  const DLTensor* inputs[] = {x.get(), x.get(), gamma.get()};
  const DLTensor* outputs[] = {y.get(), x.get()};
  const rk_op_args args{"skip_simplified_layer_normalization", inputs, 3, nullptr, 0, 0b11};
  const auto give = [](void* user, int32_t index, DLDataType, int32_t, const int64_t*) {
    return static_cast<const DLTensor**>(user)[index];
  };
  EXPECT_EQ(rk_op_run(&args, give, static_cast<void*>(outputs), nullptr), RK_INVALID_VALUE);
  EXPECT_TRUE(failed_with("mean overlaps x"));
  EXPECT_EQ(x.values, y.values);
}

TEST(Operators, RotaryStrideRefusesACopyOverItsPositions) {
  Host<uint16_t> x{kHalf, {1, 1, 1, 4}, {7, 7, 7, 7}};
  Host<uint16_t> table{kHalf, {1, 2}, {0, 0}};
  Host<uint16_t> y{kHalf, x.shape, {0, 0, 0, 0}};
  int64_t one = 1;
  const DLTensor past{y.values.data(), {kDLCPU, 0}, 1, kInt, &one};  // where nothing is rotated
  EXPECT_EQ(run("rotary_stride", {x.get(), table.get(), table.get(), nullptr, &past},
                {{.name = "rotary_dim", .i = 2}}, y.get()),
            RK_INVALID_VALUE);
  EXPECT_TRUE(failed_with("y overlaps past_lengths"));
  EXPECT_EQ(y.values, (std::vector<uint16_t>{0, 0, 0, 0}));
}

TEST(Operators, RotaryStrideWithoutOutReturnsACopy) {
  constexpr uint16_t kOne = 0x3C00, kTwo = 0x4000, kMinusTwo = 0xC000;
  Host<uint16_t> x{kHalf, {1, 1, 1, 3}, {7, kOne, kTwo}};
  Host<uint16_t> sin{kHalf, {1, 2}, {kOne, kOne}};
  Host<uint16_t> cos{kHalf, {1, 2}, {0, 0}};
  Host<uint16_t> y{kHalf, x.shape, {0, 0, 0}};
  Host<int32_t> too_far{kInt, {1}, {1}};
  EXPECT_EQ(run("rotary_stride", {x.get(), sin.get(), cos.get(), nullptr, too_far.get()},
                {{.name = "rotary_dim", .i = 2}}, y.get()),
            RK_OUT_OF_RANGE);
  EXPECT_EQ(y.values, (std::vector<uint16_t>{0, 0, 0}));
  ASSERT_EQ(run("rotary_stride", {x.get(), sin.get(), cos.get()}, {{.name = "rotary_dim", .i = 2}},
                y.get()),
            RK_OK);
  EXPECT_EQ(y.values, (std::vector<uint16_t>{7, kMinusTwo, kOne}));
}

TEST(Operators, PrefillNumericsAsAnInputOverridesTheAttribute) {
  // 41 / 41 is 1, but 41 * (1 / 41) is not.
  Host<float> x{kFloat, {1, 1}, {41}};
  Host<float> y = x;
  for (const int32_t prefill : {0, 1}) {
    Host<int32_t> mode{kInt, {1}, {prefill}};
    const std::vector<rk_attribute> attributes = {{.name = "epsilon"},
                                                  {.name = "use_onnx_arithmetic", .i = 1},
                                                  {.name = "prefill_numerics", .i = 1 - prefill}};
    ASSERT_EQ(run("branchwise_rms_norm", {x.get(), nullptr, mode.get()}, attributes, y.get()),
              RK_OK);
    EXPECT_EQ(y.values[0] == 1, prefill == 0);
  }
}

TEST(Operators, RefuseAnOutputThatIsNotWhatTheyAskedFor) {
  Host<float> x{kFloat, {2}, {1, 2}};
  Host<uint8_t> shorter{kBool, {1}, {9}};
  EXPECT_EQ(run("is_nan", {x.get()}, {}, nullptr), RK_OUT_OF_MEMORY);
  EXPECT_EQ(run("is_nan", {x.get()}, {}, x.get()), RK_INVALID_TYPE);
  EXPECT_EQ(run("is_nan", {x.get()}, {}, shorter.get()), RK_INVALID_VALUE);
  EXPECT_TRUE(failed_with("is_nan: y must have shape [2], got [1]"));
  DLTensor inside = *x.get();
  inside.dtype = kBool;
  EXPECT_EQ(run("is_nan", {x.get()}, {}, &inside), RK_INVALID_VALUE);
  EXPECT_TRUE(failed_with("y overlaps x"));
  EXPECT_EQ(x.values, (std::vector{1.0F, 2.0F}));
}

TEST(Operators, AnswerToOnnxsNames) {
  for (int32_t i = 0; const rk_op_schema* schema = rk_op_at(i); ++i) {
    if (schema->onnx_name == nullptr) continue;
    const std::string domain = schema->onnx_domain[0] == '\0' ? "ai.onnx" : schema->onnx_domain;
    EXPECT_EQ(rk_op_find((domain + '.' + schema->onnx_name).c_str()), schema);
    EXPECT_STREQ(rk_op_find(schema->onnx_name)->onnx_name, schema->onnx_name);
  }
  EXPECT_STREQ(rk_op_find("RotaryEmbedding")->name, "rotary_embedding");
  for (const char* name : {"", ".", ".IsNaN", "com.microsoft.IsNaN", "ai.onnx.is_nan", "isnan"}) {
    EXPECT_EQ(rk_op_find(name), nullptr) << name;
  }
  Host<float> x{kFloat, {2}, {3, -3}};
  Host<float> scale{kFloat, {}, {2}};
  ASSERT_EQ(run("RMSNormalization", {x.get(), scale.get()}, {{.name = "epsilon"}}, x.get()), RK_OK);
  EXPECT_EQ(x.values, (std::vector{2.0F, -2.0F}));
}

TEST(Operators, NameWhatTheyDoNotKnow) {
  Host<float> x{kFloat, {1}, {1}};
  const rk_attribute flag{.name = "detect_positive"};
  EXPECT_EQ(run("softmax", {x.get()}, {}, nullptr), RK_UNSUPPORTED);
  EXPECT_TRUE(failed_with("there is no operator named softmax"));
  EXPECT_EQ(run("is_inf", {x.get()}, {{.name = "axis"}}, nullptr), RK_INVALID_VALUE);
  EXPECT_TRUE(failed_with("unknown attribute axis; expected detect_positive, detect_negative"));
  EXPECT_EQ(run("is_inf", {x.get()}, {flag, flag}, nullptr), RK_INVALID_VALUE);
  EXPECT_TRUE(failed_with("detect_positive is given twice"));
}

}  // namespace
