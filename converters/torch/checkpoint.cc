#include "converters/torch/checkpoint.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include <algorithm>
#include <set>

#include "base/folder.h"
#include "base/refusal.h"
#include "converters/config/options.h"
#include "converters/torch/libraries/libraries.h"

namespace onnx_resume::torch {
namespace {

using Kind = Pickled::Kind;

constexpr int kSearchDepth = 5;
constexpr int kModuleDepth = 64;

bool Has(const Pickled& object, std::string_view key) { return !object[key].is(Kind::kNone); }

bool IsWeight(const Pickled* object) { return object->tensor && IsFloat(object->tensor->dtype()); }

// A record of a tensor that is complex, sparse, quantized, of 8-bit floats or of a subclass.
bool IsUnreadTensor(const Pickled& object) {
  return object.is(Kind::kCall) && object.text.starts_with("torch.") &&
         object.text.find("._rebuild_") != std::string::npos;
}

bool IsNamedLikeScheduler(const std::string& key) {
  const Strings words = absl::StrSplit(absl::AsciiStrToLower(key), absl::ByAnyChar("._- "));
  constexpr std::array kSigns = {"sched", "schedule", "scheduler", "schedulers", "warmup"};
  return std::ranges::find_first_of(words, kSigns) != words.end();
}

struct StateDict {
  std::string path;
  std::vector<NamedTensor> tensors = {};
  bool sorted = false;
  bool certain = false;          // It is named as a module names its tensors.
  bool counts_averaged = false;  // It is an AveragedModel's.
  Strings unread = {};           // The paths of tensors that a run cannot hold.
};

void AddSlot(Slots& slots, std::string_view name, const Pickled& value) {
  if (value.tensor) {
    slots[std::string(name)] = *value.tensor;
  } else if (value.is(Kind::kInt) || value.is(Kind::kFloat)) {
    slots[std::string(name)] = Tensor::Scalar(DType::kFloat64, ToJson(value).get<double>());
  } else if (name == "__bnb_optimizer_quant_state__") {
    for (const auto& [inner, tensor] : value.entries) {
      if (tensor->tensor) slots[inner->KeyText()] = *tensor->tensor;
    }
  } else if (value.is(Kind::kCall)) {
    if (value.items.size() > 1 && value.Item(1).text.starts_with("torchao."))
      Refuse(Unsupported("the optimizer state '", name,
                         "' is one of torchao's quantized optimizer states, of 8 or 4 bits, which ",
                         "round after every update. Leave the optimizer out with --ignore-key, and start a new one."));
    Refuse(Unsupported("the optimizer state '", name, "' is not a dense numeric tensor, but a ", value.text,
                       ". Save it as one, with to_dense() or full_tensor()."));
  }
}

class Finder {
 public:
  Finder(Checkpoint& checkpoint, const Strings& ignored)
      : checkpoint_(checkpoint),
        ignored_(ignored.begin(), ignored.end()),
        unused_(ignored_),
        conventions_{checkpoint, [this](const std::string& path) { return IsLeftOut(path); }} {}

  void Find(const Pickled& root) {
    for (const Pickled* holder : {&root, &root["args"]}) {
      if (const Pickled& name = (*holder)["optimizer_type"]; name.is(Kind::kText))
        checkpoint_.optimizer_name = name.text;
    }
    for (const auto take : {TakeLightning, TakeMMEngine, TakeTimm}) take(root, conventions_);
    Visit(root, "", 0);
    if (!unused_.empty()) Refuse(Invalid("--ignore-key '", *unused_.begin(), "' is not a key of the checkpoint."));
    TakeWeights();
    for (const auto& [path, optimizer] : optimizers_) checkpoint_.optimizers.push_back(ReadOptimizer(path, *optimizer));
    for (const Json& scheduler : schedulers_) AssignScheduler(scheduler);
    AssignLibraryScheduler();
  }

 private:
  bool IsLeftOut(const std::string& path) {
    unused_.erase(path);
    return ignored_.contains(path);
  }

