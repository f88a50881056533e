// Computes a TensorFlow 1 graph's values in an algebra: a model in a GraphBuilder, and a learning rate as a formula.
#pragma once

#include <functional>

#include "converters/tensorflow/graph.h"
#include "onnx_ext/graph/ops.h"

namespace onnx_resume::tf1 {

struct Flow {
  Value value;                        // Absent on a branch that is never taken.
  std::optional<double> number = {};  // Of a constant scalar.
  std::optional<Dims> extents = {};   // Of a short list of integers, or of one.
  Value taken = {};                   // Whether its branch is taken. Absent means always.
};
using Flows = std::vector<Flow>;

class Evaluator {
 public:
  // Gives the outputs of a node, or none if it leaves that to the evaluator. It must give variables and placeholders.
  using Translate = std::function<Flows(Evaluator&, const TfNode&, const Flows& inputs)>;

  // Without `keeps_float64`, all floats are float32. All integers are int64.
  Evaluator(const TfGraph& graph, Algebra& algebra, bool keeps_float64, Translate translate)
      : graph_(graph), algebra_(algebra), keeps_float64_(keeps_float64), translate_(std::move(translate)) {}

  Flow operator()(Port port);
  Flow Scalar(double number, DType dtype);
  DType Widened(DType dtype) const;
  // For arithmetic that any algebra has. Nothing if the node is something else.
  std::optional<Flow> Arithmetic(const TfNode& node, const Flows& inputs);

 private:
  Flows Evaluate(const TfNode& node);
  Flow Known(Port port) const;
  Flows Merge(const TfNode& node) const;

  const TfGraph& graph_;
  Algebra& algebra_;
  bool keeps_float64_;
  Translate translate_;
  std::map<int, Flows> known_;
};

Strings ArithmeticOperators();

}  // namespace onnx_resume::tf1
