#include "plugin/trainer/initialization.h"

#include <algorithm>

#include "onnx_ext/proto/onnx_tools.h"
#include "onnx_ext/run/foreign_run.h"
#include "onnx_ext/run/state.h"
#include "plugin/trainer/session.h"

namespace onnx_resume {

bool InitializeIfNew(Model& model) {
  if (!AwaitsInitialization(model)) return false;
  std::vector<NamedTensor> first_values;
  for (const Training& training : model.training) {
    const std::optional<Initialization> initialization = InitializationOf(training);
    if (!initialization) continue;
    Model alone = NewModel(model.opsets.at(""));
    alone.graph = initialization->graph;
    const auto session = At("its initialization graph", [&] { return Session::Create(alone, 1); });
    const std::vector<Tensor> results = At("its initialization graph", [&] { return session->Run({}); });
    const std::vector<ValueInfo>& outputs = alone.graph.outputs;
    for (const auto& [name, output] : initialization->binding)
      first_values.push_back(
          {name, results[std::ranges::find(outputs, output, &ValueInfo::name) - outputs.begin()].Owned()});
  }
  model = WithState(std::move(model), first_values);
  return true;
}

}  // namespace onnx_resume
