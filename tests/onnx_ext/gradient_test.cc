// Every gradient rule against central differences, with the first axes dynamic.
#include <absl/strings/str_join.h>
#include <absl/strings/substitute.h>

#include <set>

#include "onnx_ext/expansion/expansions.h"
#include "onnx_ext/lower/lower.h"
#include "onnx_ext/proto/onnx_tools.h"
#include "plugin/trainer/session.h"
#include "tests/support/model_text.h"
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

std::string Scales(const char* values) {
  return absl::StrCat("s = Constant <value_floats: floats = [", values, "]> () ");
}

std::string Scatter(std::string_view reduction) {
  return absl::StrCat("i = Constant <value = int64[2, 2] {0, 2, 1, ", reduction == "none" ? 0 : 1,
                      "}> () y = ScatterElements <axis = 1, reduction = \"", reduction, "\"> (a, i, b)");
}

// Each is an axis, a start and an end. y has all their elements.
std::string Slices(const std::vector<std::array<int, 3>>& slices) {
  std::string text = List("all", "-1");
  Strings parts;
  for (const auto& [axis, start, end] : slices) {
    absl::SubstituteAndAppend(&text,
                              "k$0 = Constant <value_ints: ints = [$1]> () s$0 = Constant <value_ints: ints = [$2]> () "
                              "e$0 = Constant <value_ints: ints = [$3]> () t$0 = Slice (a, s$0, e$0, k$0) "
                              "p$0 = Reshape (t$0, all) ",
                              parts.size(), axis, start, end);
    parts.push_back(absl::StrCat("p", parts.size()));
  }
  return absl::StrCat(text, "y = Concat <axis = 0> (", absl::StrJoin(parts, ", "), ")");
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
      // Slices that lie side by side, with a gap, across each other, and along two axes.
      {Slices({{1, 3, 6}, {1, 0, 1}, {1, 1, 3}}), {{-2, 6}}},
      {Slices({{1, 4, 5}, {1, 1, 3}}), {{-2, 6}}},
      {Slices({{1, 2, 4}, {1, 0, 2}, {1, 3, 6}, {1, 1, 5}, {1, 2, 4}, {1, 5, 5}}), {{-2, 6}}},
      {Slices({{0, 0, 1}, {1, 1, 3}, {0, 2, 3}, {0, 1, 2}}), {{3, 4}}},
      {"i = Constant <value_int = -1> () " + List("k", "0") +
           "p = Gather <axis = 1> (a, i) q = Gather <axis = 1> (a, k) t = Unsqueeze (p, k) y = Mul (t, q)",
       {{-2, 3, 2}}},
      {"i = Constant <value = int64[2, 1] {2, -3}> () t = LogSoftmax (a) y = GatherElements <axis = 1> (t, i)",
       {{-3, 3}}},
      {"i = Constant <value = int64[2, 2] {1, 1, 0, 1}> () t = LogSoftmax <axis = 0> (a) y = GatherElements (t, i)"},
      {"i = Constant <value = int64[2, 1] {2, 0}> () t = LogSoftmax <axis = 0> (a) y = GatherElements <axis = 1> (t, "
       "i)"},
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
      // Large enough for the mirrored kernel.
      {"y = Conv <dilations = [1, 2], pads = [3, 0, 0, 1]> (a, b)", {{-1, 1, 20, 21}, {2, 1, 2, 3}}},
      {"y = Conv <auto_pad = \"SAME_UPPER\", dilations = [1, 1]> (a, b)", {any_images, {3, 2, 2, 3}}},
      {"y = Conv <dilations = [2, 1], pads = [3, 0, 1, 4]> (a, b)", {any_images, {3, 2, 2, 3}}},
      {"y = Conv <group = 4> (a, b)", {{-2, 4, -4, -4}, {4, 1, 3, 2}}},
      {"t = Transpose (b) y = MatMul (a, t)", {{-2, 2, 3}, {4, 3}}},
      {"y = Conv <strides = [3]> (a, b)", {{-2, 2, 7}, {3, 2, 2}}},
      {"y = Conv (a, b)", {{-1, 1, 3, 3, 3}, {2, 1, 2, 2, 2}}},
      {"y = ConvTranspose <strides = [2, 1], dilations = [1, 2], pads = [1, 0, 0, 1], output_padding = [1, 0], group = "
       "2> (a, b, c)",
       {{-2, 4, 2, 3}, {4, 1, 3, 2}, {2}}},
      {"y = MaxPool <kernel_shape = [3, 2], strides = [3, 2]> (a)", {{-2, 2, 7, 4}}},
      {"y = MaxPool <kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 1, 1]> (a)", {any_images}},
      {"y = AveragePool <kernel_shape = [3, 2], strides = [2, 3], pads = [1, 0, 1, 1]> (a)", {any_images}},
      {"y = AveragePool <kernel_shape = [2, 3], strides = [2, 2]> (a)", {any_images}},
      {"y = AveragePool <kernel_shape = [2, 3], pads = [1, 2, 0, 1], count_include_pad = 1> (a)", {any_images}},
      {"y = AveragePool <kernel_shape = [2, 3], strides = [2, 2], auto_pad = \"SAME_UPPER\", count_include_pad = 1> "
       "(a)",
       {any_images}},
      {"y = ConvTranspose <dilations = [3], output_padding = [2]> (a, b)", {{-2, 2, -4}, {2, 3, 2}}},
      // Before opset 19, the runtime's own kernel counts what hangs over the padding.
      {"y = AveragePool <kernel_shape = [3], strides = [2], pads = [1, 1], count_include_pad = 1, ceil_mode = 1> (a)",
       {{-2, 2, 6}},
       false,
       19},
      {R"(last, all = Scan <num_scan_inputs = 1, scan_input_directions = [1], body = step (float[?] h, float[?] x) => (float[?] next, float[?] out) {
            t = Mul (h, c) u = Add (t, x) next = Tanh (u) out = Mul (next, x) }> (b, a) y = Add (last, all))",
       {{-4, 3}, {3}, {3}}},
      {R"(last, all = Scan <num_scan_inputs = 1, body = step (float[3, 3] h, float[3, 3] x) => (float[3, 3] next, float[3, 3] out) {
            p = MatMul (h, c) q = Tanh (p) r = MatMul (q, c) s = MatMul (r, c) t = Mul (s, c) u = Add (t, x) next = Tanh (u)
            out = MatMul (x, c) }> (b, a) y = Add (last, all))",
       {{-4, 3, 3}, {3, 3}, {3, 3}}},
      {"h = Constant <value_float = 0.6> () t = Mul (a, h) p = Asin (t) q = Acos (t) r = Atanh (t) u = Mul (p, q) y = "
       "Add (u, r)"},
      {"p = Atan (a) q = Asinh (a) r = Sinh (a) s = Cosh (a) t = Tan (a) y = Sum (p, q, r, s, t)"},
      {"t = Exp (a) y = Acosh (t)", {{-2, 3}}, true},
      {"t = Exp (a) y = Mod <fmod = 1> (t, b)", {{-2, 3}, {}}, true},
      {"p = Hardmax (a) q = EyeLike (a) y = Sum (a, p, q)"},
      {"k = Constant <value_float = 3.0> () y = Pow (a, k)"},
      {"k = Constant <value_int = 1> () y = Trilu <upper = 0> (a, k)", {{-2, 3, 4}}},
      {"y = DepthToSpace <blocksize = 2> (a)", {{-1, 8, 2, -3}}},
      {"y = DepthToSpace <blocksize = 2, mode = \"CRD\"> (a)", {{-1, 8, 2, -3}}},
      {"y = SpaceToDepth <blocksize = 2> (a)", {{-1, 2, 4, -2}}},
      {List("n", "3, 1") + "y = ReverseSequence (a, n)", {{-4, 2, 2}}},
      {"m = Constant <value = bool[3] {1, 0, 1}> () y = Compress <axis = 1> (a, m)"},
      {"m = Constant <value = bool[4] {1, 0, 1, 1}> () y = Compress (a, m)"},
      {List("k", "2") + "y, i = TopK <axis = 0> (a, k)", {{-4, 3}}},
      {"t, i = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (a) y = MaxUnpool <kernel_shape = [2, 2], strides = "
       "[2, 2]> (t, i)",
       {{-2, 2, 4, 4}}},
      {List("s", "4, 5") + List("k", "2, 3") +
           "y = Col2Im <strides = [2, 1], dilations = [1, 2], pads = [0, 1, 0, 1]> (a, s, k)",
       {{-1, 12, 6}},
       false,
       18},
      {"y = ConvTranspose <strides = [2], output_shape = [6]> (a, b)", {{-2, 2, 3}, {2, 2, 3}}},
      {"y = ConvTranspose <strides = [2], auto_pad = \"SAME_UPPER\"> (a, b)", {{-2, 2, -3}, {2, 2, 3}}},
      {Scatter("none"), {{-2, 3}, {2, 2}}},
      {Scatter("add"), {{-2, 3}, {2, 2}}},
      {Scatter("mul"), {{-2, 3}, {2, 2}}},
      {Scatter("max"), {{-2, 3}, {2, 2}}, false, 18},
      {"i = Constant <value = int64[3, 2] {0, 1, -1, 2, 0, 1}> () y = GatherND (a, i)", {{-2, 3, 2}}},
      {"i = Constant <value = int64[2, 2, 1] {0, 0, 2, 1}> () y = GatherND <batch_dims = 1> (a, i)", {{-2, 3, 2}}},
      {"i = Constant <value = int64[2, 2] {0, 1, 1, -1}> () y = ScatterND (a, i, b)", {{-2, 3, 2}, {2, 2}}},
      {"i = Constant <value = int64[2, 1] {1, 0}> () y = ScatterND <reduction = \"add\"> (a, i, b)", {{-2, 3}, {2, 3}}},
      {Scales("1.0, 1.0, 2.0, 1.5") + "y = Resize <nearest_mode = \"floor\"> (a, , s)", {{-1, 2, -3, 4}}},
      {Scales("1.0, 1.0, 0.7, 2.0") + "y = Resize <mode = \"cubic\"> (a, , s)", {{-1, 1, -5, 3}}},
      {List("s", "1, 2, 5, 3") +
           "y = Resize <mode = \"linear\", coordinate_transformation_mode = \"align_corners\"> (a, , , s)",
       {{-1, 2, -3, 4}}},
      {List("s", "2, 3") + "y = Resize <mode = \"linear\", antialias = 1, axes = [2, 3]> (a, , , s)",
       {{-1, 1, 5, 7}},
       false,
       18},
      {"y = BatchNormalization (a, b, c, c, b)", {{-2, 3, 2}, {3}, {3}}, true},
      {"y, m, v = BatchNormalization <training_mode = 1> (a, b, c, c, b)", {{-3, 2, 2, 2}, {2}, {2}}},
      {"y = InstanceNormalization (a, b, c)", {{-2, 2, -5}, {2}, {2}}},
      {"y = LpNormalization <axis = 0> (a)", {{-3, 2}}},
      {"y = LpNormalization <p = 1> (a)"},
      {"y = LRN <size = 3, alpha = 0.8> (a)", {{-2, 4, 2, 2}}},
      {"y = LpPool <kernel_shape = [2, 3], p = 3, pads = [1, 0, 0, 1]> (a)", {{-1, 2, 3, 4}}},
      {"y = GlobalLpPool (a)", {{-2, 2, 3}}},
      {"y = GridSample (a, b)", {{-1, 2, 3, 4}, {-1, 2, 2, 2}}},
      {"t = Add (b, b) y = GridSample <padding_mode = \"reflection\", align_corners = 1> (a, t)",
       {{-1, 2, 3, 4}, {-1, 2, 2, 2}}},
      {"y = GridSample <mode = \"nearest\", padding_mode = \"border\"> (a, b)",
       {{-1, 1, 2, 3, 2}, {-1, 1, 2, 1, 3}},
       false,
       20},
      {"y = RNN <hidden_size = 2, direction = \"reverse\", activations = [\"Softsign\"]> (a, b, c)",
       {{-3, -2, 3}, {1, 2, 3}, {1, 2, 2}}},
      {"all, y = GRU <hidden_size = 2> (a, b, c, d)", {{-3, -2, 3}, {1, 6, 3}, {1, 6, 2}, {1, 12}}},
      {"n = Constant <value = int32[2] {3, 2}> () y = GRU <hidden_size = 2, linear_before_reset = 1, direction = "
       "\"bidirectional\"> (a, b, c, d, n, e)",
       {{-3, -2, 1}, {2, 6, 1}, {2, 6, 2}, {2, 12}, {2, -2, 2}}},
      {"all, h, s = LSTM <hidden_size = 2, direction = \"bidirectional\"> (a, b, c, d, , e, e, f) y = Sum (all, h, s)",
       {{-3, -2, 1}, {2, 8, 1}, {2, 8, 2}, {2, 16}, {2, -2, 2}, {2, 6}}},
      {"y = LSTM <hidden_size = 1, input_forget = 1> (a, b, c)", {{-3, -2, 2}, {1, 4, 2}, {1, 4, 1}}, false, 22},
      {"k = Constant <value_int = 2> () i = Constant <value_int = -1> () s = SplitToSequence <axis = 1> (a, k) y = "
       "SequenceAt (s, i)",
       {{-2, 5}}},
      {"s = SequenceConstruct (a, b) t = SequenceInsert (s, a) y = ConcatFromSequence <axis = 1, new_axis = 1> (t)",
       {{2, 3}, {2, 3}}},
      {List("k", "3") + R"(n = Shape <start = 1> (a) is = Equal (n, k)
          y = If <then_branch = yes () => (float[?, ?] p) { p = Sin (a) }, else_branch = no () => (float[?, ?] q) { q = Cos (a) }> (is))"},
      {R"(sum = ReduceSum <keepdims = 0> (a) zero = Constant <value_float = 0.0> () is = Less (sum, zero)
          y = If <then_branch = yes () => (float[?, ?] p) { m = Neg (sum) r = Sqrt (m) p = Mul (a, r) },
                  else_branch = no () => (float[?, ?] q) { s = Sqrt (sum) q = Add (a, s) }> (is))"},
      {R"(n = Constant <value_int = 3> ()
          last, all = Loop <body = turn (int64 i, bool on, float[?, ?] h) => (bool go, float[?, ?] next, float[?, ?] item) {
            go = Identity (on) m = Mul (h, a) next = Sin (m) item = Cos (h) }> (n, , a)
          y = Add (all, last))"},
      {R"(first = Constant <value = bool {1}> () two = Constant <value_int = 2> ()
          y = Loop <body = turn (int64 i, bool on, float[?, ?] h) => (bool go, float[?, ?] next) {
            go = Less (i, two) m = Mul (h, a) next = Sin (m) }> (, first, a))"},
      // Operators that ONNX defines as functions.
      {"p = Celu (a) q = HardSwish (a) r = Mish (a) s = Shrink <lambd = 0.25> (a) t = ThresholdedRelu <alpha = 0.25> "
       "(a) y = Sum (p, q, r, s, t)",
       {{-2, 3}},
       false,
       18},
      {"p = Celu (a) q = HardSwish (a) y = Add (p, q)"},
      {"t = CastLike (a, b) y = Swish (t)", {{-2, 3}, {1}}, false, 24},
      {"y = ReduceLogSum (a)", {{-2, 3}}, true},
      {"y = MeanVarianceNormalization (a)", {{-2, 2, 2, 2}}},
      {"y = GroupNormalization <num_groups = 2> (a, b, c)", {{-2, 4, 3}, {4}, {4}}, false, 21},
      {"y = RMSNormalization (a, b)", {{-2, -2, 4}, {4}}, false, 23},
      {"y = RotaryEmbedding (a, b, c)", {{-1, 2, -3, 4}, {-1, -3, 2}, {-1, -3, 2}}, false, 23},
      {"y = RotaryEmbedding <interleaved = 1, num_heads = 2> (a, b, c)",
       {{-1, -3, 8}, {-1, -3, 2}, {-1, -3, 2}},
       false,
       23},
      {"y = Attention <is_causal = 1> (a, b, c)", {{-1, 4, -3, 2}, {-1, 2, -3, 2}, {-1, 2, -3, 2}}, false, 23},
      {"y = Attention <q_num_heads = 2, kv_num_heads = 2> (a, b, b, c)",
       {{-2, -2, 4}, {-2, -3, 4}, {-2, -3}},
       false,
       24},
      {"y = Attention <softcap = 0.5> (a, a, a)", {{-1, 1, -3, 2}}, false, 25},
      {List("s", "3, 2") + "y = CenterCropPad (a, s)", {{-2, 5}}, false, 18},
      {List("s", "1, 1, 2, 3") + "y = AffineGrid (a, s)", {{1, 2, 3}}, false, 20},
      {"t = Constant <value = int64[2] {2, 0}> () y = NegativeLogLikelihoodLoss <ignore_index = 0> (a, t, b)",
       {{-2, 3}, {3}},
       true},
      {"y = LayerNormalization <axis = 1> (a, b)", {{-2, 2, 3}, {2, 3}}},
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
  return ParseModelText(absl::StrCat(
      "<ir_version: 9, opset_import: [\"\": ", test.opset, ", \"ai.onnx.preview.training\": 1]> g (",
      absl::StrJoin(inputs, ", "), ") => (float total, ", absl::StrJoin(gradients, ", "), ") { ", test.body,
      R"( n_ = Size (y) zero_ = Constant <value = int64 {0}> () one_ = Constant <value = int64 {1}> () i_ = Range (zero_, n_, one_) f_ = Cast <to = 1> (i_)
          w_ = Cos (f_) all_ = Constant <value = int64[1] {-1}> () flat_ = Reshape (y, all_) total = MatMul (flat_, w_) d)",
      absl::StrJoin(names, ", d"), " = ai.onnx.preview.training.Gradient <y = \"total\", xs = [\"",
      absl::StrJoin(names, "\", \""), "\"]> (", absl::StrJoin(names, ", "), ") }"));
}

