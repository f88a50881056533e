// Each of the trainer's own kernels against the standard nodes that it stands for.
#include "onnx_ext/lower/own_kernels.h"

#include <catch2/catch_test_macros.hpp>
#include <set>

#include "onnx_ext/expansion/expansions.h"
#include "onnx_ext/gradient/differentiate.h"
#include "onnx_ext/graph/window.h"
#include "onnx_ext/lower/lower.h"
#include "optimizers/kernel/vector_math.h"
#include "plugin/trainer/session.h"
#include "tests/support/tensors.h"

namespace onnx_resume::testing {
namespace {

using TestedFormula = std::function<Value(const Values&)>;

// Compares the result and its gradients, and returns the operators of the faster model. An extent of -n is one that
// the graph does not know: n, and in a second run n + 1.
std::multiset<std::string> CompareWithPlain(const std::vector<Shape>& shapes, const TestedFormula& formula) {
  GraphBuilder builder;
  Values inputs;
  for (const Shape& shape : shapes) {
    ValueInfo info{absl::StrCat("x", inputs.size()), {DType::kFloat32, shape}};
    for (const int64_t extent : shape) info.axis_names.push_back(extent < 0 ? absl::StrCat("n", -extent) : "");
    inputs.push_back(builder.Leaf(info));
  }
  const Value y = formula(inputs);
  Values outputs = {builder.Distinct(y)};
  for (const Value gradient : Differentiate({y}, {Cos(y * 3)}, inputs)) {
    if (gradient) outputs.push_back(builder.Distinct(gradient));
  }
  const Model plain = ModelOf(builder, {{"", kBaseOpset}}, inputs, {}, outputs);
  Model own = plain;
  UseOwnKernels(builder, outputs, own);

  const std::array sessions = {Session::Create(plain, 1), Session::Create(own, 1)};
  std::mt19937 random(1);
  for (const int64_t more : {0, 1}) {
    std::vector<Tensor> given;
    for (Shape shape : shapes) {
      for (int64_t& extent : shape) extent = extent < 0 ? more - extent : extent;
      given.push_back(RandomTensor(shape, random));
    }
    const std::vector<Tensor> expected = sessions[0]->Run(given);
    const std::vector<Tensor> actual = sessions[1]->Run(given);
    for (size_t i = 0; i < expected.size(); ++i) {
      // A sum that cancels keeps the rounding of its terms, so the largest element sets the scale.
      double largest = 1;
      for (const double element : expected[i].ToDoubles()) largest = std::max(largest, std::abs(element));
      CAPTURE(i, more);
      CHECK(Gap(actual[i].Affine(1 / largest, 0), expected[i].Affine(1 / largest, 0)) < 1e-4);
    }
  }
  std::multiset<std::string> operators;
  ForEachNode(own.graph, [&](const Node& node) { operators.insert((node.domain.empty() ? "" : "own ") + node.op); });
  return operators;
}

Value RandomFormula(Values pool, std::mt19937& random) {
  const auto any = [&] { return pool[pool.size() - 1 - random() % std::min<size_t>(pool.size(), 7)]; };
  for (int count = 0; count < 14; ++count) {
    const Value a = any();
    const Value b = any();
    const Value c = any();
    const int64_t axis = a.rank() > 0 ? static_cast<int64_t>(random() % a.rank()) : 0;
    const Values choices = {a + b,
                            a - b,
                            a * b,
                            a / (Square(b) + 1),
                            Relu(a),
                            Sigmoid(a),
                            Exp(-Square(a)),
                            Sqrt(Abs(a) + 1),
                            Clamp(a, -0.25, 0.5),
                            Where(And(Greater(a, 0.1), Not(Less(b, -0.3))), b, c),
                            Tanh(a),
                            Emit("Erf", {a}),
                            a.rank() > 0 ? a - Mean(a, {axis}, /*keep_axes=*/true) : a,
                            a.rank() > 0 ? Mean(a, AxisRange(0, axis + 1)) : a,
                            ExpandTo(a, DimsOf(pool[0]))};
    pool.push_back(choices[random() % choices.size()]);
  }
  return pool.back() + any() * pool[0];
}

TEST_CASE("Fused loops compute what their nodes do") {
  size_t loops = 0;
  for (unsigned seed = 0; seed < 60; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    const int64_t width = Ints{1, 7, 24, 64, 130}[seed % 5];
    const int64_t height = Ints{3, 67, 200}[seed % 3];
    const std::vector<Shape> shapes = {{-2, height, width}, {width}, {height, 1},
                                       {-2, 1, width},      {},      {-2, height, width}};
    loops += CompareWithPlain(shapes, [&](const Values& x) { return RandomFormula(x, random); }).count("own Loop");
  }
  CHECK(loops > 120);
}

TEST_CASE("Convolutions and pooling compute what their nodes do") {
  for (unsigned seed = 0; seed < 48; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    const auto up_to = [&](int64_t most) { return static_cast<int64_t>(random() % (most + 1)); };
    Window window{.size = {}, .strides = {}, .dilations = {}, .groups = Ints{1, 1, 2, 16}[seed % 4]};
    const int64_t depth = window.groups == 16 ? 1 : 1 + up_to(4);
    Shape image = {-2, window.groups * depth};
    Shape kernel = {window.groups * (1 + up_to(2)), depth};
    for (size_t axis = 0; axis <= seed % 3; ++axis) {
      kernel.push_back(window.size.emplace_back(1 + up_to(2)));
      window.strides.push_back(1 + up_to(1));
      window.dilations.push_back(1 + up_to(1));
      window.before.emplace_back(up_to(window.size[axis] - 1));
      window.after.emplace_back(up_to(window.size[axis] - 1));
      image.push_back(9 + up_to(2));
    }
    const Attributes pool = {{"kernel_shape", Ints(window.size.size(), 2)},
                             {"strides", window.strides},
                             {"pads", Ints(2 * window.size.size(), up_to(1))}};
    const auto operators = CompareWithPlain({image, kernel}, [&](const Values& x) {
      // Relu makes ties.
      return Emit("MaxPool", {Relu(Convolve(x[0], x[1], window))}, pool);
    });
    for (const char* op :
         {"Convolution", "ConvolutionInputGradient", "ConvolutionKernelGradient", "MaxPooling", "MaxPoolGradient"})
      CHECK(operators.count(absl::StrCat("own ", op)) == 1);
  }
}

TEST_CASE("Transposed convolutions and average pooling compute what their nodes do") {
  for (unsigned seed = 0; seed < 48; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    const auto up_to = [&](int64_t most) { return static_cast<int64_t>(random() % (most + 1)); };
    const int64_t groups = Ints{1, 1, 2, 16}[seed % 4];
    const size_t rank = 1 + seed % 3;
    Shape image = {-2, groups * (1 + up_to(2))};
    Shape kernel = {image[1], 1 + up_to(2)};
    Ints strides;
    Ints dilations;
    Ints extra;
    Ints pads(2 * rank);
    for (size_t axis = 0; axis < rank; ++axis) {
      image.push_back((6 + up_to(2)) * (seed % 5 < 2 ? -1 : 1));
      kernel.push_back(1 + up_to(2));
      strides.push_back(1 + up_to(1));
      dilations.push_back(1 + up_to(1));
      extra.push_back(up_to(strides.back() - 1));
      for (const size_t side : {axis, rank + axis}) pads[side] = up_to(kernel.back() - 1);
    }
    const Attributes spread = {
        {"strides", strides}, {"dilations", dilations}, {"output_padding", extra}, {"pads", pads}, {"group", groups}};
    const Attributes pool = {{"kernel_shape", Ints(rank, 2 + up_to(1))},
                             {"strides", Ints(rank, 1 + up_to(2))},
                             {"pads", Ints(2 * rank, up_to(1))},
                             {"count_include_pad", up_to(1)}};
    const auto operators = CompareWithPlain({image, kernel, {groups * kernel[1]}}, [&](const Values& x) {
      return Emit("AveragePool", {Emit("ConvTranspose", seed % 2 == 0 ? x : Values{x[0], x[1]}, spread)}, pool);
    });
    CHECK(operators.count("own Convolution") >= 2);
    CHECK(operators.count("own ConvolutionInputGradient") == 2);
    CHECK(operators.count("own ConvolutionKernelGradient") == 1);
    CHECK(operators.count("ConvTranspose") == 0);
  }
}

TEST_CASE("An image keeps its channels last between convolutions") {
  const Window same{{3, 3}, {1, 1}, {1, 1}, {1, 1}, {1, 1}};
  const auto operators = CompareWithPlain({{-2, 3, 6, 5}, {4, 3, 3, 3}, {4}, {4}, {8, 8, 3, 3}}, [&](const Values& x) {
    const Value first = Convolve(x[0], x[1], same);
    const Value normalized = NormalizeChannels(first, ChannelMoments(first), x[2], x[3], 1e-3);
    const Value joined = Concat({Tanh(normalized), first}, 1);
    return Mean(Convolve(joined, x[4], same) + joined, {2, 3}) / 8;
  });
  CHECK(operators.count("own Convolution") == 2);
  CHECK(operators.count("Conv") + operators.count("ConvTranspose") == 0);
  CHECK(operators.count("Transpose") <= 8);
}

TEST_CASE("An image may be resized in any way between convolutions") {
  const Window same{{3, 3}, {1, 1}, {1, 1}, {1, 1}, {1, 1}};
  for (const char* mode : {"nearest", "linear", "cubic"}) {
    for (const char* places : {"half_pixel", "align_corners", "asymmetric"}) {
      for (const auto& [rows, columns] : {std::pair{0.5, 0.75}, {2.0, 1.5}, {0.5, 2.0}, {1.0, 2.0}}) {
        CAPTURE(mode, places, rows, columns);
        CompareWithPlain({{-2, 3, 8, 6}, {4, 3, 3, 3}, {2, 4, 3, 3}}, [&](const Values& x) {
          const Tensor scales = Tensor::FromDoubles(DType::kFloat32, {4}, std::array{1.0, 1.0, rows, columns});
          const Value resized = Emit("Resize", {Convolve(x[0], x[1], same), {}, BuilderOf(x[0]).Constant(scales)},
                                     {{"mode", mode}, {"coordinate_transformation_mode", places}});
          return Convolve(resized, x[2], same) / 8;
        });
      }
    }
  }
}

TEST_CASE("A vector may be an image of one place") {
  const auto formula = [](const Values& x) {
    const Value image = Unsqueeze(x[0], {0, 2, 3});
    return Concat({Convolve(image, x[1], {{1, 1}, {1, 1}, {1, 1}, {0, 0}, {0, 0}}) * image, image}, 1);
  };
  CHECK(CompareWithPlain({{3}, {3, 3, 1, 1}}, formula).count("own Convolution") == 1);
}

TEST_CASE("An LSTM computes what its Scan does, and other cells keep theirs") {
  const auto run = [](const char* op, int64_t gates, Attributes attributes) {
    const int64_t units = 19;
    attributes["hidden_size"] = units;
    attributes["direction"] = std::string("bidirectional");
    std::vector<Shape> shapes = {
        {-5, -3, 4}, {2, gates * units, 4}, {2, gates * units, units}, {2, 2 * gates * units}, {2, -3, units}};
    if (gates == 4) shapes.push_back(shapes.back());
    return CompareWithPlain(shapes, [&](Values x) {
      x.insert(x.begin() + 4, Value());
      x[2] = x[2] / 4;
      const Values results = ExpandRecurrent({.op = op, .attributes = attributes}, x);
      return Sum(results[0], {0}) + results.back() * results[1];
    });
  };
  const auto plain = run("LSTM", 4, {});
  CHECK(plain.count("own Lstm") + plain.count("own LstmGradient") == 4);
  CHECK(plain.count("Scan") == 0);
  CHECK(run("LSTM", 4, {{"clip", 0.5F}}).count("Scan") == 4);
  CHECK(run("LSTM", 4, {{"input_forget", int64_t{1}}}).count("Scan") == 4);
  CHECK(run("LSTM", 4, {{"activations", Strings{"Sigmoid", "Tanh", "Softsign"}}}).count("Scan") == 4);
  CHECK(run("GRU", 3, {}).count("Scan") == 4);
}

TEST_CASE("Loops in the body of a Scan compute what their nodes do") {
  for (unsigned seed = 0; seed < 24; ++seed) {
    CAPTURE(seed);
    std::mt19937 random(seed);
    const auto operators = CompareWithPlain({{-3, 24}, {-4, -3, 24}, {24}, {2, 24}}, [&](const Values& x) {
      GraphBuilder& builder = BuilderOf(x[0]);
      const auto step = [&](const Values& items) {
        const auto inner = [&](const Values& each) { return Values{Sigmoid(each[0] * each[1] + items[1])}; };
        const Value state = seed % 3 == 0 ? builder.Scan({items[0]}, {x[3]}, inner)[0] : items[0];
        const Value next = Tanh(RandomFormula({state, items[1], x[2]}, random));
        return Values{next, next * StopGradient(items[1])};
      };
      const Values results = builder.Scan({x[0]}, {x[1]}, step, /*reverse=*/seed % 2 == 0);
      return results[0] + results[1];
    });
    CHECK(operators.count("Tanh") + operators.count("Sigmoid") < operators.count("own Loop"));
  }
}

TEST_CASE("The gradient of a cross-entropy needs no scatter of its full size") {
  const auto scatters = [](int64_t axis, const Shape& shape, const Ints& labels) {
    return CompareWithPlain({{-3, 4, 5}},
                            [&](const Values& x) {
                              const Value indices = BuilderOf(x[0]).Constant(Tensor::FromInts(shape, labels));
                              return Emit("GatherElements", {LogSoftmax(x[0], axis), indices}, {{"axis", axis}});
                            })
        .count("ScatterElements");
  };
  // Those that are left have an element for each row.
  CHECK(scatters(2, {3, 2, 1}, {0, 4, -1, -5, 2, 2}) == 2);
  CHECK(scatters(1, {1, 1, 5}, {3, 0, -2, 1, 1}) == 2);
  CHECK(scatters(2, {2, 1, 2}, {1, 1, 0, -1}) == 2);
}

TEST_CASE("Softmax, lookups and the gradient of a matrix compute what their nodes do") {
  for (const int64_t width : {1, 5, 16, 45}) {
    const auto masked = [](const Values& x) { return Softmax(Where(Less(x[0], -0.5), -1e30, x[0] * 9)); };
    CHECK(CompareWithPlain({{-3, 4, width}}, masked).count("own Softmax") == 1);
  }
  for (const int64_t axis : {0, 1, 2}) {
    const auto lookup = [&](const Values& x) {
      return Emit("Gather", {x[0], BuilderOf(x[0]).Constant(Tensor::FromInts({2, 2}, Ints{1, -1, 1, 0}))},
                  {{"axis", axis}});
    };
    CHECK(CompareWithPlain({{-3, 150, 200}}, lookup).count("own ScatterAdd") == 1);
  }
  const auto product = [](const Values& x) { return MatMul(x[0], x[1]) / 8; };
  CHECK(CompareWithPlain({{-2, 9, 130}, {130, 140}}, product).count("own ProductOverRows") == 1);
}

TEST_CASE("The functions of vectors are right to a few units in the last place") {
  std::vector<float> x = {0, 1e-30F, -1e-6F, 88.7F, 88.8F, 1e9F, -87, -95, -103, -105, -1e9F, INFINITY, -INFINITY, NAN};
  for (int i = -4000; i <= 4000; ++i) x.push_back(static_cast<float>(i) * 0.00371F);
  std::vector<float> exp(x.size());
  std::vector<float> tanh(x.size());
  std::vector<float> erf(x.size());
  ForEachVector(std::ssize(x), [&]<typename V>(V, auto load, auto store) {
    typename V::Vector own;
    load(own, x.data());
    VectorMath<V>::Exp(own);
    store(exp.data(), own);
    load(own, x.data());
    VectorMath<V>::Tanh(own);
    store(tanh.data(), own);
    load(own, x.data());
    VectorMath<V>::Erf(own);
    store(erf.data(), own);
  });
  const auto is_near = [](float actual, double exact, double units = 2) {
    if (std::isnan(exact)) return std::isnan(actual);
    if (exact > std::numeric_limits<float>::max()) return std::isinf(actual);
    return std::abs(actual - exact) <= std::max(std::abs(exact) * units * 0x1p-23, 0x1p-148);
  };
  for (size_t i = 0; i < x.size(); ++i) {
    CAPTURE(x[i]);
    REQUIRE(is_near(exp[i], std::exp(double{x[i]})));
    REQUIRE(is_near(tanh[i], std::tanh(double{x[i]})));
    REQUIRE(is_near(erf[i], std::erf(double{x[i]}), 3));
    if (std::abs(x[i]) >= 4) REQUIRE(std::abs(erf[i]) == 1);
  }
}

}  // namespace
}  // namespace onnx_resume::testing
