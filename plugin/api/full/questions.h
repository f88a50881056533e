// What a host may ask about a run, and so what lets the Python package resume it without knowing any rule.
#pragma once

#include "base/json.h"
#include "onnx_ext/model.h"
#include "optimizers/run.h"

namespace onnx_resume {

struct Question {
  const Model& model;
  const Run& run;
  Json arguments;
  std::vector<NamedTensor> given;
  std::vector<NamedTensor>& returned;
};

Json Ask(std::string_view name, const Question& question);

}  // namespace onnx_resume
