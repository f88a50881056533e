// Which initializer of a graph is which weight of a checkpoint.
#pragma once

#include <map>
#include <optional>

#include "converters/graph/source_graph.h"
#include "optimizers/run.h"

namespace onnx_resume {

struct NamedWeight {
  Strings names;  // Several, if it is tied.
  Tensor value;
  std::string layout = {};  // As Parameter::layout.
};

std::vector<NamedWeight> WeightsOf(const Run& run);

// A state dict does not mark its buffers, so this is true for all but the usual ones.
bool MayBeParameter(const NamedWeight& weight);

struct Binding {
  // The initializer has the elements of the weight, with its axes in this order.
  struct Place {
    size_t weight;
    Ints permutation;
  };

  struct Found {
    std::optional<size_t> initializer;  // The first that holds the weight.
    bool by_name = false;
    bool differs = false;  // The graph has other values under the weight's name.
    Strings rivals = {};   // Initializers that may or may not be the weight.
  };

  std::map<std::string, Place> places;  // By the name of the initializer.
  std::vector<Found> found;             // For each weight.
};

// By name, and then by value under any order of the axes. `given` maps initializers to weights, and goes first.
Binding Bind(const SourceGraph& graph, const std::vector<NamedWeight>& weights,
             const std::map<std::string, size_t>& given = {});

// Refuses unless each of the trained weights is bound beyond doubt. `remedy` says how to export a graph that has them.
void RequireBound(const Binding& binding, const std::vector<NamedWeight>& weights, const std::vector<size_t>& trained,
                  std::string_view remedy);

// The lines of --param-names. Each names a weight, and may go on with `= initializer` or `= initializer transposed`.
struct ListedNames {
  Strings order;  // Empty if every line has an initializer.
  std::map<std::string, size_t> given;
};
ListedNames ReadListedNames(const Strings& lines, const std::vector<NamedWeight>& weights);

// Without what DataParallel, torch.compile and the like put into a name.
std::string WithoutWrappers(std::string_view name);

// For each of `names`, the weight that it means. One side may have a prefix that the other lacks.
// Among prefixes that fit as many names, `agrees` decides; if it cannot, nothing is matched.
std::vector<std::optional<size_t>> MatchNames(const Strings& names, const std::vector<NamedWeight>& weights,
                                              absl::FunctionRef<bool(size_t name, size_t weight)> agrees);

// Equal for tensors that have the same float32 elements in any order.
struct Signature {
  int64_t count;
  uint64_t sum;
  bool uniform;  // All its elements are equal, so its values identify nothing.

  auto operator<=>(const Signature&) const = default;
};
Signature SignatureOf(const Tensor& tensor);

// Whether the row-major elements are equal as float32.
bool SameValues(const Tensor& a, const Tensor& b);

}  // namespace onnx_resume