  bool IsIgnored(const std::string& path) { return IsLeftOut(path) || conventions_.understood.contains(path); }

  static std::string PathOf(const std::string& parent, const std::string& key) {
    return parent.empty() ? key : absl::StrCat(parent, ".", key);
  }

  // A number, a text, or a short row of those.
  static bool IsPlainData(const Pickled& object) {
    const auto is_scalar = [](const Pickled* each) { return each->kind < Kind::kList; };
    constexpr size_t kLongestRow = 8;
    return is_scalar(&object) || (object.is(Kind::kList) && object.items.size() <= kLongestRow &&
                                  std::ranges::all_of(object.items, is_scalar));
  }

  void Visit(const Pickled& object, const std::string& path, int depth) {
    if (depth > kSearchDepth || !seen_.insert(&object).second) return;
    if (Has(object, "param_groups") || IsFlatOptimizer(object)) {
      optimizers_.emplace_back(path, &object);
    } else if (Has(object, "base_values")) {
      if (!Has(object, "warmup_t")) return AskOnScheduler(path);
      timm_schedulers_.emplace_back(path, budget_.ToJson(object));
    } else if (Has(object, "last_epoch") || Has(object, "_schedulers")) {
      schedulers_.push_back(budget_.ToJson(object));
    } else if (Has(object, "_growth_tracker")) {
      checkpoint_.scaler = budget_.ToJson(object);
    } else if (Has(object, "_modules")) {
      AddModule(object, "", 0, dicts_.emplace_back(path, std::vector<NamedTensor>(), false, true));
    } else if (object.is(Kind::kDict)) {
      VisitDict(object, path, depth);
    } else if (object.is(Kind::kList)) {
      // Plain data, such as a sampler's order, may be long and holds nothing to find.
      for (size_t i = 0; i < object.items.size(); ++i) {
        if (!IsPlainData(*object.items[i])) VisitChild(absl::StrCat(i), *object.items[i], path, depth);
      }
    }
  }

  void VisitChild(const std::string& key, const Pickled& child, const std::string& parent, int depth) {
    const std::string path = PathOf(parent, key);
    budget_.Take(path);
    if (IsIgnored(path)) return;
    const auto count_parts = [&] {
      return schedulers_.size() + timm_schedulers_.size() + checkpoint_.questions.size() + dicts_.size() +
             optimizers_.size();
    };
    const size_t before = count_parts();
    Visit(child, path, depth + 1);
    const bool is_unread = before == count_parts();
    // Deeper down, such names are those of a config.
    if (depth > 0 || !is_unread ||
        (child.entries.empty() && !child.state &&
         !(child.is(Kind::kList) && !child.items.empty() && child.items[0]->is(Kind::kDict))))
      return;
    if (IsNamedLikeScheduler(key)) AskOnScheduler(path);
    if (IsAverage(key) && Has(child, "decay")) checkpoint_.questions.push_back(QuestionOnSideCopy(path));
  }

  void AskOnScheduler(const std::string& path) {
    checkpoint_.questions.push_back({.text = "'" + path +
                                             "' looks like a scheduler that is not supported. If it is not a "
                                             "scheduler, use --ignore-key. What is the schedule?",
                                     .option = "schedule",
                                     .values = {"KIND:KEY=VALUE,..."},
                                     .leaves_state_unread = true});
  }

