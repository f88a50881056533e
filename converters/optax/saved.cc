#include "converters/optax/saved.h"

#include <absl/strings/match.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include <set>

#include "base/folder.h"
#include "converters/config/config.h"
#include "converters/containers/msgpack.h"
#include "converters/optax/classes.h"
#include "converters/optax/state.h"
#include "optimizers/schedules.h"

namespace onnx_resume::optax {
namespace {

namespace fs = std::filesystem;

constexpr const char* kUseTransformation =
    " In Python, give export the transformation itself as `optimizer`, which may be any.";

bool IsStateKey(std::string_view key) { return key == "opt_state" || key == "optimizer_state" || key == "opt_states"; }

bool IsField(const std::string& key) {
  return key == "trace" || std::ranges::any_of(Transformations(), [&](const Transformation& type) {
           return std::ranges::any_of(type.slots, [&](const auto& slot) { return slot.second == key; });
         });
}

// A path in three: up to the first key that `is_wanted`, that key, and the rest. Without one, the key is empty.
std::array<std::string, 3> SplitAt(const std::string& path, absl::FunctionRef<bool(const std::string&)> is_wanted) {
  for (const std::string_view key : absl::StrSplit(path, '/')) {
    const auto begin = static_cast<size_t>(key.data() - path.data());
    if (is_wanted(std::string(key)))
      return {path.substr(0, begin), std::string(key), path.substr(std::min(begin + key.size() + 1, path.size()))};
  }
  return {path, "", ""};
}

// NNX has each array in a box.
std::string Unboxed(const std::string& path) { return std::string(absl::StripSuffix(path, "/value")); }
std::string LastKey(const std::string& path) { return path.substr(path.rfind('/') + 1); }

// The user's chain, as `convert --to optax` prints it; or one call, as in adamw:learning_rate=1e-3.
Json ChainOfOption(const Json& given) {
  if (TextMember(given, "dialect") == "optax") return Member(given, "chain");
  if (given.is_array()) return given;
  Json call = given.is_string() ? ParseCall(given.get<std::string>()) : given;
  if (!call.contains("name"))
    Refuse(Invalid("--optimizer must be in Optax's format here. `onnx-resume convert FILE --to optax` gives those."));
  call["name"] = absl::StrCat("optax.", absl::StripPrefix(TextMember(call, "name"), "optax."));
  return Json::array({call});
}

class TreeReader {
 public:
  TreeReader(const std::vector<TreeLeaf>& leaves, Assembly& assembly) : a_(assembly), run_(assembly.run) {
    std::set<std::string> unused(a_.options.ignore_keys.begin(), a_.options.ignore_keys.end());
    for (const TreeLeaf& leaf : leaves) {
      const auto is_left_out = [&](const std::string& key) {
        if (!(leaf.path + "/").starts_with(key + "/")) return false;
        unused.erase(key);
        return true;
      };
      if (std::ranges::count_if(a_.options.ignore_keys, is_left_out) == 0) Sort(leaf);
    }
    if (!unused.empty()) Refuse(Invalid("--ignore-key '", *unused.begin(), "' is not a key of the checkpoint."));
  }

  void Read() {
    run_.source = {.framework = "optax"};
    a_.needs_graph = false;
    TakeWeights();
    if (state_roots_.empty()) {
      a_.lacks_optimizer =
          "it has no `opt_state`, so it holds only weights, or is from flax.optim. Save the whole TrainState; or start "
          "a new optimizer with --fresh-optimizer --optimizer NAME.";
    }
    if (state_roots_.empty() || a_.options.weights_only || a_.options.replaces_optimizer()) return;
    TakeOptimizer();
  }

 private:
  void Sort(const TreeLeaf& leaf) {
    const auto [above, key, within] = SplitAt(leaf.path, IsStateKey);
    if (key.empty()) {
      if (leaf.value && others_.emplace(leaf.path, *leaf.value).second) order_.push_back(leaf.path);
      return;
    }
    state_roots_.insert(above + key);
    const auto [link, field, weight] = SplitAt(within, IsField);
    has_mask_ |= absl::StrContains(link, "inner_state") && !leaf.value;
    if (!leaf.value) return;
    if (!field.empty() && !absl::StrContains(link, "hyperparams/")) {
      is_plain_ &= fields_[field].emplace(weight, *leaf.value).second && !absl::StrContains(link, "inner_states");
    } else if (LastKey(Unboxed(within)) == "count" && leaf.value->count() == 1) {
      counts_.insert(leaf.value->ToInts()[0]);
    } else if (absl::StrContains(within, "hyperparams/") && leaf.value->count() == 1) {
      injected_[LastKey(Unboxed(within))] = leaf.value->Item();
    } else {
      unknown_.push_back(leaf.path);
    }
  }

