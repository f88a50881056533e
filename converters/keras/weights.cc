#include "converters/keras/weights.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include <algorithm>
#include <numeric>

#include "base/refusal.h"

namespace onnx_resume::keras {
namespace {

using Layout = Checkpoint::Layout;

// The order in which built-in layers create their sublayers.
int CreationRank(std::string_view attribute) {
  constexpr std::array<std::string_view, 9> kOrder = {
      "",          "cell",        "layer",       "forward_layer", "backward_layer", "query_dense",
      "key_dense", "value_dense", "output_dense"};
  const auto* found = std::ranges::find(kOrder, attribute);
  return found == kOrder.end() ? -1 : static_cast<int>(found - kOrder.begin());
}

std::vector<int> CreationRanks(const WeightUnit& unit) {
  std::vector<int> ranks;
  for (const std::string_view part : absl::StrSplit(unit.attribute, '/')) ranks.push_back(CreationRank(part));
  return ranks;
}

// "dense_12" is number 12 of the class "dense".
std::pair<std::string, int> ClassAndNumber(std::string_view key) {
  const size_t last = key.rfind('_');
  int number = 0;
  const bool numbered = last != std::string_view::npos && absl::SimpleAtoi(key.substr(last + 1), &number);
  return {Folded(numbered ? key.substr(0, last) : key), numbered ? number : 0};
}

bool IsStatistic(const StoredVariable& variable, size_t position, size_t count, const std::string& owner) {
  if (!IsFloat(variable.tensor.dtype()) || variable.name.find("moving_") != std::string::npos) return true;
  const std::string type = ClassAndNumber(owner).first;
  return type == "normalization" || (variable.name.empty() && type == "batchnormalization" && position + 2 >= count);
}

class Lister {
 public:
  std::vector<WeightBlock> blocks;

  void AddBlock(const StoredObject& layer, const std::string& name, bool trainable, Layout layout) {
    WeightBlock block{name, {}};
    AddUnits(layer, "", trainable, block);
    if (block.units.empty()) return;
    if (layout == Layout::kByClass) {
      const auto is_built_in = [](const WeightUnit& unit) { return std::ranges::count(CreationRanks(unit), -1) == 0; };
      block.order_is_known = block.units.size() == 1 || std::ranges::all_of(block.units, is_built_in);
      if (block.order_is_known) std::ranges::stable_sort(block.units, {}, CreationRanks);
    }
    blocks.push_back(std::move(block));
  }

  void ByPosition(const StoredObject& model, const std::string& path) {
    StoredObject own{.key = model.key, .variables = model.variables};
    const bool is_graph = model.Child("layer_with_weights-0") != nullptr;
    AddBlock(is_graph ? own : model, path, true, Layout::kByPosition);
    if (!is_graph) return;
    for (const StoredObject& child : model.children) ByPosition(child, path + child.key + "/");
  }

  void ByClass(const StoredObject& object, const Json& model, const std::string& path, bool trainable) {
    const StoredObject* twice = object.Child("_layer_checkpoint_dependencies");
    const StoredObject* layers = twice ? twice : object.Child("layers");
    trainable = trainable && Member(Member(model, "config"), "trainable") != false;
    if (!IsModel(model) || !layers) return AddBlock(object, path, trainable, Layout::kByClass);

    std::map<std::pair<std::string, int>, const StoredObject*> unclaimed;
    for (const StoredObject& layer : layers->children) {
      if (layer.HasVariables()) unclaimed[ClassAndNumber(layer.key)] = &layer;
    }
    std::map<std::string, int> counters;
    for (const Json& layer : LayersOf(model)) {
      const std::string type = Folded(TextMember(layer, "class_name"));
      const auto stored = unclaimed.extract({type, counters[type]});
      // Keras 2.13 counts each layer with weights twice. A shared one is stored only where it is first met.
      counters[type] += twice && (stored || layer.contains("shared_object_id")) ? 2 : 1;
      if (stored) ByClass(*stored.mapped(), layer, path + LayerName(layer) + "/", trainable);
    }
    StoredObject rest{.key = object.key, .variables = object.variables};
    std::ranges::copy_if(object.children, std::back_inserter(rest.children),
                         [&](const StoredObject& child) { return &child != layers; });
    for (const auto& [key, layer] : unclaimed) rest.children.push_back(*layer);
    AddBlock(rest, path, trainable, Layout::kByClass);
  }

