// Every gradient rule against central differences, with the first axes dynamic.
#include <absl/strings/str_join.h>

#include <set>

#include "onnx_ext/gradient/rules.h"
#include "onnx_ext/lower/lower.h"
#include "onnx_ext/proto/onnx_tools.h"
#include "plugin/trainer/session.h"
#include "tests/support/tensors.h"

namespace onnx_resume::testing {
namespace {

// `body` computes y from the inputs a, b and c. A negative extent is dynamic, and its magnitude is used.
struct Case {
  std::string body;
  std::vector<Shape> inputs = {{-2, 3}};
  bool positive = false;
  int opset = 17;
};

std::string List(const char* name, const char* values) {
  return absl::StrCat(name, " = Constant <value_ints: ints = [", values, "]> () ");
}

const std::vector<Case>& Cases() {
  const Shape images = {-2, 4, 5, 6};
  const Shape any_images = {-2, 2, -5, -6};
  static const std::vector<Case> cases = {
      {"y = Abs (a)"},
      {"y = Neg (a)"},
      {"y = Exp (a)"},
      {"y = Erf (a)"},
      {"y = Sin (a)"},
      {"y = Cos (a)"},
      {"y = Tanh (a)"},
      {"y = Sigmoid (a)"},
      {"y = Relu (a)"},
      {"y = LeakyRelu <alpha = 0.3> (a)"},
      {"y = Elu <alpha = 0.7> (a)"},
      {"y = Selu (a)"},
      {"y = Softplus (a)"},
      {"y = Softsign (a)"},
      {"y = HardSigmoid <alpha = 0.9> (a)"},
      {"t = Identity (a) y = Dropout (t)"},
      {"t = Cast <to = 11> (a) y = Cast <to = 1> (t)"},
      {"p = Floor (a) q = Ceil (a) r = Round (a) s = Sign (a) y = Sum (a, p, q, r, s)"},
      {"r = Constant <value_float = 0.0> () on = Constant <value = bool {1}> () y = Dropout (a, r, on)"},
      {"y = Log (a)", {{-2, 3}}, true},
      {"y = Sqrt (a)", {{-2, 3}}, true},
      {"y = Reciprocal (a)", {{-2, 3}}, true},
      {"y = Add (a, b)", {{-2, 1, 3}, {4, 1}}},
      {"y = Sub (a, b)", {{3}, {-2, 3}}},
      {"y = Mul (a, b)", {{-1, 3}, {-4, 3}}},
      {"y = Mul (a, a)"},
      {"y = Div (a, b)", {{-2, 3}, {}}, true},
      {"y = Pow (a, b)", {{-2, 3}, {3}}, true},
      {"y = PRelu (a, b)", {{-2, 3}, {3}}},
      {"y = Max (a, b, c)", {{-2, 3}, {3}, {}}},
      {"y = Min (a, b)", {{-2, 3}, {3}}},
      {"y = Mean (a, b, a)", {{-2, 3}, {3}}},
      {"low = Neg (b) y = Clip (a, low, c)", {{-4, 5}, {}, {}}, true},
      {"high = Abs (c) low = Neg (high) y = Clip (a, low, high)", {{-4, 5}, {1}, {}}},
      {"m = Less (a, b) y = Where (m, b, c)", {{-2, 3}, {3}, {-2, 1}}},
      {"y = Softmax <axis = 0> (a)"},
      {"y = LogSoftmax (a)"},
      {"k = Constant <value_int = 1> () y = CumSum <exclusive = 1> (a, k)"},
      {List("k", "0, -1") + "y = ReduceSum <keepdims = 0> (a, k)", {{-2, 3, 2}}},
      {"y = ReduceMean <axes = [0]> (a)"},
      {List("k", "1") + "y = ReduceMean <keepdims = 0> (a, k)", {{-2, -3}}, false, 18},
      {"y = ReduceMax <axes = [1], keepdims = 0> (a)"},
      {"y = ReduceMin (a)"},
      {"y = ReduceProd <axes = [1]> (a)"},
      {"y = ReduceL1 (a)"},
      {"y = ReduceL2 <axes = [0]> (a)"},
      {"y = ReduceLogSumExp <axes = [1], keepdims = 0> (a)"},
      {"y = ReduceSumSquare <keepdims = 0> (a)"},
      {"y = GlobalAveragePool (a)", {any_images}},
      {"y = GlobalMaxPool (a)", {{-2, 2, 3}}},
      {List("s", "3, -1") + "y = Reshape (a, s)"},
      {"y = Flatten (a)", {{-2, 2, 2}}},
      {List("k", "1") + "t = Unsqueeze (a, k) y = Squeeze (t, k)"},
      {"y = Transpose <perm = [1, 2, 0]> (a)", {{-2, 3, 4}}},
      {"y = Transpose (a)"},
      {"y = Concat <axis = 0> (a, b, a)", {{-2, 3}, {-1, 3}}},
      {List("s", "1, 2") + "t, y = Split <axis = 1> (a, s)"},
      {List("s", "2, 1, 3") + "y = Expand (a, s)", {{-4, 1}}},
      {List("r", "2, 3") + "y = Tile (a, r)"},
      {List("s", "1, -1") + List("e", "3, 0") + List("k", "1, 0") + List("t", "1, -2") + "y = Slice (a, s, e, k, t)",
       {{-5, 4}}},
      {List("p", "1, -1, 0, 2") + "y = Pad (a, p, b)", {{-2, 3}, {}}},
      {List("p", "1, 2, 0, 1") + "y = Pad <mode = \"reflect\"> (a, p)", {{-3, 4}}},
      {"i = Constant <value = int64[2, 2] {0, 2, -1, 0}> () y = Gather <axis = 1> (a, i)", {{-2, 3, 2}}},
      {"i = Constant <value = int64[2, 2] {0, 0, 2, 1}> () y = GatherElements <axis = 1> (a, i)"},
      {"y = MatMul (a, b)", {{-2, 3, 4}, {4, 2}}},
      {"y = MatMul (a, b)", {{-2, 1, 3, 4}, {2, 4, 2}}},
      {"y = MatMul (a, b)", {{3}, {-2, 3, 2}}},
      {"y = MatMul (a, b)", {{-2, 3}, {3}}},
      {"y = Gemm <transB = 1, alpha = 0.5, beta = 2.0> (a, b, c)", {{-2, 3}, {4, 3}, {4}}},
      {"y = Gemm <transA = 1> (a, b)", {{3, -2}, {3, 4}}},
      {"y = Einsum <equation = \"...ij,jkl->...ki\"> (a, b)", {{-2, 3, 2}, {2, 3, 2}}},
      {"y = Einsum <equation = \"ij, jk\"> (a, b)", {{-2, 3}, {3, 2}}},
      {"y = Conv <strides = [2, 1], dilations = [1, 2], pads = [1, 0, 2, 1], group = 2> (a, b, c)",
       {images, {6, 2, 2, 3}, {6}}},
      {"y = Conv <strides = [3, 2], auto_pad = \"SAME_LOWER\"> (a, b)", {any_images, {3, 2, 3, 3}}},
      {"y = Conv <strides = [3]> (a, b)", {{-2, 2, 7}, {3, 2, 2}}},
      {"y = Conv (a, b)", {{-1, 1, 3, 3, 3}, {2, 1, 2, 2, 2}}},
      {"y = ConvTranspose <strides = [2, 1], dilations = [1, 2], pads = [1, 0, 0, 1], output_padding = [1, 0], group = "
       "2> (a, b, c)",
       {{-2, 4, 2, 3}, {4, 1, 3, 2}, {2}}},
      {"y = MaxPool <kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 1, 1]> (a)", {any_images}},
      {"y = AveragePool <kernel_shape = [3, 2], strides = [2, 3], pads = [1, 0, 1, 1]> (a)", {any_images}},
      {"y = AveragePool <kernel_shape = [3], strides = [2], pads = [1, 1], count_include_pad = 1, ceil_mode = 1> (a)",
       {{-2, 2, 6}}},
      {R"(last, all = Scan <num_scan_inputs = 1, scan_input_directions = [1], body = step (float[?] h, float[?] x) => (float[?] next, float[?] out) {
            t = Mul (h, c) u = Add (t, x) next = Tanh (u) out = Mul (next, x) }> (b, a) y = Add (last, all))",
       {{-4, 3}, {3}, {3}}},
      // Operators that ONNX defines as functions.
      {"y = LayerNormalization (a, b, c)", {{-2, 4}, {4}, {4}}},
      {"y = Gelu (a)", {{-2, 3}}, false, 20},
      {"t = Constant <value = int64[2] {2, 0}> () y = SoftmaxCrossEntropyLoss (a, t)"},
      // An opset that must be converted first.
      {"t = Softmax (a) y = ReduceSum <axes = [1]> (t)", {{-2, 3, 2}}, false, 11},
  };
  return cases;
}

