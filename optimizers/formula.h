// A schedule that was traced from code.
//
// Its text has terms with semicolons between them, and the last is the result. A term is "count", "number X", or an
// operation and the positions of its operands, as in "mul 0 2". Each is a double, and a comparison gives 0 or 1.
#pragma once

#include "optimizers/algebra.h"

namespace onnx_resume {

Value EvaluateFormula(std::string_view terms, Value count);

}  // namespace onnx_resume
