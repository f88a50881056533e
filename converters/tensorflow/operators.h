// TensorFlow's operators on tensors, beyond the arithmetic of the evaluator.
#pragma once

#include "converters/tensorflow/evaluator.h"
#include "onnx_ext/run/network.h"

namespace onnx_resume::tf1 {

struct OperatorCall {
  const TfNode& node;
  const Flows& inputs;
  Evaluator& evaluator;
  Network& network;
  Run& run;
  bool training;

  // These refuse an input that is missing, or is not of that kind.
  Value x(size_t index = 0) const;
  Dims Extents(size_t index) const;
  Ints Integers(size_t index) const;
  int64_t Integer(size_t index) const;
  // A list of integers, or one of them as a scalar.
  Flow FromExtents(const Dims& extents, bool is_scalar = false) const;
};

struct OperatorEntry {
  std::string_view name;
  Flows (*translate)(const OperatorCall&);
};
std::vector<OperatorEntry> ArrayOperators();
std::vector<OperatorEntry> LayerOperators();

// None if the operator is in neither list.
Flows TranslateOperator(const OperatorCall& call);

// With the evaluator's, sorted.
Strings KnownOperators();

}  // namespace onnx_resume::tf1