// The outputs are sum(y * w), for fixed uneven w, and its gradients.
Model ModelFor(const Case& test) {
  Strings inputs;
  Strings names;
  Strings gradients;
  for (const Shape& shape : test.inputs) {
    const std::string& name = names.emplace_back(1, static_cast<char>('a' + names.size()));
    const auto extent = [](std::string* text, int64_t each) { *text += each < 0 ? "?" : absl::StrCat(each); };
    const std::string type = shape.empty() ? "float" : absl::StrCat("float[", absl::StrJoin(shape, ",", extent), "]");
    inputs.push_back(absl::StrCat(type, " ", name));
    gradients.push_back(absl::StrCat(type, " d", name));
  }
  return Must(ParseModelText(absl::StrCat(
      "<ir_version: 9, opset_import: [\"\": ", test.opset, ", \"ai.onnx.preview.training\": 1]> g (",
      absl::StrJoin(inputs, ", "), ") => (float total, ", absl::StrJoin(gradients, ", "), ") { ", test.body,
      R"( n_ = Size (y) zero_ = Constant <value = int64 {0}> () one_ = Constant <value = int64 {1}> () i_ = Range (zero_, n_, one_) f_ = Cast <to = 1> (i_)
          w_ = Cos (f_) all_ = Constant <value = int64[1] {-1}> () flat_ = Reshape (y, all_) total = MatMul (flat_, w_) d)",
      absl::StrJoin(names, ", d"), " = ai.onnx.preview.training.Gradient <y = \"total\", xs = [\"",
      absl::StrJoin(names, "\", \""), "\"]> (", absl::StrJoin(names, ", "), ") }")));
}

