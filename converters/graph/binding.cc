#include "converters/graph/binding.h"

#include <absl/container/flat_hash_map.h>
#include <absl/strings/ascii.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <set>

#include "base/refusal.h"
#include "converters/config/options.h"
#include "converters/matching/graph_uses.h"
#include "onnx_ext/graph/ops.h"

namespace onnx_resume {
namespace {

constexpr const char* kTransposed = " transposed";

// The empty prefix, and those that at least a quarter of the names have, with their counts.
std::map<std::string, size_t> CommonPrefixes(const Strings& names) {
  constexpr int kDeepest = 4;
  std::map<std::string, size_t> counts;
  for (const std::string& name : names) {
    size_t end = 0;
    for (int depth = 0; depth < kDeepest && (end = name.find('.', end)) != std::string::npos; ++depth)
      ++counts[name.substr(0, ++end)];
  }
  const size_t dotted =
      std::ranges::count_if(names, [](const std::string& name) { return name.find('.') != std::string::npos; });
  std::erase_if(counts, [&](const auto& entry) { return 4 * entry.second < dotted; });
  counts[""] = dotted;
  return counts;
}

// PEFT saves an adapter's weights without the adapter's name.
std::string Comparable(const std::string& name) {
  std::string plain = WithoutWrappers(name);
  for (const char* holder : {".lora_A", ".lora_B", ".lora_embedding_A", ".lora_embedding_B", ".lora_magnitude_vector"})
    absl::StrReplaceAll({{absl::StrCat(holder, ".default"), holder}}, &plain);
  return absl::StrReplaceAll(plain, {{".modules_to_save.default.", "."}});
}

Shape Squeezed(Shape shape) {
  std::erase(shape, 1);
  return shape;
}

// The orders of the weight's axes that give the initializer's elements. Those that also give its shape come alone.
std::vector<Ints> Layouts(const Tensor& weight, const Tensor& initializer) {
  constexpr size_t kMostAxes = 5;
  Ints ones;
  Ints others;
  for (int64_t axis = 0; axis < std::ssize(weight.shape()); ++axis)
    (weight.shape()[axis] == 1 ? ones : others).push_back(axis);
  const Ints in_order = others;
  std::vector<Ints> layouts;
  for (const bool same_shape : {true, false}) {
    others = in_order;
    do {
      Ints permutation = others;
      permutation.insert(permutation.end(), ones.begin(), ones.end());
      const Tensor moved = weight.Transposed(permutation);
      if ((Squeezed(moved.shape()) == Squeezed(initializer.shape())) != same_shape || !SameValues(moved, initializer))
        continue;
      layouts.push_back(others == in_order ? AxisRange(0, std::ssize(permutation)) : permutation);
    } while (others.size() <= kMostAxes && std::ranges::next_permutation(others).found);
    if (!layouts.empty()) break;
  }
  return layouts;
}

class Binder {
 public:
  Binder(const SourceGraph& graph, const std::vector<NamedWeight>& weights)
      : initializers_(graph.model.graph.initializers), weights_(weights) {
    binding_.found.resize(weights.size());
    for (const NamedWeight& weight : weights) references_.push_back(weight.value);
    if (std::ranges::any_of(weights, [](const NamedWeight& weight) { return !weight.layout.empty(); }))
      uses_ = UsesInGraph(graph.model).value_or(GraphUses());
  }

  Binding Bind(const std::map<std::string, size_t>& given) && {
    Strings names;
    for (const NamedTensor& initializer : initializers_) names.push_back(initializer.name);
    for (const auto& [name, weight] : given) {
      if (std::ranges::count(names, absl::StripSuffix(name, kTransposed)) == 0)
        Refuse(Invalid("--param-names gives the initializer '", name, "', which the graph lacks."));
    }
    const auto matches = MatchNames(names, weights_, [&](size_t name, size_t weight) {
      return SameValues(initializers_[name].tensor, weights_[weight].value);
    });
    for (size_t i = 0; i < names.size(); ++i) {
      if (const auto transposed = given.find(names[i] + kTransposed); transposed != given.end()) {
        BindTransposed(i, transposed->second);
      } else if (const auto weight = given.contains(names[i]) ? given.at(names[i]) : matches[i]) {
        At("the tensor '" + names[i] + "'", [&] { BindByName(i, *weight); });
      }
    }
    BindByValue();
    return std::move(binding_);
  }

