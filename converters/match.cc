#include "converters/match.h"

#include "base/refusal.h"
#include "base/registry.h"
#include "converters/keras/weight_axes.h"
#include "converters/matching/matching.h"
#include "converters/optax/weight_axes.h"
#include "converters/torch/weight_axes.h"

namespace onnx_resume {
namespace {

struct Conventions {
  std::string_view name;
  void (*describe)(DescribedWeights&);
};

// The first also stands for sources without a row, since ONNX's operators have the same habits.
const std::vector<Conventions>& AllConventions() {
  static const std::vector<Conventions> all = {{"torch", torch::DescribeWeights},
                                               {"keras", keras::DescribeWeights},
                                               {"optax", optax::DescribeWeights},
                                               {"tensorflow", keras::DescribeWeights}};
  return all;
}

const Conventions& ConventionsOf(const Run& run) {
  const Conventions* own = FindEntry(AllConventions(), run.source.framework);
  return own ? *own : AllConventions()[0];
}

// An optimizer of the model's would move all of a weight or none of it.
void RequireTrainedWhole(const Json& links, const DescribedWeights& run, const DescribedWeights& model) {
  std::set<std::string> trained;
  for (const DescribedWeight& weight : run) {
    if (weight.trainable) trained.insert(weight.name);
  }
  for (const Json& link : links) {
    std::array<std::string, 2> names;
    for (const Json& term : link["terms"]) names[trained.contains(term["parameter"])] = term["parameter"];
    if (names[0].empty() || names[1].empty()) continue;
    Refuse(Unsupported("the run trains ", names[1], " and not ", names[0], ", and the model has both in ",
                       model[link["target"]].name, ". Give the model a weight for each, or resume with to_torch()."));
  }
}

}  // namespace

DescribedWeights DescribeWeights(const Run& run) {
  DescribedWeights weights;
  for (const Parameter& parameter : run.parameters) weights.push_back({parameter.name, parameter.value.shape()});
  for (const size_t index : TrainedParameters(run)) weights[index].trainable = true;
  ConventionsOf(run).describe(weights);
  // A host whose kernels have their inputs after the spatial axes has its images so too.
  const bool channels_first = std::ranges::none_of(run.parameters, [](const Parameter& each) {
    return each.layout != kTableLayout && each.layout.find('s') < each.layout.find('i');
  });
  for (size_t i = 0; const Parameter& parameter : run.parameters) {
    if (DescribedWeight& weight = weights[i++]; !parameter.layout.empty())
      weight.usual = {{parameter.layout == kTableLayout ? "" : parameter.layout}, channels_first};
  }
  return weights;
}

bool HaveSameConventions(const Run& a, const Run& b) { return &ConventionsOf(a) == &ConventionsOf(b); }

Json MatchToModel(const Model& graph, const Run& run, const Json& request) {
  const Conventions* conventions = FindEntry(AllConventions(), TextMember(request, "layout"));
  if (!conventions) Refuse(Invalid("the layout must be one of ", EntryNames(AllConventions()), "."));
  DescribedWeights model;
  for (const Json& weight : request.at("weights")) {
    model.push_back({TextMember(weight, "name"), weight.at("shape").get<Shape>(), weight.at("trainable") == true,
                     TextMember(weight, "layer_class")});
  }
  conventions->describe(model);
  const DescribedWeights own = DescribeWeights(run);
  Json ways = MatchWeights(own, graph, model, {Member(request, "mapping"), request.at("checked") == true});
  for (const Json& links : ways) RequireTrainedWhole(links, own, model);
  return ways;
}

}  // namespace onnx_resume
