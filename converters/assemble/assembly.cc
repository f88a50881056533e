#include "converters/assemble/assembly.h"

namespace onnx_resume {

void Assembly::TakeWeights(std::vector<NamedWeight> named) {
  weights = std::move(named);
  for (const NamedWeight& weight : weights) run.parameters.push_back({weight.names[0], weight.value});
}

Strings Assembly::NamesOf(size_t weight) const {
  Strings names = weights[weight].names;
  if (const auto index = graph ? binding.found[weight].initializer : std::nullopt)
    names.push_back(graph->model.graph.initializers[*index].name);
  return names;
}

Reader ReaderOf(Run run) {
  return [read = std::move(run)](Assembly& assembly) mutable {
    assembly.run = std::move(read);
    assembly.needs_graph = false;
  };
}

}  // namespace onnx_resume