  void VisitDict(const Pickled& dict, const std::string& path, int depth) {
    static const std::set<std::string_view> batch_counts = {
        "global_step", "global_steps",     "step",       "steps", "iter", "iter_num", "iteration", "iterations",
        "num_steps",   "total_steps_done", "num_updates"};
    StateDict found{.path = path, .sorted = dict.text == kSortedKeys};
    bool has_weight = false;
    for (const auto& [key, value] : dict.entries) {
      const std::string name = key->KeyText();
      if (IsIgnored(PathOf(path, name))) continue;
      if (depth == 0 && value->is(Kind::kInt) && value->integer >= 0) {
        if (name == "global_step" || (batch_counts.contains(name) && !checkpoint_.batches))
          checkpoint_.batches = value->integer;
        if (name == "epoch" || name == "epochs_done" || name == "start_epoch") checkpoint_.epoch = value->integer;
      }
      if (value->is(Kind::kCall) && value->text.starts_with("torch._tensor._rebuild_from_type")) {
        Refuse(Unsupported(name,
                           " is a tensor subclass, such as one rank's share of a DTensor. Save whole tensors, or use "
                           "torch.distributed.checkpoint."));
      }
      if (IsUnreadTensor(*value)) found.unread.push_back(PathOf(path, name));
      if (!value->tensor) {
        VisitChild(name, *value, path, depth);
        continue;
      }
      budget_.Take(name);
      found.counts_averaged |= name == "n_averaged";
      found.tensors.push_back({name, *value->tensor});
      has_weight |= IsWeight(value) && value->tensor->count() > 1;
      found.certain |= IsWeight(value) && (name.find('.') != std::string::npos || name == "weight" || dict.state);
    }
    found.certain |=
        std::ranges::any_of(found.unread, [](const std::string& each) { return each.ends_with("weight"); });
    if (has_weight || found.certain) dicts_.push_back(std::move(found));
  }

  // The state dict of a module that was pickled whole.
  void AddModule(const Pickled& module, const std::string& prefix, int depth, StateDict& dict) {
    if (depth > kModuleDepth) Refuse(Invalid("the module is nested more than ", kModuleDepth, " deep"));
    budget_.Take(prefix);
    const Pickled& unsaved = module["_non_persistent_buffers_set"];
    const Json unsaved_names = budget_.ToJson(unsaved.is(Kind::kCall) ? unsaved.Item(0) : unsaved);
    for (const char* kind : {"_parameters", "_buffers"}) {
      for (const auto& [name, value] : module[kind].entries) {
        budget_.Take(prefix + name->KeyText());
        const std::string path = PathOf(dict.path, prefix + name->KeyText());
        if (std::count(unsaved_names.begin(), unsaved_names.end(), Json(name->KeyText())) > 0 || IsIgnored(path))
          continue;
        if (value->tensor) dict.tensors.push_back({prefix + name->KeyText(), *value->tensor});
        if (IsUnreadTensor(*value)) dict.unread.push_back(path);
      }
    }
    for (const auto& [name, child] : module["_modules"].entries)
      AddModule(*child, absl::StrCat(prefix, name->text, "."), depth + 1, dict);
  }

  void TakeWeights() {
    if (std::ranges::any_of(dicts_, &StateDict::certain))
      std::erase_if(dicts_, [](const StateDict& dict) { return !dict.certain; });
    const auto is_average = [&](const StateDict& dict) {
      if (!conventions_.trained.empty()) return dict.path == conventions_.average;
      return dict.counts_averaged || IsAverage(dict.path);
    };
    const auto is_side_copy = [&](const StateDict& dict) {
      const bool is_trained = !conventions_.trained.empty() && dict.path == conventions_.trained;
      return !is_trained && (is_average(dict) || IsSideCopy(dict.path));
    };
    if (!std::ranges::all_of(dicts_, is_side_copy)) {
      const bool has_one_average = std::ranges::count_if(dicts_, is_average) == 1;
      for (const StateDict& dict : dicts_) {
        if (has_one_average && is_average(dict)) {
          checkpoint_.average = {.key = dict.path, .decay = conventions_.average_decay};
          for (const auto& [name, tensor] : dict.tensors) checkpoint_.average->tensors[WithoutWrappers(name)] = tensor;
        } else if (is_side_copy(dict)) {
          checkpoint_.questions.push_back(QuestionOnSideCopy(dict.path));
        }
      }
      std::erase_if(dicts_, is_side_copy);
    }
    if (!dicts_.empty() && std::ranges::all_of(dicts_, is_average))
      checkpoint_.only_average = dicts_[0].path.empty() ? "n_averaged" : dicts_[0].path;
    if (dicts_.empty())
      Refuse(Invalid(
          "it holds no state_dict of a model. Save it together with the optimizer's, in one file or one folder."));
    Strings paths;
    for (const StateDict& dict : dicts_) {
      if (!dict.unread.empty()) {
        Refuse(Unsupported("a run cannot hold ", SomeOf(dict.unread),
                           ": it has no tensors that are complex, sparse, quantized or of 8-bit floats. Convert them; "
                           "or leave out with --ignore-key those that the model computes for itself."));
      }
      paths.push_back(dict.path);
      checkpoint_.order_is_known &= !dict.sorted;
      for (const auto& [name, tensor] : dict.tensors) {
        const std::string plain =
            (dicts_.size() > 1 && !dict.path.empty() ? dict.path + "." : "") + WithoutWrappers(name);
        if (const auto same = WeightOf(tensor)) {
          checkpoint_.weights[*same].names.push_back(plain);
        } else {
          by_address_.emplace(tensor.address(), checkpoint_.weights.size());
          checkpoint_.weights.push_back({{plain}, tensor});
        }
      }
    }
    if (paths.size() > 1) {
      checkpoint_.questions.push_back({"Is one of " + SomeOf(paths) + " not a part of the model?",
                                       "ignore-key",
                                       {"KEY"},
                                       SomeOf(paths) + " are the parts of one model, in that order."});
    }
  }