Model ForwardOnly(Model model) {
  model.graph.nodes.pop_back();
  model.graph.outputs.resize(1);
  model.opsets.erase(kTrainingDomain);
  return model;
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
      const auto session = Session::Create(LowerInPlace(ModelFor(test), true), 1);
      std::vector<Tensor> inputs;
      inputs.reserve(test.inputs.size());
      for (const Shape& shape : test.inputs) inputs.push_back(Apart(shape, test.positive, inputs.size(), random));
      // What is expanded must still compute what the runtime's own kernel does.
      if (const auto stock = Attempt([&] { return Session::Create(ForwardOnly(ModelFor(test)), 1); }); stock.ok()) {
        CHECK(Gap(session->Run(inputs)[0], (*stock)->Run(inputs)[0]) < 1e-5);
      }
      for (size_t input = 0; input < inputs.size(); ++input) {
        const auto total_at = [&](size_t element, double shift) {
          std::vector<Tensor> moved = inputs;
          std::vector<double> values = inputs[input].ToDoubles();
          values[element] += shift;
          moved[input] = Tensor::FromDoubles(DType::kFloat32, inputs[input].shape(), values);
          return session->Run(moved)[0].Item();
        };
        std::vector<double> slopes(inputs[input].count());
        for (size_t i = 0; i < slopes.size(); ++i) slopes[i] = (total_at(i, kStep) - total_at(i, -kStep)) / (2 * kStep);
        CAPTURE(input);
        CHECK(Gap(session->Run(inputs)[1 + input],
                  Tensor::FromDoubles(DType::kFloat64, inputs[input].shape(), slopes)) < 3e-3);
      }
    }
  }
}

