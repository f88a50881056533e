// Functions that ONNX lacks, to float32's precision and with their derivatives.
#pragma once

#include "onnx_ext/graph/ops.h"

namespace onnx_resume {

Value LogOnePlus(Value x);
Value ExpMinusOne(Value x);
// atan2.
Value AngleOf(Value y, Value x);
Value InverseErf(Value x);
Value LogGamma(Value x);

}  // namespace onnx_resume
