#pragma once

#include "onnx_ext/gradient/rules.h"

namespace onnx_resume {

// Gradients from the trainer's own kernels.
struct LstmShortcut {
  absl::flat_hash_map<size_t, Value> of_input;  // By position. The matrix is not among them.
  Value of_product;                             // Of each step's product with the matrix.
};

// Nothing unless the body of the Scan is a plain LSTM cell. The Scan's outputs get their shortcuts at once.
std::optional<LstmShortcut> LstmShortcutOf(const Backward& b);

}  // namespace onnx_resume
