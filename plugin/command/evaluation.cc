#include "plugin/command/evaluation.h"

#include <absl/strings/str_join.h>

#include "base/platform/process.h"
#include "onnx_ext/run/run_file.h"
#include "plugin/command/terminal.h"
#include "plugin/trainer/initialization.h"

namespace onnx_resume::command {
namespace {

// That of the graph, if it has one.
int64_t DefaultBatchSize(const Model& model) {
  for (const ValueInfo& input : DataInputs(model, model.graph)) {
    const Shape shape = input.type.shape.value_or(Shape{});
    if (!shape.empty() && shape[0] > 0) return shape[0];
  }
  return 32;
}

}  // namespace

Provider ProviderOf(const ProviderArguments& arguments) {
  Provider provider{.name = arguments.name, .library = arguments.library, .runtime = arguments.runtime};
  for (const std::string& option : arguments.options) {
    const size_t sign = option.find('=');
    if (sign == std::string::npos || sign == 0)
      Refuse(Invalid("--provider-option takes a key and a value, as in device_id=1, and not '", option, "'."));
    provider.options[option.substr(0, sign)] = option.substr(sign + 1);
  }
  return provider.IsDefault() ? provider : Completed(std::move(provider));
}

std::set<std::string> OverriddenBy(const DataFiles& files, const Model& model) {
  std::set<std::string> fed = InputsWithDefaults(model);
  std::erase_if(fed, [&](const std::string& name) { return !files.arrays.contains(name); });
  return fed;
}

FixedShapes SizesFor(const Provider& provider, const DataFiles& files, const Model& model) {
  if (provider.IsDefault()) return {};
  const std::vector<ValueInfo> inputs = DataInputs(model, model.graph);
  std::map<std::string, std::set<int64_t>> sizes;
  for (size_t i = 0; i < inputs.size(); ++i) {
    // Data that does not fit is refused later, with its file's name.
    const auto array = Attempt([&] { return ArrayFor(files.arrays, inputs, i, inputs.size()).tensor; });
    for (size_t axis = 0; array.ok() && axis < inputs[i].axis_names.size(); ++axis)
      sizes[inputs[i].axis_names[axis]].insert(axis == 0 ? 0 : array->shape().at(axis));
  }
  FixedShapes shapes;
  for (const auto& [name, found] : sizes) {
    const bool is_an_input = name == "x" || name == "y" || std::ranges::count(inputs, name, &ValueInfo::name) > 0;
    if (!name.empty() && !is_an_input && found.size() == 1 && *found.begin() > 0) shapes[name] = {*found.begin()};
  }
  return shapes;
}

Evaluator EvaluatorFor(const Model& model, const DataFiles& files, int threads, const Provider& provider) {
  return {WithShapes(model, SizesFor(provider, files, model)), OverriddenBy(files, model), threads, provider};
}

std::string MetricsAsText(const Evaluator::Metrics& metrics) {
  return absl::StrJoin(metrics, ", ", absl::PairFormatter(" "));
}

void Evaluate(const TrainArguments& arguments, bool as_json) {
  Model model = LoadVerified(arguments.run);
  const int64_t step = DescribeFile(arguments.run, model).step;
  At(arguments.run, [&] { return InitializeIfNew(model); });
  const DataFiles files = ReadDataFiles(arguments.data);
  const Provider provider = ProviderOf(arguments.provider);
  const int threads = arguments.threads > 0 ? arguments.threads : platform::CoreCount();
  Evaluator evaluator = At(arguments.run, [&] { return EvaluatorFor(model, files, threads, provider); });
  if (!provider.IsDefault()) Note(evaluator.placement().Text());
  const int64_t batch_size = arguments.batch_size > 0 ? arguments.batch_size : DefaultBatchSize(model);
  const Dataset data = At(arguments.data, [&] { return evaluator.Open(files, batch_size); });
  const Evaluator::Metrics metrics = At(arguments.data, [&] { return evaluator.Evaluate(model, data, batch_size); });
  if (!as_json) return Say(absl::StrCat(MetricsAsText(metrics), " on ", data.rows(), " rows at step ", step));
  Json json = MetricsAsJson(metrics);
  json.update({{"rows", data.rows()}, {"step", step}});
  SayJson(json);
}

}  // namespace onnx_resume::command
