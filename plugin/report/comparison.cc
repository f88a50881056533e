#include "plugin/report/comparison.h"

#include "converters/match.h"
#include "onnx_ext/run/manifest.h"
#include "onnx_ext/run/state.h"
#include "plugin/trainer/made_up_data.h"

namespace onnx_resume::report {
namespace {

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

Json EntryOf(const Difference& difference) {
  if (!difference.gap) return {{"subject", difference.subject}, {"a", difference.a}, {"b", difference.b}};
  return {{"subject", difference.subject},
          {"elements", difference.elements},
          {"unequal", difference.gap->unequal},
          {"largest_gap", difference.gap->largest},
          {"relative_gap", difference.gap->relative()}};
}

}  // namespace

std::vector<Difference> Compare(DescribedRun a, DescribedRun b, double tolerance) {
  for (DescribedRun* side : {&a, &b}) side->weights = DescribeWeights(side->run);
  std::vector<Difference> differences = Differences(a, b, tolerance);
  if (differences.empty()) CompareAlgorithms(a.model, b.model, tolerance, differences);
  if (differences.empty() && tolerance == 0) CompareGraphs(a, b, differences);
  return differences;
}

Json ToJson(const std::vector<Difference>& differences) {
  Json all = Json::array();
  for (const Difference& difference : differences) all.push_back(EntryOf(difference));
  return all;
}

}  // namespace onnx_resume::report
