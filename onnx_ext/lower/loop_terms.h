// Which nodes a broadcast loop can compute, and how.
#pragma once

#include <optional>

#include "onnx_ext/graph/builder.h"
#include "optimizers/kernel/broadcast_loop.h"

namespace onnx_resume {

struct LoopTerm {
  // Each takes the result of the one before it where its operand is absent.
  struct Operation {
    Op op;
    Values operands;
  };

  Shape shape;  // Of the loop: that of the result, or for a sum that of its input.
  Values operands;
  std::vector<Operation> operations = {};
  Value extents = {};            // The shape that an Expand broadcasts to.
  LoopFormula::Result sum = {};  // Of the one operand, if it has axes.

  bool is_sum() const { return sum.summed_axes != 0; }
};

std::optional<LoopTerm> LoopTermOf(const BuiltNode& node);

}  // namespace onnx_resume