  std::optional<size_t> WeightOf(const Tensor& tensor) const {
    for (auto [entry, end] = by_address_.equal_range(tensor.address()); entry != end && tensor.count() > 0; ++entry) {
      if (checkpoint_.weights[entry->second].value.IsSameView(tensor)) return entry->second;
    }
    return std::nullopt;
  }

  // A pickled optimizer refers to the parameters themselves.
  Json IdOf(const Pickled& id) {
    if (!id.tensor) return budget_.ToJson(id);
    const std::optional<size_t> weight = WeightOf(*id.tensor);
    if (!weight)
      Refuse(
          Invalid("the pickled optimizer has a parameter that the model lacks. Save optimizer.state_dict() instead."));
    return checkpoint_.weights[*weight].names[0];
  }

  static bool IsFlatOptimizer(const Pickled& object) {
    return !object.entries.empty() && object.entries.back().first->text.starts_with("param_groups.");
  }

  // Keys such as "state.layer.weight.exp_avg" and "param_groups.layer.weight.lr".
  void ReadFlat(const Pickled& object, StoredOptimizer& optimizer) {
    std::vector<std::pair<std::string, Json>> options;
    for (const auto& [key, value] : object.entries) {
      budget_.Take(key->text);
      const size_t first = key->text.find('.');
      const size_t last = key->text.rfind('.');
      const std::string name(key->text.substr(first + 1, last - first - 1));
      if (key->text.starts_with("state.")) {
        AddSlot(optimizer.state[name], key->text.substr(last + 1), *value);
        continue;
      }
      if (options.empty() || options.back().first != name) options.emplace_back(name, Json::object());
      if (!key->text.ends_with(".param_names"))
        options.back().second[std::string(key->text.substr(last + 1))] = budget_.ToJson(*value);
    }
    for (size_t i = 0; i < options.size(); ++i) {
      if (i == 0 || options[i].second != options[i - 1].second) optimizer.groups.push_back(options[i].second);
      optimizer.groups.back()["params"].push_back(options[i].first);
    }
  }

  StoredOptimizer ReadOptimizer(const std::string& path, const Pickled& object) {
    StoredOptimizer optimizer{path, object.is(Kind::kCall) ? std::string(object.text) : ""};
    if (IsFlatOptimizer(object)) ReadFlat(object, optimizer);
    for (const Pickled* group : object["param_groups"].items) {
      Json& options = optimizer.groups.emplace_back(budget_.ToJson(*group));
      options["params"] = Json::array();
      for (const Pickled* id : (*group)["params"].items) options["params"].push_back(IdOf(*id));
    }
    for (const auto& [id, slots] : object["state"].entries) {
      Slots& own = optimizer.state[IdText(IdOf(*id))];
      for (const auto& [name, value] : slots->entries) {
        budget_.Take(name->text);
        AddSlot(own, name->text, *value);
      }
    }
    if (optimizer.groups.empty())
      Refuse(Corrupt("the optimizer under '", path, "' has no parameter groups. Save it again."));
    return optimizer;
  }

