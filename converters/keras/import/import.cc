#include "converters/keras/import/import.h"

#include <absl/strings/str_split.h>

#include <algorithm>

#include "converters/containers/hdf5_writer.h"
#include "converters/containers/zip_writer.h"
#include "converters/keras/import/optimizer.h"
#include "converters/keras/import/upgrade.h"
#include "converters/keras/model/network.h"
#include "onnx_ext/run/build_model.h"
#include "optimizers/support/refusal.h"

namespace onnx_resume::keras {
namespace {

// The group in model.weights.h5 of the sublayer that owns a weight. Layers are keyed by class and number.
std::string GroupOf(const Json& model, const WeightSpec& weight) {
  std::string path;
  const Json* owner = &model;
  for (auto position = weight.order.begin(); IsModel(*owner); ++position) {
    const Json& layers = LayersOf(*owner);
    owner = &layers.at(*position);
    const std::string type = TextMember(*owner, "class_name");
    const auto number = std::count_if(layers.begin(), layers.begin() + *position,
                                      [&](const Json& layer) { return TextMember(layer, "class_name") == type; });
    absl::StrAppend(&path, "layers/", SnakeCase(type), number > 0 ? absl::StrCat("_", number) : "", "/");
  }
  const Json& wrapped = Member(Member(*owner, "config"), "layer");
  if (IsModel(wrapped)) {
    WeightSpec inner = weight;
    inner.order.erase(inner.order.begin(), inner.order.begin() + std::ranges::count(path, '/') / 2 + 1);
    return path + "layer/" + GroupOf(wrapped, inner);
  }
  for (const std::string_view attribute : absl::StrSplit(weight.sublayer, '/', absl::SkipEmpty()))
    absl::StrAppend(&path, attribute, "/");
  return path;
}

void WriteArchive(const Json& config, const std::vector<NamedTensor>& variables, const std::filesystem::path& path) {
  const Hdf5Image weights(variables);
  OutputFile file = OrRefuse(OutputFile::Create(path));
  ZipWriter zip(file);
  OrRefuse(zip.Add("metadata.json", DumpJson({{"keras_version", kWrittenVersion}})));
  OrRefuse(zip.Add("config.json", DumpJson(config)));
  OrRefuse(zip.Add("model.weights.h5", weights.size(), [&](ChunkSink sink) { return weights.ForEachChunk(sink); }));
  OrRefuse(zip.Finish());
  OrRefuse(file.Commit());
}

Strings Write(const Run& run, const std::filesystem::path& path, absl::FunctionRef<absl::Status(const Model&)> confirm,
              const std::string& backend) {
  if (!run.source.contains("model_config")) {
    Refuse(
        Unsupported("the run holds no Keras model config. Build the model in Keras, and fill it with "
                    "onnx_resume.load(path).to_keras(model)."));
  }
  if (path.extension() != ".keras") Refuse(Invalid("Keras opens only a name that ends in .keras. Choose one."));
  Json model = SourceJson(run, "model_config");
  const Dialect source = SourceDialect(run);
  const Dialect target = source.keras3() ? source : Dialect::FromVersion(kWrittenVersion);
  model = Upgraded(model, source);
  const Objective objective{UpgradedLoss(SourceJson(run, "loss")), SourceJson(run, "loss_weights")};
  const Json plain = Untangle(model);
  const std::vector<WeightSpec> weights = DiscoverWeights(plain, target);
  if (!std::ranges::equal(weights, run.parameters, {}, &WeightSpec::shape,
                          [](const Parameter& each) { return each.value.shape(); })) {
    Refuse(Unsupported("in Keras 3 this model has other weights. Continue it with `train`, or in Keras 2."));
  }

  Run rebuilt = run;
  Network network(run.parameters);
  const std::vector<Use> uses = BuildNetwork(plain, objective, target, weights, rebuilt, network);
  if (!source.keras3()) OrRefuse(confirm(OrRefuse(BuildRunModel(run, network))));

  std::vector<TrainedWeight> trained;
  std::vector<NamedTensor> variables;
  std::map<std::string, int> counts;
  for (size_t i = 0; i < weights.size(); ++i) {
    const std::string group = GroupOf(model, weights[i]);
    variables.push_back({absl::StrCat(group, "vars/", counts[group]++), run.parameters[i].value});
    if (weights[i].trainable) trained.push_back({.parameter = i, .path = weights[i].keras_path, .use = uses[i]});
  }
  Run unconstrained = run;
  for (Parameter& parameter : unconstrained.parameters) parameter.constraint.reset();  // The layers have them.
  const WrittenOptimizer optimizer = OptimizerFor(unconstrained, trained, backend, /*may_be_stock=*/true);
  for (size_t i = 0; i < optimizer.variables.size(); ++i)
    variables.push_back({absl::StrCat("optimizer/vars/", i), optimizer.variables[i].tensor});
  std::ranges::copy(optimizer.inner_variables, std::back_inserter(variables));

  model["compile_config"] = {{"optimizer", optimizer.config},
                             {"loss", objective.loss},
                             {"loss_weights", objective.loss_weights},
                             {"auto_scale_loss", false}};
  WriteArchive(model, variables, path);

  Strings notes = {"optimizer     " + TextMember(optimizer.config, "class_name")};
  if (DumpJson(model).find(kOwnPackage) != std::string::npos)
    notes.emplace_back("to load it    import onnx_resume.keras first, which registers what Keras itself lacks");
  if (source.keras3())
    notes.push_back(absl::StrCat("exact in      Keras ", source.major, ".", source.minor, " on ",
                                 source.on_tensorflow() ? "tensorflow" : source.backend, ", as it began"));
  if (!source.keras3() && DumpJson(model).find("BatchNormalization") != std::string::npos) {
    notes.emplace_back(
        "differs in    the moving variance, for which Keras 3 always takes the biased one of a batch; no loss in "
        "training depends on it");
  }
  return notes;
}

}  // namespace

absl::StatusOr<Strings> Import(const Run& run, const std::filesystem::path& path,
                               absl::FunctionRef<absl::Status(const Model&)> confirm, const std::string& backend) {
  return Catching([&] { return Write(run, path, confirm, backend); });
}

}  // namespace onnx_resume::keras
