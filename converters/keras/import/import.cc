#include "converters/keras/import/import.h"

#include <absl/strings/str_split.h>

#include <algorithm>

#include "base/refusal.h"
#include "converters/containers/hdf5_writer.h"
#include "converters/containers/zip_writer.h"
#include "converters/graph/batch_checks.h"
#include "converters/keras/import/optimizer.h"
#include "converters/keras/import/upgrade.h"
#include "converters/keras/model/network.h"
#include "onnx_ext/run/build_model.h"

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

std::string VersionOf(const Dialect& dialect) { return absl::StrCat(dialect.major, ".", dialect.minor); }

// Keras 3.16 changed what some layers compute, so a file for an unknown Keras must be right on both sides of that.
std::vector<Dialect> Readers(const Dialect& source, const Target& target) {
  if (target.version.empty() && source.keras3()) return {source};
  if (target.version.empty()) return {Dialect::FromVersion(kWrittenVersion), Dialect::FromVersion("3.16")};
  Dialect named = Dialect::FromVersion(target.version);
  if (named.major != 3) Refuse(Invalid("'", target.version, "' is not a version of Keras 3. Name one such as 3.16."));
  if (source.keras3()) named.backend = source.backend;
  return {named};
}

// Refuses unless each reader computes the run's loss. Returns how the model uses each weight.
std::vector<Use> ConfirmReaders(const Run& run, const Json& model, const Objective& objective,
                                const std::vector<WeightSpec>& weights, const std::vector<Dialect>& readers,
                                Confirm confirm) {
  std::vector<Use> uses;
  absl::Status failure;
  std::string exact;
  for (const Dialect& reader : readers) {
    Run rebuilt = run;
    rebuilt.checks.clear();
    Network network(run.parameters);
    uses = BuildNetwork(model, objective, reader, weights, rebuilt, network);
    if (VersionOf(reader) == VersionOf(SourceDialect(run))) continue;
    Run with_own_checks = run;
    CompleteBatchChecks(network, rebuilt);
    with_own_checks.checks = rebuilt.checks;
    const Model rebuilt_model = BuildRunModel(with_own_checks, network);
    const absl::Status status = Attempt([&] { confirm(rebuilt_model, "Keras " + VersionOf(reader)); });
    if (status.ok()) exact = VersionOf(reader);
    failure.Update(status);
  }
  if (!failure.ok() && !exact.empty()) {
    Refuse(Unsupported(failure.message(), " Keras ", exact, " computes the same loss; if you use it, pass ",
                       "--keras-version ", exact, "."));
  }
  OrRefuse(failure);
  return uses;
}

void WriteArchive(const Json& config, const Dialect& reader, const std::vector<NamedTensor>& variables,
                  const std::filesystem::path& path) {
  // `export` reads the layers as this version computes them.
  const std::string version =
      reader.AtLeast(3, 16) ? absl::StrCat(VersionOf(reader), ".", reader.patch) : kWrittenVersion;
  const Hdf5Image weights(variables);
  OutputFile file = OutputFile::Create(path);
  ZipWriter zip(file);
  zip.Add("metadata.json", DumpJson({{"keras_version", version}}));
  zip.Add("config.json", DumpJson(config));
  zip.Add("model.weights.h5", weights.size(), [&](ChunkSink sink) { return weights.ForEachChunk(sink); });
  zip.Finish();
  file.Commit();
}

Strings Write(const Run& run, const std::filesystem::path& path, const Target& target, Confirm confirm) {
  if (run.source.model_config.is_null()) {
    Refuse(
        Unsupported("the run holds no Keras model config. In Python, onnx_resume.load(path).to_keras() builds "
                    "a model from its graph, and to_keras(model) fills yours."));
  }
  if (path.extension() != ".keras") Refuse(Invalid("Keras opens only a name that ends in .keras. Choose one."));
  Json model = run.source.model_config;
  const Dialect source = SourceDialect(run);
  const std::vector<Dialect> readers = Readers(source, target);
  model = Upgraded(model, source);
  const Objective objective{UpgradedLoss(run.source.loss), run.source.loss_weights, run.source.weighting};
  const Json plain = Untangle(model);
  const std::vector<WeightSpec> weights = DiscoverWeights(plain, readers[0]);
  if (!std::ranges::equal(weights, run.parameters, {}, &WeightSpec::shape,
                          [](const Parameter& each) { return each.value.shape(); })) {
    Refuse(Unsupported("in Keras 3 this model has other weights. Resume it with `train`, or in Keras 2."));
  }

  const std::vector<Use> uses = ConfirmReaders(run, plain, objective, weights, readers, confirm);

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
  const WrittenOptimizer optimizer = OptimizerFor(unconstrained, trained, target.backend, /*may_be_stock=*/true);
  for (size_t i = 0; i < optimizer.variables.size(); ++i)
    variables.push_back({absl::StrCat("optimizer/vars/", i), optimizer.variables[i].tensor});
  std::ranges::copy(optimizer.inner_variables, std::back_inserter(variables));

  model["compile_config"] = {{"optimizer", optimizer.config},
                             {"loss", objective.loss},
                             {"loss_weights", objective.loss_weights},
                             {"auto_scale_loss", false}};
  WriteArchive(model, readers[0], variables, path);

  Strings notes = {"optimizer     " + TextMember(optimizer.config, "class_name")};
  if (DumpJson(model).find(kOwnPackage) != std::string::npos)
    notes.emplace_back("to load it    import onnx_resume.keras first, which registers what Keras itself lacks");
  if (!objective.weighting.is_null())
    notes.push_back("give fit      " + objective.weighting.begin().key() + " again, which no Keras file holds");
  if (source.keras3())
    notes.push_back(absl::StrCat("exact in      Keras ", VersionOf(readers[0]), " on ",
                                 source.on_tensorflow() ? "tensorflow" : source.backend));
  if (!source.keras3() && DumpJson(model).find("BatchNormalization") != std::string::npos) {
    notes.emplace_back(
        "differs in    the moving variance, for which Keras 3 always takes the biased one of a batch; no loss in "
        "training depends on it");
  }
  return notes;
}

}  // namespace

Strings Import(const Run& run, const std::filesystem::path& path, const Target& target, Confirm confirm) {
  return Write(run, path, target, confirm);
}

}  // namespace onnx_resume::keras
