// Settings as a person reads them.
#pragma once

#include <string>

#include "optimizers/run.h"

namespace onnx_resume {

// A long list is cut short.
std::string TextOf(const Setting& setting);
// "number"
std::string_view TypeName(const Setting& setting);
// "`nesterov` (flag, default false)"
std::string TextOf(const DeclaredSetting& declared);
// "adam(beta1=0.9, beta2=0.999)"
std::string TextOf(const Spec& spec);
// "0.001 by cosine(steps=100)"
std::string TextOf(const Scheduled& scheduled);

}  // namespace onnx_resume
