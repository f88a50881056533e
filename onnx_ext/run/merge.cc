#include "onnx_ext/run/merge.h"

#include <algorithm>
#include <cmath>

#include "base/bands.h"
#include "base/refusal.h"
#include "onnx_ext/graph/noise.h"
#include "onnx_ext/run/manifest.h"
#include "onnx_ext/run/run_file.h"
#include "onnx_ext/run/state.h"
#include "optimizers/custom_rule.h"
#include "optimizers/update.h"

namespace onnx_resume {
namespace {

// Makes the weights add up to 1.
void TakeShares(std::vector<Branch>& branches) {
  double total = 0;
  for (const Branch& branch : branches) {
    if (!(branch.weight >= 0) || !std::isfinite(total += branch.weight))
      Refuse(Invalid("the weight of ", branch.name, " is ", branch.weight, ". Give finite weights of 0 or more."));
  }
  std::erase_if(branches, [](const Branch& branch) { return branch.weight == 0; });
  if (branches.empty()) Refuse(Invalid("there is nothing to merge. Give at least one run a weight above 0."));
  for (Branch& branch : branches) branch.weight /= total;
}

// The floats that go with the counters: the loss scale, and slots such as Nadam's product of momenta. So do the
// gradients that are being accumulated, unless every branch has added up as many.
std::set<std::string> TiedToCounters(const std::vector<Run>& runs, const Run& leader) {
  std::set<std::string> names = {std::string(kLossScaleName)};
  for (size_t i = 0; i < leader.optimizers.size(); ++i) {
    const Optimizer& optimizer = leader.optimizers[i];
    const bool in_step =
        std::ranges::all_of(runs, [&](const Run& run) { return run.optimizers.at(i).count == optimizer.count; });
    for (const Group& group : optimizer.groups) {
      // Of a traced rule, any number may be a count.
      const bool is_traced = group.rule.kind == kTracedRule;
      for (const SlotSpec& state : DeclaredTensors(is_traced ? group.rule.Text(kSharedState) : "", {})) {
        if (state.shape.empty()) names.insert(StateName(optimizer.name, state.name));
      }
      for (const size_t index : group.parameters) {
        const Parameter& weight = leader.parameters[index];
        // All the slots of a scalar weight would look like counters.
        const Shape shape = weight.value.shape().empty() && !is_traced ? Shape{2} : weight.value.shape();
        for (const SlotSpec& slot : SlotsOf(optimizer, group, shape)) {
          if (slot.shape.empty() || (!in_step && slot.name == "gradient_sum"))
            names.insert(SlotName(weight, slot.name));
        }
      }
    }
  }
  return names;
}

struct Terms {
  std::vector<Tensor> tensors;
  std::vector<double> shares;
  Strings sources;

  std::vector<double> Average(const Band& band) const {
    std::vector<double> means = band[0];
    for (size_t i = 0; i < means.size(); ++i) {
      // What no branch has moved stays exactly as it is.
      if (std::ranges::all_of(band, [&](const std::vector<double>& values) { return values[i] == means[i]; })) continue;
      means[i] = 0;
      for (size_t k = 0; k < band.size(); ++k) {
        if (!std::isfinite(band[k][i]))
          Refuse(Invalid(sources[k], " has NaN or infinity, so it has diverged. Leave it out."));
        means[i] += shares[k] * band[k][i];
      }
    }
    return means;
  }
};

Tensor Averaged(const Terms& terms) {
  const DType dtype = terms.tensors[0].dtype();
  return Tensor::Streamed(dtype, terms.tensors[0].shape(), [terms, dtype](ChunkSink sink) {
    ForEachBand(terms.tensors, [&](const Band& band) {
      Tensor::FromDoubles(dtype, {std::ssize(band[0])}, terms.Average(band)).ForEachChunk(sink);
    });
  });
}

[[noreturn]] void RefuseUnrelated(const std::string& first, const std::string& other, std::string_view what) {
  Refuse(Invalid(first, " and ", other, " differ in ", what,
                 ". Merge only runs that were resumed from the same run; `onnx-resume diff` shows how two differ."));
}

Model MergeShares(const std::vector<Branch>& branches) {
  std::vector<Run> runs;
  std::vector<std::map<std::string, const Tensor*>> initializers;
  for (const Branch& branch : branches) {
    At(branch.name, [&] { ValidateTraining(branch.model); });
    if (!runs.empty() && !HaveSameGraphs(branches[0].model, branch.model))
      RefuseUnrelated(branches[0].name, branch.name, "their model, loss or optimizer");
    runs.push_back(At(branch.name, [&] { return DescribeRun(branch.model); }));
    initializers.push_back(InitializersOf(branch.model));
  }
  const size_t leader = std::ranges::max_element(runs, {}, &Run::step) - runs.begin();
  Model merged = branches[leader].model;
  if (branches.size() == 1) return merged;

  const std::set<std::string> state = StateNames(merged);
  const std::set<std::string> tied = TiedToCounters(runs, runs[leader]);
  for (const auto& [name, tensor] : InitializersOf(merged)) {
    Terms terms;
    for (size_t i = 0; i < branches.size(); ++i) {
      terms.tensors.push_back(*initializers[i].at(name));
      terms.shares.push_back(branches[i].weight);
      terms.sources.push_back(absl::StrCat("'", name, "' of ", branches[i].name));
      if (i > 0 && !state.contains(name) && name != kSeedName &&
          terms.tensors[i].Checksum() != terms.tensors[0].Checksum())
        RefuseUnrelated(branches[0].name, branches[i].name, absl::StrCat("'", name, "', which no step changes"));
    }
    if (state.contains(name) && IsFloat(tensor->dtype()) && !tied.contains(name)) *tensor = Averaged(terms);
  }
  return merged;
}

}  // namespace

Model Merge(std::vector<Branch> branches) {
  TakeShares(branches);
  return MergeShares(branches);
}

}  // namespace onnx_resume