 private:
  void AddUnits(const StoredObject& object, const std::string& attribute, bool trainable, WeightBlock& block) {
    if (object.key.find("seed_generator") != std::string::npos || object.key.starts_with("add_metric")) return;
    WeightUnit unit{attribute, object.name.empty() ? object.key : object.name, {}};
    for (size_t i = 0; i < object.variables.size(); ++i) {
      const StoredVariable& variable = object.variables[i];
      const std::string hint = variable.name.size() > 2
                                   ? std::string(absl::StripSuffix(variable.name, ":0"))
                                   : absl::StrCat(block.name, attribute, attribute.empty() ? "" : "/", i);
      const int uses = uses_[hint]++;
      const size_t count = object.variables.size();
      const bool statistic =
          IsStatistic(variable, i, count, object.key) || IsStatistic(variable, i, count, object.name);
      unit.weights.push_back({variable, uses == 0 ? hint : absl::StrCat(hint, "#", uses), trainable && !statistic});
    }
    if (!unit.weights.empty()) block.units.push_back(std::move(unit));
    for (const StoredObject& child : object.children) {
      AddUnits(child, absl::StrCat(attribute, attribute.empty() ? "" : "/", absl::StripPrefix(child.key, "_")),
               trainable, block);
    }
  }

  std::map<std::string, int> uses_;
};

[[noreturn]] void RefuseMismatch(const std::string& cause) {
  Refuse(Invalid("the model's config does not fit the stored weights: ", cause,
                 ". Give the config of the same network with --model-config."));
}

std::vector<Shape> ShapesOf(const WeightUnit& unit) {
  std::vector<Shape> shapes;
  shapes.reserve(unit.weights.size());
  for (const StoredWeight& weight : unit.weights) shapes.push_back(weight.variable.tensor.shape());
  return shapes;
}

// The wanted weights of a custom layer's block, reordered as the block has them: by shape, and by name among equals.
std::vector<size_t> InBlockOrder(const WeightBlock& block, const std::vector<WeightSpec>& wanted,
                                 std::vector<size_t> members) {
  std::vector<size_t> ordered;
  for (const WeightUnit& unit : block.units) {
    const std::vector<Shape> shapes = ShapesOf(unit);
    std::vector<size_t> starts;
    for (size_t start = 0; start + shapes.size() <= members.size(); ++start) {
      const WeightSpec& first = wanted[members[start]];
      const auto same_owner = [&](size_t at) {
        return at < members.size() && wanted[members[at]].layer == first.layer &&
               wanted[members[at]].sublayer == first.sublayer;
      };
      bool fits = !same_owner(start - 1) && !same_owner(start + shapes.size());
      for (size_t i = 0; fits && i < shapes.size(); ++i)
        fits = same_owner(start + i) && wanted[members[start + i]].shape == shapes[i];
      if (fits) starts.push_back(start);
    }
    const auto same_shapes = std::ranges::count(block.units, shapes, ShapesOf);
    if (starts.empty()) RefuseMismatch(absl::StrCat("no layer has the shapes of '", block.name, unit.attribute, "'"));
    if (same_shapes > 1) {
      std::erase_if(starts, [&](size_t start) {
        const WeightSpec& spec = wanted[members[start]];
        const std::string path =
            spec.sublayer.empty() ? spec.layer : absl::StrCat(spec.layer, "/", absl::StripSuffix(spec.sublayer, "/"));
        return !absl::StrCat("/", unit.attribute).ends_with("/" + path) && unit.name != spec.layer;
      });
    }
    if (starts.size() != 1) {
      Refuse(Invalid("several layers have the shapes of '", block.name, unit.attribute,
                     "'. In --model-config, name the right one after that attribute."));
    }
    const auto first = members.begin() + static_cast<int64_t>(starts[0]);
    ordered.insert(ordered.end(), first, first + std::ssize(shapes));
    members.erase(first, first + std::ssize(shapes));
  }
  return ordered;
}

}  // namespace

std::vector<WeightBlock> ListWeights(const Checkpoint& checkpoint, const Json& model) {
  Lister lister;
  if (checkpoint.layout == Layout::kByClass) lister.ByClass(checkpoint.model, model, "", true);
  if (checkpoint.layout == Layout::kByPosition) lister.ByPosition(checkpoint.model, "");
  if (checkpoint.layout == Layout::kByLayer) {
    for (const StoredObject& layer : checkpoint.model.children)
      lister.AddBlock(layer, layer.key + "/", true, Layout::kByLayer);
  }
  return std::move(lister.blocks);
}

std::vector<StoredWeight> AllWeights(const std::vector<WeightBlock>& blocks) {
  std::vector<StoredWeight> all;
  for (const WeightBlock& block : blocks) {
    for (const WeightUnit& unit : block.units) all.insert(all.end(), unit.weights.begin(), unit.weights.end());
  }
  return all;
}

void DropRepeats(std::vector<WeightBlock>& blocks, size_t wanted) {
  if (AllWeights(blocks).size() <= wanted) return;
  std::set<std::pair<std::string, uint64_t>> seen;
  const auto repeats = [&](const StoredWeight& weight) {
    return !weight.variable.name.empty() &&
           !seen.emplace(weight.variable.name, weight.variable.tensor.Checksum()).second;
  };
  for (WeightBlock& block : blocks) {
    for (WeightUnit& unit : block.units) std::erase_if(unit.weights, repeats);
    std::erase_if(block.units, [](const WeightUnit& unit) { return unit.weights.empty(); });
  }
}

std::vector<size_t> MatchWeights(const std::vector<WeightBlock>& blocks, const std::vector<WeightSpec>& wanted,
                                 Layout layout) {
  const std::vector<StoredWeight> stored = AllWeights(blocks);
  if (stored.size() != wanted.size())
    RefuseMismatch(absl::StrCat("it has ", wanted.size(), " weights, and the file has ", stored.size()));

  std::vector<size_t> positions(wanted.size());
  size_t next = 0;
  for (const WeightBlock& block : blocks) {
    std::vector<size_t> members;
    for (const WeightUnit& unit : block.units) members.resize(members.size() + unit.weights.size());
    std::iota(members.begin(), members.end(), next);
    if (layout == Layout::kByLayer)
      std::ranges::stable_partition(members, [&](size_t member) { return wanted[member].trainable; });
    if (!block.order_is_known) members = InBlockOrder(block, wanted, members);
    for (const size_t member : members) {
      if (const Shape& shape = stored[next].variable.tensor.shape(); shape != wanted[member].shape) {
        RefuseMismatch(absl::StrCat(wanted[member].name, " should be ", ShapeText(wanted[member].shape), ", but ",
                                    stored[next].name, " is ", ShapeText(shape)));
      }
      positions[member] = next++;
    }
  }
  return positions;
}

std::vector<std::string> OrderBySlots(std::vector<WeightBlock>& blocks, const std::vector<StoredVariable>& variables) {
  std::vector<std::string> unsettled;
  auto cursor = variables.begin();
  const auto next_with_shape = [&](const StoredWeight& weight) {
    return std::find_if(cursor, variables.end(), [&](const StoredVariable& slot) {
      return slot.tensor.shape() == weight.variable.tensor.shape();
    });
  };
  for (WeightBlock& block : blocks) {
    if (!block.order_is_known) {
      std::set<Shape> first_shapes;
      const auto is_distinct = [&](const WeightUnit& unit) {
        return !unit.weights[0].seems_trainable || first_shapes.insert(ShapesOf(unit)[0]).second;
      };
      if (!std::ranges::all_of(block.units, is_distinct))
        unsettled.push_back(block.name.empty() ? "the model" : block.name);
    }
    for (auto unit = block.units.begin(); unit != block.units.end(); ++unit) {
      const auto position = [&](const WeightUnit& other) { return next_with_shape(other.weights[0]); };
      if (!block.order_is_known) std::iter_swap(unit, std::ranges::min_element(unit, block.units.end(), {}, position));
      for (const StoredWeight& weight : unit->weights) {
        if (const auto slot = next_with_shape(weight); weight.seems_trainable && slot != variables.end())
          cursor = slot + 1;
      }
    }
  }
  return unsettled;
}

}  // namespace onnx_resume::keras
