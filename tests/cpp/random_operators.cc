#include <ropekit/ops.h>

#include <map>
#include <string_view>

#include "random_calls.h"

namespace ropekit::testing {
namespace {

constexpr int64_t kRows = 16;

// Builds the inputs and attributes of each named operator.
class Node {
 public:
  explicit Node(Scene& scene)
      : scene_(scene),
        dtype_(scene.float_type()),
        batch_(scene.between(1, 2)),
        tokens_(scene.pick({1, 2, 5, 0})),
        heads_(scene.between(1, 3)),
        pairs_(scene.pick({1, 3, 8, 32})),
        width_((2 * pairs_) + scene.pick({0, 2, 64})) {}

  void rotary_embedding() {
    const bool indexed = scene_.maybe();
    const Sizes table = indexed ? Sizes{kRows, pairs_} : Sizes{batch_, tokens_, pairs_};
    inputs = {rotary_input(), tensor(table), tensor(table), indexed ? ids() : nullptr};
  }

  void contrib_rotary_embedding() {
    inputs = {rotary_input(), base_or_ids(), tensor({kRows, pairs_}), tensor({kRows, pairs_})};
    flag("use_fp32_arithmetic");
  }

  void m_rotary_embedding() {
    inputs = {rotary_input(), scene_.indices({3, batch_, tokens_}, kRows, 1),
              tensor({kRows, pairs_}), tensor({kRows, pairs_})};
    sections_ = {scene_.integer(pairs_ - (pairs_ / 3 * 2)), scene_.integer(pairs_ / 3),
                 scene_.integer(pairs_ / 3)};
    attributes.push_back({.name = "mrope_section",
                          .type = RK_ATTRIBUTE_INTS,
                          .count = scene_.fault() ? scene_.pick({-1, 0, 2}) : 3,
                          .ints = scene_.fault() ? nullptr : sections_.data()});
    flag("mrope_layout");
    real("scale", 0.5F);
  }

  void rms_norm_rotary() {
    inputs = {tensor({batch_, tokens_, heads_, slice()}),
              scene_.input(kFloat32, {width_}),
              base_or_ids(),
              tensor({kRows, pairs_}),
              tensor({kRows, pairs_}),
              scene_.maybe() ? scene_.scalar(kInt32, scene_.between(0, 1)) : nullptr};
    integer("rotary_embedding_dim", 2 * pairs_);
    integer("flatten_batch", batch_ == 1 ? scene_.between(0, 1) : 0);
    flag("use_fp32_arithmetic");
    flag("prefill_numerics");
    real("epsilon", 1e-6F);
    outputs = scene_.pick({1, 3});
  }

  void branchwise_rms_norm() {
    const bool onnx = scene_.maybe();
    const bool flat = scene_.maybe();
    const Sizes scale = scene_.pick({Sizes{width_}, Sizes{heads_, width_}, Sizes{heads_ * width_}});
    inputs = {flat ? tensor({tokens_, heads_ * width_})
                   : tensor({tokens_, heads_, onnx ? slice() : width_}),
              scene_.maybe() ? scene_.input(scene_.float_type(), scale) : nullptr};
    integer("num_branches", flat ? heads_ : 0);
    integer("use_onnx_arithmetic", onnx ? 1 : 0);
    real("epsilon", 1e-5F);
    outputs = onnx ? scene_.pick({1, 3}) : 1;
  }

  void rms_normalization() {
    const int64_t axis = scene_.pick({-1, 2, 1});
    inputs = {tensor({tokens_, heads_, width_}),
              scene_.input(scene_.float_type(), axis == 1 ? Sizes{heads_, width_} : Sizes{width_})};
    integer("axis", axis);
    integer("stash_type", 1);
    real("epsilon", 1e-5F);
  }

  void simplified_layer_normalization() {
    rms_normalization();
    outputs = scene_.pick({1, 3});
  }

  void skip_simplified_layer_normalization() {
    const Sizes shape{batch_, tokens_, width_};
    inputs = {tensor(shape), tensor(shape), tensor({width_}),
              scene_.maybe() ? tensor({width_}) : nullptr};
    real("epsilon", 1e-5F);
    outputs = (2 * scene_.between(0, 7)) + 1;
  }

  void rotary_stride() {
    dtype_ = scene_.pick({kFloat16, kBFloat16});
    const Sizes shape{batch_, tokens_, heads_, width_};
    const DLTensor* x = tensor(shape);
    inputs = {x, tensor({kRows, 2 * pairs_}), tensor({kRows, 2 * pairs_}),
              scene_.maybe() ? scene_.output_or(x, dtype_, shape) : nullptr,
              scene_.maybe() ? scene_.indices({batch_}, kRows, scene_.between(-3, 5)) : nullptr};
    integer("rotary_dim", 2 * pairs_);
    flag("bad_position");
  }

  void range() {
    dtype_ = scene_.pick(
        {kInt32, kInt64, kFloat32, DLDataType{kDLInt, 16, 1}, DLDataType{kDLFloat, 64, 1}});
    inputs = {scene_.scalar(dtype_, scene_.between(-9, 9)),
              scene_.scalar(dtype_, scene_.between(-99, 99)),
              scene_.scalar(dtype_, scene_.pick({1, 3, -2}))};
  }

  void is_nan() {
    dtype_ = scene_.pick(
        {dtype_, kFloat8E4M3, DLDataType{kDLFloat8_e5m2, 8, 1}, DLDataType{kDLFloat, 64, 1}});
    Sizes shape(scene_.between(0, 6));
    for (int64_t& size : shape) size = scene_.pick({1, 2, 3, 4, 0});
    inputs = {tensor(shape)};
  }