  // The prefixes under which the tree has all that a field mirrors; without fields, those with a usual name.
  std::set<std::string> Mirrors() const {
    std::set<std::string> prefixes;
    if (fields_.empty()) {
      const auto is_usual = [](const std::string& key) { return key.ends_with("params") || key.ends_with("model"); };
      for (const auto& [path, tensor] : others_) {
        if (const auto parts = SplitAt(path, is_usual); !parts[1].empty()) prefixes.insert(parts[0] + parts[1] + "/");
      }
      return prefixes.empty() ? std::set<std::string>{""} : prefixes;
    }
    const std::map<std::string, Tensor>& field = fields_.begin()->second;
    for (const auto& [path, tensor] : others_) {
      const std::string first = field.begin()->first;
      if (!("/" + path).ends_with("/" + first)) continue;
      const std::string prefix = path.substr(0, path.size() - first.size());
      if (std::ranges::all_of(field, [&](const auto& each) { return others_.contains(prefix + each.first); }))
        prefixes.insert(prefix);
    }
    return prefixes;
  }

  void TakeWeights() {
    if (state_roots_.size() > 1) {
      Refuse(Unsupported("it has several optimizers (", SomeOf({state_roots_.begin(), state_roots_.end()}),
                         "). Leave all but one out with --ignore-key, and their weights too."));
    }
    const std::set<std::string> mirrors = Mirrors();
    Strings trained;
    std::ranges::copy_if(mirrors, std::back_inserter(trained), [](const auto& each) { return !IsSideCopy(each); });
    if (trained.size() != 1) {
      Refuse(Invalid(trained.empty() ? "it lacks the trained weights that its optimizer state belongs to."
                                     : "its weights may be any of " + SomeOf(trained) +
                                           ". Leave the others out with --ignore-key."));
    }
    const bool has_one_average = std::ranges::count_if(mirrors, IsAverage) == 1;
    for (const std::string& path : order_) {
      const Tensor& tensor = others_.at(path);
      const auto mirror = std::ranges::find_if(mirrors, [&](const auto& each) { return path.starts_with(each); });
      const std::string name = mirror == mirrors.end() ? path : path.substr(mirror->size());
      if (LastKey(Unboxed(path)) == "step" && tensor.count() == 1 && !IsFloat(tensor.dtype()))
        step_ = tensor.ToInts()[0];
      if (!IsFloat(tensor.dtype()) || (mirror == mirrors.end() && tensor.shape().empty())) continue;
      if (mirror == mirrors.end() || *mirror == trained[0]) {
        const bool has_state = mirror != mirrors.end() && (fields_.empty() || fields_.begin()->second.contains(name));
        if (has_state) trained_.push_back(run_.parameters.size());
        run_.parameters.push_back({has_state ? name : "model_state/" + name, tensor});
        continue;
      }
      const std::string key = mirror->substr(0, mirror->size() - 1);
      if (!has_one_average || !IsAverage(key)) run_.Ask(QuestionOnSideCopy(key));
      if (!has_one_average || !IsAverage(key)) continue;
      if (!a_.average) a_.average = {key};
      a_.average->tensors[name] = tensor;
    }
    if (trained_.empty()) Refuse(Invalid("it holds no weights. Save the parameters beside the optimizer's state."));
  }

