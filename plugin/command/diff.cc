#include <absl/strings/str_format.h>

#include "base/refusal.h"
#include "converters/assemble/questions.h"
#include "converters/match.h"
#include "converters/matching/differences.h"
#include "onnx_ext/proto/model_file.h"
#include "onnx_ext/run/build_model.h"
#include "onnx_ext/run/manifest.h"
#include "onnx_ext/run/run_file.h"
#include "onnx_ext/run/state.h"
#include "plugin/command/source.h"
#include "plugin/command/terminal.h"
#include "plugin/trainer/made_up_data.h"

namespace onnx_resume::command {
namespace {

DescribedRun ReadSide(const Json& options, const std::string& path) {
  if (IsOnnxFile(path)) {
    Model model = LoadLazily(path);
    Run run = At(path, [&] { return DescribeRun(model); });
    return {std::move(run), std::move(model)};
  }
  PartialExport reading = ReadPartially(path, WithFilesRead(options));
  // To call two files the same, all that they hold must have been read.
  if (reading.exported.omits_optimizer) Refuse(reading.optimizer_obstacle);
  for (const OpenQuestion& question : reading.exported.run.questions) {
    if (question.leaves_state_unread) Refuse(Unsupported(path, " cannot be compared whole. ", TextOf(question)));
  }
  if (options.contains("graph") || options.contains("model_config")) OrRefuse(reading.obstacle);
  DescribedRun side{std::move(reading.exported.run)};
  if (reading.obstacle.ok() && Member(options, "no_graph") != true)
    side.model = BuildRunModel(side.run, *reading.exported.network);
  return side;
}

// Equal weights may still be in different models. Graphs that are written differently are told apart by their losses.
void CompareGraphs(const DescribedRun& a, const DescribedRun& b, std::vector<Difference>& differences) {
  for (const DescribedRun* side : {&a, &b}) {
    if (side->model.graph.outputs.empty() || side->model.training.empty()) return;
  }
  if (HaveSameGraphs(a.model, b.model)) return;
  if (!a.model.metadata.contains(kManifestKey) || !b.model.metadata.contains(kManifestKey)) {
    differences.push_back({"graph", "one graph", "another"});
    return;
  }
  // Across frameworks, the same model has its channels and its random numbers in other places.
  if (!HaveSameConventions(a.run, b.run)) return;
  const Losses losses = LossesOnMadeUpData(a.model, b.model, /*dropout=*/true);
  if (!losses.agree())
    differences.push_back({"loss on a made-up batch", absl::StrCat(losses.first), absl::StrCat(losses.second)});
}

// Without a manifest, no name tells what a tensor of the algorithm is for, so all those of the same name are compared.
void CompareAlgorithms(const Model& a, const Model& b, double tolerance, std::vector<Difference>& differences) {
  if (a.metadata.contains(kManifestKey) || b.metadata.contains(kManifestKey) || b.training.empty()) return;
  const auto others = InitializersOf(b);
  for (const Training& training : a.training) {
    for (const auto& [name, tensor] : training.algorithm.initializers) {
      const auto other = others.find(name);
      if (other == others.end() || other->second->shape() != tensor.shape()) {
        differences.push_back({name, TypeText(tensor), other == others.end() ? "none" : TypeText(*other->second)});
      } else if (const Gap gap = GapBetween(tensor, *other->second);
                 gap.unequal > 0 && !(gap.relative() <= tolerance)) {
        differences.push_back({.subject = name, .gap = gap, .elements = tensor.count()});
      }
    }
  }
}

Json ToJson(const Difference& difference) {
  if (!difference.gap) return {{"subject", difference.subject}, {"a", difference.a}, {"b", difference.b}};
  return {{"subject", difference.subject},
          {"elements", difference.elements},
          {"unequal", difference.gap->unequal},
          {"largest_gap", difference.gap->largest},
          {"relative_gap", difference.gap->relative()}};
}

std::string Line(const Difference& difference) {
  if (!difference.gap) return absl::StrCat(difference.subject, ": ", difference.a, " | ", difference.b);
  return absl::StrFormat("%s: %d of %d values differ, by up to %.3g (relative %.2g)", difference.subject,
                         difference.gap->unequal, difference.elements, difference.gap->largest,
                         difference.gap->relative());
}

}  // namespace

bool Diff(const DiffArguments& arguments, const Json& options) {
  DescribedRun a = ReadSide(options, arguments.a);
  DescribedRun b = ReadSide(options, arguments.b);
  for (DescribedRun* side : {&a, &b}) side->weights = DescribeWeights(side->run);
  std::vector<Difference> differences = Differences(a, b, arguments.tolerance);
  if (differences.empty()) CompareAlgorithms(a.model, b.model, arguments.tolerance, differences);
  if (differences.empty() && arguments.tolerance == 0) CompareGraphs(a, b, differences);
  if (arguments.as_json) {
    Json all = Json::array();
    for (const Difference& difference : differences) all.push_back(ToJson(difference));
    SayJson(all);
  } else if (!differences.empty()) {
    Say(absl::StrCat(arguments.a, " | ", arguments.b));
    for (const Difference& difference : differences) Say(Line(difference));
  }
  return !differences.empty();
}

}  // namespace onnx_resume::command