// Evenly spaced in a random order, so that no two are within a step of each other, or of 0.
Tensor Apart(Shape shape, bool positive, size_t input, std::mt19937& random) {
  for (int64_t& extent : shape) extent = std::abs(extent);
  std::vector<double> values(ElementCount(shape));
  for (size_t i = 0; i < values.size(); ++i) {
    const double share =
        (static_cast<double>(i) + 0.27 + 0.17 * static_cast<double>(input)) / static_cast<double>(values.size());
    values[i] = positive ? 0.5 + share : 2 * share - 1;
  }
  std::ranges::shuffle(values, random);
  return Tensor::FromDoubles(DType::kFloat32, shape, values);
}

TEST_CASE("Gradients agree with finite differences") {
  constexpr double kStep = 0x1p-9;
  std::mt19937 random(1);
  for (const Case& test : Cases()) {
    DYNAMIC_SECTION(test.body << " #" << &test - Cases().data()) {
      const auto session = Must(Session::Create(Must(LowerInPlace(ModelFor(test), {})), 1));
      std::vector<Tensor> inputs;
      inputs.reserve(test.inputs.size());
      for (const Shape& shape : test.inputs) inputs.push_back(Apart(shape, test.positive, inputs.size(), random));
      for (size_t input = 0; input < inputs.size(); ++input) {
        const auto total_at = [&](size_t element, double shift) {
          std::vector<Tensor> moved = inputs;
          std::vector<double> values = inputs[input].ToDoubles();
          values[element] += shift;
          moved[input] = Tensor::FromDoubles(DType::kFloat32, inputs[input].shape(), values);
          return Must(session->Run(moved))[0].Item();
        };
        std::vector<double> slopes(inputs[input].count());
        for (size_t i = 0; i < slopes.size(); ++i) slopes[i] = (total_at(i, kStep) - total_at(i, -kStep)) / (2 * kStep);
        CAPTURE(input);
        CHECK(Gap(Must(session->Run(inputs))[1 + input],
                  Tensor::FromDoubles(DType::kFloat64, inputs[input].shape(), slopes)) < 3e-3);
      }
    }
  }
}

TEST_CASE("Every gradient rule has a case") {
  for (const GradientRule& rule : GradientRules()) {
    CAPTURE(rule.name);
    const auto uses_rule = [&](const Case& test) {
      return test.body.find(absl::StrCat("= ", rule.name, " ")) != std::string::npos;
    };
    // Differences cannot show a gradient that is stopped on purpose, so the next test does.
    CHECK((rule.name == "StopGradient" || std::ranges::any_of(Cases(), uses_rule)));
  }
}

TEST_CASE("No gradient flows through StopGradient") {
  Model model = ModelFor({"t = onnx_resume.StopGradient (a) y = Mul (a, t)", {{1}}});
  model.opsets[kOwnDomain] = 1;
  const auto session = Must(Session::Create(Must(LowerInPlace(model, {})), 1));
  CHECK(Must(session->Run(std::vector{Tensor::Filled(DType::kFloat32, {1}, 3)}))[1].Item() == 3);
}

TEST_CASE("One error lists every node without a rule, and no other") {
  const absl::Status status = LowerInPlace(ModelFor({"p = Atan (a) q = Asinh (p) k = Floor (a) i = Cast <to = 7> (k) f "
                                                     "= Cast <to = 1> (i) r = Acos (f) y = Add (q, r)"}),
                                           {})
                                  .status();
  CHECK(status.message().find("Atan (making p), Asinh (making q).") != std::string::npos);
}

}  // namespace
}  // namespace onnx_resume::testing