TEST_CASE("The gradients of slices that lie side by side are not padded") {
  const Model lowered = LowerInPlace(ModelFor({Slices({{1, 3, 6}, {1, 0, 1}, {1, 1, 2}}), {{-2, 6}}}), true);
  CHECK(std::ranges::count(lowered.graph.nodes, "Pad", &Node::op) == 0);
}

TEST_CASE("Every differentiable operator has a case") {
  CHECK(DifferentiableOperators().size() >= 100);
  for (const std::string_view name : DifferentiableOperators()) {
    CAPTURE(name);
    const auto uses_rule = [&](const Case& test) {
      return test.body.find(absl::StrCat("= ", name, " ")) != std::string::npos;
    };
    // Differences cannot show a gradient that is stopped or replaced on purpose, so the next tests do.
    CHECK((name == "StopGradient" || name == "WithGradient" || std::ranges::any_of(Cases(), uses_rule)));
  }
}

TEST_CASE("A written gradient need not be linear") {
  Model model =
      ModelFor({"s = onnx_resume.StopGradient (a) c = onnx_resume.Cotangent (s) q = Mul (c, c) "
                "g = onnx_resume.StopGradient (q) z = onnx_resume.WithGradient (s, c, a, g) y = Mul (z, s)",
                {{1}}});
  model.opsets[kOwnDomain] = 1;
  const auto session = Session::Create(LowerInPlace(model, true), 1);
  CHECK(session->Run(std::vector{Tensor::Filled(DType::kFloat32, {1}, 3)})[1].Item() == 9);
}

TEST_CASE("No gradient flows through StopGradient") {
  Model model = ModelFor({"t = onnx_resume.StopGradient (a) y = Mul (a, t)", {{1}}});
  model.opsets[kOwnDomain] = 1;
  const auto session = Session::Create(LowerInPlace(model, true), 1);
  CHECK(session->Run(std::vector{Tensor::Filled(DType::kFloat32, {1}, 3)})[1].Item() == 3);
}

TEST_CASE("One error lists every node without a rule, and no other") {
  const absl::Status status = Attempt([] {
    LowerInPlace(ModelFor({"p = Det (a) t = Mul (a, p) q = Det (t) i = Cast <to = 7> (a) f = "
                           "Cast <to = 1> (i) r = Det (f) y = Add (q, r)",
                           {{2, 2}}}),
                 true);
  });
  CHECK(status.message().find("Det (making p), Det (making q).") != std::string::npos);
}

}  // namespace
}  // namespace onnx_resume::testing