 private:
  void Place(size_t initializer, size_t weight, Ints permutation) {
    binding_.places[initializers_[initializer].name] = {weight, std::move(permutation)};
    std::optional<size_t>& first = binding_.found[weight].initializer;
    first = first.value_or(initializer);
  }

  void BindByName(size_t index, size_t weight) {
    const auto& [name, tensor] = initializers_[index];
    const Tensor& value = weights_[weight].value;
    Binding::Found& found = binding_.found[weight];
    found.by_name = true;
    const Ints in_order = AxisRange(0, std::ssize(value.shape()));
    if (BindByLayout(index, weight)) return;
    if (tensor.shape() == value.shape() && SameValues(tensor, value)) return Place(index, weight, in_order);
    if (const auto layouts = SignatureOf(tensor) == SignatureOf(value) ? Layouts(value, tensor) : std::vector<Ints>();
        !layouts.empty()) {
      return Place(index, weight, layouts[0]);
    }
    if (tensor.shape() != value.shape()) {
      Refuse(Invalid(name, " has the shape ", ShapeText(tensor.shape()), " in the graph and ", ShapeText(value.shape()),
                     " in the checkpoint. Export the graph from the model that the checkpoint belongs to."));
    }
    // A graph from another step has its own values in any renamed copy too.
    found.differs = true;
    references_[weight] = tensor;
    Place(index, weight, in_order);
  }

  // If the host has the weight's axes in another order than the graph's nodes read them in.
  bool BindByLayout(size_t index, size_t weight) {
    const auto& [name, tensor] = initializers_[index];
    const auto& [names, value, layout] = weights_[weight];
    const Axes read = uses_[name].axes;
    if (read == layout || read.empty() || !std::ranges::is_permutation(read, layout)) return false;
    const Tensor moved = value.Transposed(OrderBetween(layout, read));
    const bool is_equal = moved.shape() == tensor.shape() && SameValues(moved, tensor);
    if (moved.shape() != tensor.shape() ||
        (!is_equal && value.shape() == tensor.shape() && SameValues(value, tensor))) {
      Refuse(Invalid("the graph reads it as '", read, "' with the shape ", ShapeText(tensor.shape()), ", and ",
                     names[0], " ", ShapeText(value.shape()), " cannot be the same weight in the layout '", layout,
                     "'. Check that layout."));
    }
    binding_.found[weight].differs = !is_equal;
    references_[weight] = tensor.Transposed(OrderBetween(read, layout));
    Place(index, weight, OrderBetween(layout, read));
    return true;
  }

  void BindTransposed(size_t index, size_t weight) {
    const Shape& shape = weights_[weight].value.shape();
    if (shape.size() != 2 || initializers_[index].tensor.shape() != Shape{shape[1], shape[0]}) {
      Refuse(Invalid("--param-names: ", initializers_[index].name, " does not have the shape of ",
                     weights_[weight].names[0], " transposed."));
    }
    Place(index, weight, {1, 0});
  }

  void BindByValue() {
    std::map<Signature, std::vector<size_t>> unbound;
    std::set<int64_t> counts;
    for (size_t i = 0; i < initializers_.size(); ++i) {
      const auto& [name, tensor] = initializers_[i];
      if (binding_.places.contains(name) || !IsFloat(tensor.dtype())) continue;
      unbound[SignatureOf(tensor)].push_back(i);
      counts.insert(tensor.count());
    }
    std::map<Signature, std::vector<size_t>> candidates;
    for (size_t weight = 0; weight < weights_.size(); ++weight) {
      if (!IsFloat(references_[weight].dtype()) || !counts.contains(references_[weight].count())) continue;
      const Signature signature = SignatureOf(references_[weight]);
      if (!signature.uniform || !binding_.found[weight].by_name) candidates[signature].push_back(weight);
    }
    for (const auto& [signature, initializers] : unbound) {
      if (candidates.contains(signature)) BindAlike(initializers, candidates[signature], signature.uniform);
    }
  }