  // By the rates that it last set; among equals, to the optimizer that has the fewest.
  void AssignScheduler(const Json& scheduler) {
    const auto misfit = [&](const StoredOptimizer& optimizer) {
      Json rates = Json::array();
      for (const Json& group : optimizer.groups) rates.push_back(Member(group, "lr"));
      return std::pair(rates != Member(scheduler, "_last_lr"), optimizer.schedulers.size());
    };
    if (!checkpoint_.optimizers.empty())
      std::ranges::min_element(checkpoint_.optimizers, {}, misfit)->schedulers.push_back(scheduler);
  }

  // Nothing tells which of several optimizers such a scheduler belongs to.
  void AssignLibraryScheduler() {
    const bool is_alone = checkpoint_.optimizers.size() == 1 && schedulers_.empty();
    if (!conventions_.scheduler && is_alone && timm_schedulers_.size() == 1) {
      conventions_.scheduler = TimmScheduler(timm_schedulers_[0].second, checkpoint_.epoch);
      timm_schedulers_.clear();
    }
    for (const auto& [path, state] : timm_schedulers_) AskOnScheduler(path);
    if (is_alone) checkpoint_.optimizers[0].library_scheduler = conventions_.scheduler;
  }

  Checkpoint& checkpoint_;
  std::set<std::string> ignored_;
  std::set<std::string> unused_;
  Conventions conventions_;
  std::set<const Pickled*> seen_;
  CopyBudget budget_;
  std::vector<StateDict> dicts_;
  std::vector<std::pair<std::string, const Pickled*>> optimizers_;
  std::vector<Json> schedulers_;
  std::vector<std::pair<std::string, Json>> timm_schedulers_;
  std::multimap<const void*, size_t> by_address_;
};

}  // namespace

std::string IdText(const Json& id) { return id.is_string() ? id.get<std::string>() : DumpJson(id); }

Checkpoint FindParts(const Pickled& root, const Strings& ignored_keys) {
  Checkpoint checkpoint;
  Finder(checkpoint, ignored_keys).Find(root);
  return checkpoint;
}

void TakeTrainerFiles(const std::filesystem::path& folder, const Json& arguments, Checkpoint& checkpoint) {
  if (!IsFile(folder / "trainer_state.json")) return;
  const Json config = IsFile(folder / "config.json") ? ReadTopOfJsonFile(folder / "config.json") : Json();
  checkpoint.trainer = {arguments, ReadJsonFile(folder / "trainer_state.json"), config};
  checkpoint.optimizer_name = TextMember(arguments, "optim");
  checkpoint.keeps_model_order = true;
  checkpoint.loop = {{"trainer", checkpoint.trainer->state}, {"accumulation", "unknown"}};
  checkpoint.loop["trainer"].erase("log_history");
  checkpoint.written_by = absl::StripAsciiWhitespace(
      absl::StrCat(checkpoint.written_by, " transformers ", TextMember(config, "transformers_version")));
}

Checkpoint ReadCheckpoint(const std::filesystem::path& path, ReadObjects read, const Strings& ignored_keys) {
  PickleStore store;
  const Pickled& root = read(path, store);
  Checkpoint checkpoint = FindParts(root, ignored_keys);
  if (IsFile(path / ".metadata") && IsFile(path / "__1_0.distcp")) {
    checkpoint.evidence.emplace_back(
        "The ranks averaged their gradients. A step here is one update, so give it the rows of all ranks at once.");
  }
  TakeTrainerFiles(path, ToJson(root["training_args"]), checkpoint);
  return checkpoint;
}

}  // namespace onnx_resume::torch