  void TakeOptimizer() {
    if (!is_plain_ || counts_.size() > 1 || !unknown_.empty()) {
      Refuse(Unsupported("its optimizer state is not that of a single optax.chain",
                         unknown_.empty() ? "" : ": it has " + SomeOf(unknown_), ".", kUseTransformation));
    }
    if (a_.options.optimizer.is_null()) {
      Refuse(
          Invalid("Optax's state holds no hyperparameters. Give them with --optimizer, as adamw:learning_rate=1e-3 "
                  "or as the JSON of `convert --to optax`.",
                  kUseTransformation));
    }
    const int64_t count = counts_.empty() ? step_.value_or(0) : *counts_.begin();
    Chain chain{.recipe = ChainOfOption(a_.options.optimizer), .weights = trained_, .count = count};
    chain.no_decay = a_.options.no_decay;
    for (const auto& [field, tensors] : fields_) {
      for (const size_t index : trained_) {
        const auto own = tensors.find(run_.parameters[index].name);
        if (own == tensors.end())
          Refuse(Unsupported("its '", field, "' is only for some weights.", kUseTransformation));
        chain.fields[field].push_back(own->second);
      }
    }
    AddChain(chain, run_);
    run_.step = step_.value_or(count);
    const Group& group = run_.optimizers[0].groups.at(0);
    if (counts_.empty() && !group.rate.schedules.empty())
      Refuse(Invalid("--optimizer has a schedule, but the state has no count, so its learning rate was a number."));
    if (has_mask_ && a_.options.no_decay.empty())
      run_.Ask({"The optimizer has a mask. Which weights did not decay?", "no-decay", {"GLOB"}});
    // The state has the rate of the last update.
    const double rate = ValueAt(group.rate, std::max<int64_t>(count - 1, 0));
    if (injected_.contains("learning_rate") && std::abs(injected_["learning_rate"] - rate) > 1e-4 * rate + 1e-12) {
      Refuse(Invalid("the state has the learning rate ", injected_["learning_rate"], ", where --optimizer gives ", rate,
                     "."));
    }
    run_.Assume("The optimizer is the one that was given. A checkpoint of Optax does not record its settings.");
  }

  Assembly& a_;
  Run& run_;
  std::map<std::string, Tensor> others_;  // All that is no optimizer state.
  Strings order_;
  std::set<std::string> state_roots_;
  std::map<std::string, std::map<std::string, Tensor>> fields_;
  std::set<int64_t> counts_;
  std::map<std::string, double> injected_;
  Strings unknown_;
  bool is_plain_ = true;
  bool has_mask_ = false;
  std::optional<int64_t> step_;
  std::vector<size_t> trained_;
};

Reader ReaderOfTree(std::vector<TreeLeaf> leaves) {
  return [tree = std::move(leaves)](Assembly& assembly) { TreeReader(tree, assembly).Read(); };
}

std::set<fs::path> MsgpackFilesIn(const fs::path& folder) {
  std::set<fs::path> files;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    if (entry.path().extension() == ".msgpack") files.insert(entry);
  }
  return files;
}

bool HasOrbaxFiles(const fs::path& folder, int depth) {
  if (IsFile(folder / "_METADATA") || IsFile(folder / "_CHECKPOINT_METADATA")) return true;
  std::error_code ignored;
  return depth > 0 &&
         std::ranges::any_of(fs::directory_iterator(folder, ignored), [&](const fs::directory_entry& each) {
           return each.is_directory(ignored) && HasOrbaxFiles(each, depth - 1);
         });
}

}  // namespace

bool IsMsgpack(const Input& input) {
  return LooksLikeMsgpack(input.bytes.view()) || !MsgpackFilesIn(input.path).empty();
}

Reader OpenMsgpack(const Input& input, const ExportOptions& /*options*/) {
  if (IsFile(input.path)) return ReaderOfTree(ReadMsgpack(input.bytes));
  std::vector<TreeLeaf> leaves;
  for (const fs::path& file : MsgpackFilesIn(input.path)) {
    for (const TreeLeaf& leaf : At(file.filename().string(), [&] { return ReadMsgpack(Bytes::MapFile(file)); }))
      leaves.push_back({file.stem().string() + "/" + leaf.path, leaf.value});
  }
  return ReaderOfTree(std::move(leaves));
}

// A manager's folder has a folder for each step, and each of those one for each item.
bool IsOrbaxFolder(const Input& input) { return HasOrbaxFiles(input.path, /*depth=*/2); }

Reader OpenOrbaxFolder(const Input& /*input*/, const ExportOptions& /*options*/) {
  Refuse(
      Unsupported("only Orbax itself reads an Orbax folder. Export it in Python, with "
                  "onnx_resume.export(folder, \"run.onnx\", optimizer=transformation)."));
}

Reader OpenRestored(const Input& input, const ExportOptions& /*options*/) {
  std::vector<TreeLeaf> leaves;
  for (const Json& leaf : input.state.at("restored")) {
    leaves.push_back({leaf.at("path"), std::nullopt});
    if (!leaf.at("tensor").is_null()) leaves.back().value = input.TensorAt(leaf["tensor"]);
  }
  return ReaderOfTree(std::move(leaves));
}

}  // namespace onnx_resume::optax
