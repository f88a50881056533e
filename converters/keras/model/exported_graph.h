// A Keras model's graph from tf2onnx or model.export, in place of one built from its config.
#pragma once

#include "converters/graph/forward.h"
#include "converters/keras/formats/checkpoint.h"

namespace onnx_resume::keras {

class ExportedGraph {
 public:
  // Binds the run's parameters. `model` is the config, as far as there is one; `given` maps initializers to parameters.
  ExportedGraph(const std::filesystem::path& path, const Checkpoint& checkpoint, const Json& model,
                const std::map<std::string, size_t>& given, Run& run);

  std::unique_ptr<Network> TakeNetwork() { return std::move(forward_.network); }
  bool Holds(size_t parameter) const { return binding_.found.at(parameter).initializer.has_value(); }
  void RequireTrainedWeights(const Run& run) const;

 private:
  std::vector<NamedWeight> weights_;
  Binding binding_;
  Forward forward_;
};

}  // namespace onnx_resume::keras