  void is_inf() {
    is_nan();
    flag("detect_positive");
    flag("detect_negative");
  }

  std::vector<const DLTensor*> inputs;
  std::vector<rk_attribute> attributes;
  uint32_t outputs = 1;

 private:
  const DLTensor* tensor(Sizes shape) { return scene_.input(dtype_, std::move(shape)); }
  const DLTensor* ids() { return scene_.indices({batch_, tokens_}, kRows, 2); }
  const DLTensor* base_or_ids() { return scene_.maybe() ? ids() : scene_.indices({1}, kRows, 4); }

  const DLTensor* rotary_input() {
    integer("num_heads", heads_);
    integer("rotary_embedding_dim", 2 * pairs_);
    flag("interleaved");
    flag("bad_position");
    return scene_.maybe() ? tensor({batch_, heads_, tokens_, width_})
                          : tensor({batch_, tokens_, heads_ * width_});
  }

  // Sets a slice of width_ channels, and returns the size of an axis that holds it.
  int64_t slice() {
    const int64_t start = scene_.between(0, 9);
    integer("input_start", start);
    integer("input_width", width_);
    return start + width_ + scene_.between(0, 3);
  }

  void add(rk_attribute attribute) {
    if (scene_.fault()) attribute.name = scene_.pick<const char*>({nullptr, "", "axis", "scale"});
    attribute.type = static_cast<int32_t>(scene_.integer(attribute.type));
    if (!scene_.fault()) attributes.push_back(attribute);
  }
  void integer(const char* name, int64_t value) { add({.name = name, .i = scene_.integer(value)}); }
  void flag(const char* name) { integer(name, scene_.between(0, 1)); }
  void real(const char* name, float value) {
    add({.name = name, .type = RK_ATTRIBUTE_FLOAT, .f = scene_.real(value)});
  }

  Scene& scene_;
  DLDataType dtype_;
  int64_t batch_, tokens_, heads_, pairs_, width_;
  Sizes sections_;
};

const std::map<std::string_view, void (Node::*)()>& builders() {
  static const std::map<std::string_view, void (Node::*)()> table{
      {"rotary_embedding", &Node::rotary_embedding},
      {"contrib_rotary_embedding", &Node::contrib_rotary_embedding},
      {"m_rotary_embedding", &Node::m_rotary_embedding},
      {"rms_norm_rotary", &Node::rms_norm_rotary},
      {"branchwise_rms_norm", &Node::branchwise_rms_norm},
      {"rms_normalization", &Node::rms_normalization},
      {"simplified_layer_normalization", &Node::simplified_layer_normalization},
      {"skip_simplified_layer_normalization", &Node::skip_simplified_layer_normalization},
      {"rotary_stride", &Node::rotary_stride},
      {"range", &Node::range},
      {"is_inf", &Node::is_inf},
      {"is_nan", &Node::is_nan}};
  return table;
}

const DLTensor* allocate(void* scene, int32_t, DLDataType dtype, int32_t rank,
                         const int64_t* shape) {
  return static_cast<Scene*>(scene)->allocate(dtype, Sizes(shape, shape + rank));
}

// Asks about the same call with the data, and some sizes and ranks, unknown.
rk_op_answer ask_vaguely(Scene& scene, rk_op_args args) {
  std::deque<DLTensor> specs;
  std::deque<Sizes> shapes;
  std::vector<const DLTensor*> inputs(args.inputs, args.inputs + args.input_count);
  for (const DLTensor*& input : inputs) {
    if (input == nullptr) continue;
    DLTensor& spec = specs.emplace_back(*input);
    input = &spec;
    spec.data = nullptr;
    if (spec.ndim > 0 && spec.shape != nullptr) {
      spec.shape = shapes.emplace_back(spec.shape, spec.shape + spec.ndim).data();
      if (scene.maybe()) spec.shape[scene.between(0, spec.ndim - 1)] = RK_UNKNOWN;
    }
    if (scene.between(0, 3) == 3) spec.ndim = RK_UNKNOWN;
  }
  args.inputs = inputs.data();
  rk_op_answer answer{};
  rk_op_query(&args, kDLCPU, &answer);
  return answer;
}

}  // namespace

Outcome call_operator(Scene& scene) {
  int32_t count = 0;
  while (rk_op_at(count) != nullptr) ++count;
  const char* name = rk_op_at(static_cast<int32_t>(scene.between(0, count - 1)))->name;
  Node node(scene);
  (node.*builders().at(name))();
  if (scene.fault()) node.inputs.resize(scene.between(0, 8));
  const rk_op_args args{
      scene.fault() ? scene.pick<const char*>({nullptr, "nothing", "range"}) : name,
      node.inputs.data(),
      static_cast<int32_t>(node.inputs.size()),
      node.attributes.data(),
      static_cast<int32_t>(node.attributes.size()),
      static_cast<uint32_t>(scene.integer(node.outputs))};
  const rk_context context = scene.context();

  const rk_op_answer answer = ask_vaguely(scene, args);
  scene.freeze();
  const rk_status status = rk_op_run(&args, allocate, &scene, &context);
  std::string complaint = scene.verdict(status);
  if (status == RK_OK && answer.supported == 0) {
    complaint = std::string("the query refused a call that runs: ") + answer.reason;
  }
  return {status, complaint};
}

}  // namespace ropekit::testing