  // All of these have the same elements, in some order.
  void BindAlike(const std::vector<size_t>& initializers, const std::vector<size_t>& weights, bool uniform) {
    constexpr size_t kMostTried = 8;
    if (weights.size() > kMostTried || (uniform && (weights.size() > 1 || initializers.size() > 1))) {
      Strings names;
      for (size_t i = 0; i < std::min(initializers.size(), kMostTried); ++i)
        names.push_back(initializers_[initializers[i]].name);
      for (const size_t weight : weights) binding_.found[weight].rivals = names;
      return;
    }
    for (const size_t index : initializers) {
      std::vector<Binding::Place> fits;
      for (const size_t weight : weights) {
        for (Ints& layout : Layouts(references_[weight], initializers_[index].tensor))
          fits.push_back({weight, std::move(layout)});
      }
      if (fits.size() == 1) {
        Place(index, fits[0].weight, fits[0].permutation);
        continue;
      }
      for (const Binding::Place& fit : fits)
        binding_.found[fit.weight].rivals.push_back(initializers_[index].name +
                                                    (std::ranges::is_sorted(fit.permutation) ? "" : kTransposed));
    }
  }

  const std::vector<NamedTensor>& initializers_;
  const std::vector<NamedWeight>& weights_;
  std::vector<Tensor> references_;  // What a copy of each weight in the graph would hold.
  GraphUses uses_;
  Binding binding_;
};

}  // namespace

std::vector<NamedWeight> WeightsOf(const Run& run) {
  std::vector<NamedWeight> weights;
  for (const Parameter& parameter : run.parameters)
    weights.push_back({{parameter.name}, parameter.value, parameter.layout});
  return weights;
}

bool MayBeParameter(const NamedWeight& weight) {
  const std::string& name = weight.names[0];
  return IsFloat(weight.value.dtype()) && !name.ends_with("running_mean") && !name.ends_with("running_var");
}

Signature SignatureOf(const Tensor& tensor) {
  Signature signature{tensor.count(), 0, true};
  std::optional<uint32_t> first;
  tensor.Cast(DType::kFloat32).ForEachChunk([&](std::string_view chunk) {
    for (size_t at = 0; at < chunk.size(); at += sizeof(uint32_t)) {
      uint32_t bits = 0;
      std::memcpy(&bits, &chunk[at], sizeof(bits));
      const uint64_t mixed = bits * 0x9e3779b97f4a7c15;
      signature.sum += mixed ^ (mixed >> 29);
      first = first.value_or(bits);
      signature.uniform &= first == bits;
    }
  });
  return signature;
}

bool SameValues(const Tensor& a, const Tensor& b) {
  if (a.count() != b.count()) return false;
  if (a.dtype() == b.dtype()) return a.IsSameView(b) || a.Checksum() == b.Checksum();
  return a.Cast(DType::kFloat32).Checksum() == b.Cast(DType::kFloat32).Checksum();
}

std::string WithoutWrappers(std::string_view name) {
  std::vector<std::string_view> parts = absl::StrSplit(name, '.');
  const std::string_view last = parts.back();
  parts.pop_back();
  std::erase_if(parts, [](std::string_view part) { return part == "_orig_mod" || part.ends_with("_wrapped_module"); });
  parts.erase(parts.begin(), std::ranges::find_if(parts, [](std::string_view part) { return part != "module"; }));
  parts.push_back(last);
  return absl::StrJoin(parts, ".");
}

std::vector<std::optional<size_t>> MatchNames(const Strings& names, const std::vector<NamedWeight>& weights,
                                              absl::FunctionRef<bool(size_t, size_t)> agrees) {
  using Matches = std::vector<std::optional<size_t>>;
  Strings plain(names.size());
  std::ranges::transform(names, plain.begin(), Comparable);
  Strings stored;
  absl::flat_hash_map<std::string, size_t> weight_of;
  for (size_t i = 0; i < weights.size(); ++i) {
    for (const std::string& name : weights[i].names) weight_of[stored.emplace_back(Comparable(name))] = i;
  }
  const auto own_prefixes = CommonPrefixes(plain);
  const auto stored_prefixes = CommonPrefixes(stored);
  std::set<Matches> best;
  size_t most = 1;
  for (const auto& [own, covered] : own_prefixes) {
    for (const auto& [other, other_covered] : stored_prefixes) {
      // A prefix of only some names is part of the model's structure, and no wrapper.
      if (!own.empty() && covered != own_prefixes.at("")) continue;
      Matches matches(names.size());
      size_t count = 0;
      for (size_t i = 0; i < names.size(); ++i) {
        const auto found =
            plain[i].starts_with(own) ? weight_of.find(other + plain[i].substr(own.size())) : weight_of.end();
        if (found == weight_of.end()) continue;
        matches[i] = found->second;
        ++count;
      }
      if (count > most) best.clear();
      if (count >= most) best.insert(matches);
      most = std::max(most, count);
    }
  }
  // The very same names need no confirmation.
  for (const Matches& matches : best) {
    size_t exact = 0;
    for (size_t i = 0; i < names.size(); ++i)
      exact += matches[i] && weight_of.contains(plain[i]) && weight_of[plain[i]] == matches[i];
    if (exact == most) return matches;
  }
  const auto first_agrees = [&](const Matches& matches) {
    const size_t first =
        std::ranges::find_if(matches, [](const auto& match) { return match.has_value(); }) - matches.begin();
    return agrees(first, matches[first].value_or(0));
  };
  if (best.size() > 1) std::erase_if(best, std::not_fn(first_agrees));
  return best.size() == 1 ? *best.begin() : Matches(names.size());
}

Binding Bind(const SourceGraph& graph, const std::vector<NamedWeight>& weights,
             const std::map<std::string, size_t>& given) {
  return Binder(graph, weights).Bind(given);
}

ListedNames ReadListedNames(const Strings& lines, const std::vector<NamedWeight>& weights) {
  ListedNames listed;
  Strings initializers;
  for (const std::string& line : lines) {
    const std::pair<std::string_view, std::string_view> parts = absl::StrSplit(line, absl::MaxSplits('=', 1));
    listed.order.emplace_back(absl::StripAsciiWhitespace(parts.first));
    initializers.emplace_back(absl::StripAsciiWhitespace(parts.second));
  }
  const auto matches = MatchNames(listed.order, weights, [](size_t, size_t) { return true; });
  for (size_t i = 0; i < lines.size(); ++i) {
    if (initializers[i].empty()) continue;
    if (!matches[i])
      Refuse(Invalid("--param-names lists '", listed.order[i],
                     "', which is not a weight. `onnx-resume inspect` lists their names."));
    listed.given[initializers[i]] = matches[i].value_or(0);
  }
  if (listed.given.size() == lines.size()) listed.order.clear();
  return listed;
}

void RequireBound(const Binding& binding, const std::vector<NamedWeight>& weights, const std::vector<size_t>& trained,
                  std::string_view remedy) {
  Strings missing;
  Strings changed;
  for (const size_t weight : trained) {
    const Binding::Found& found = binding.found[weight];
    const std::string& name = weights[weight].names[0];
    if (!found.rivals.empty()) {
      Refuse(Invalid("the binding is ambiguous: by its values, ", name, " may or may not be the graph's ",
                     SomeOf(found.rivals), ". Resolve it with lines `weight = initializer` in --param-names. ",
                     remedy));
    }
    if (!found.initializer) missing.push_back(name);
    if (found.differs) changed.push_back(name);
  }
  if (!missing.empty()) {
    Refuse(Invalid("the graph lacks ", SomeOf(missing),
                   ", which the optimizer trains. The exporter has folded them into other tensors, or renamed them in "
                   "a graph of another step. ",
                   remedy));
  }
  // In a graph from another step, nearly all differ.
  if (!changed.empty() && 2 * changed.size() < trained.size()) {
    Refuse(Invalid("the graph has the checkpoint's values except in ", SomeOf(changed),
                   ". The exporter has folded something into them. ", remedy));
  }
}

}  // namespace onnx_resume
