// The folders of DeepSpeed's save_checkpoint under ZeRO. Each rank has a part of each flat vector of weights and state.
#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include "base/folder.h"
#include "converters/config/config.h"
#include "converters/containers/computed.h"
#include "converters/torch/export.h"
#include "converters/torch/libraries/libraries.h"

namespace onnx_resume::torch {
namespace {

namespace fs = std::filesystem;

constexpr const char* kCopyAllRanks = " Copy the files of all ranks, from one save.";

std::string FileOfRank(size_t rank, std::string_view kind) {
  return absl::StrCat("zero_pp_rank_", rank, "_mp_rank_00_", kind, "_states.pt");
}

bool HasRanks(const fs::path& folder) {
  std::error_code ignored;
  return std::ranges::any_of(fs::directory_iterator(folder, ignored), [](const fs::directory_entry& entry) {
    const std::string name = entry.path().filename();
    return name.ends_with("_optim_states.pt") && absl::StrContains(name, "zero_pp_rank_");
  });
}

// The folder of one step. Users give that, a file in it, or the folder above, whose `latest` names it.
std::optional<fs::path> FolderOfStep(const fs::path& path) {
  if (path.filename().string().ends_with("_states.pt") && IsFile(path) && HasRanks(fs::absolute(path).parent_path()))
    return fs::absolute(path).parent_path();
  if (HasRanks(path)) return fs::absolute(path / "").parent_path();
  const Bytes latest = MapIfFile(path / "latest");
  const fs::path tag = fs::path(absl::StripAsciiWhitespace(latest.view().substr(0, 255))).filename();
  return !tag.empty() && tag != ".." && HasRanks(path / tag) ? std::optional(path / tag) : std::nullopt;
}

// A flat vector in parts.
class FlatVector {
 public:
  explicit FlatVector(const std::vector<const Pickled*>& parts) {
    for (const Pickled* part : parts) {
      if (!part->tensor || part->tensor->shape().size() != 1)
        Refuse(Corrupt("a rank lacks its part of the weights or of the optimizer state.", kCopyAllRanks));
      parts_.push_back(*part->tensor);
    }
  }

  int64_t size() const {
    int64_t sum = 0;
    for (const Tensor& part : parts_) sum += part.count();
    return sum;
  }

  // In stages 1 and 2 the parts follow each other. In stage 3 each has its share of each weight, at the same offset.
  Tensor Take(const Shape& shape, int64_t offset, bool is_interleaved) const {
    std::vector<Tensor> pieces;
    int64_t missing = ElementCount(shape);
    const int64_t most = is_interleaved ? ShareOf(missing) : missing;
    for (const Tensor& part : parts_) {
      const int64_t begin = std::min(offset, part.count());
      const int64_t end = std::min(begin + std::min(most, missing), part.count());
      pieces.push_back(part.Rows(begin, end));
      missing -= end - begin;
      if (is_interleaved && missing > 0 && end - begin < most) break;
      if (!is_interleaved) offset -= begin;
    }
    return Joined(shape, std::move(pieces));
  }

  int64_t ShareOf(int64_t count) const { return (count + std::ssize(parts_) - 1) / std::ssize(parts_); }

 private:
  std::vector<Tensor> parts_;
};

Shape ShapeIn(const Pickled& size) {
  const Shape shape = (size.is(Pickled::Kind::kCall) ? size.Item(0) : size).Integers();
  double count = 1;
  for (const int64_t extent : shape) count *= static_cast<double>(std::max<int64_t>(extent, 1));
  if (!IsStatic(shape) || count > limits::kTensorElements) Refuse(Corrupt("a weight has an impossible shape."));
  return shape;
}

class ZeroReader {
 public:
  explicit ZeroReader(fs::path folder) : folder_(std::move(folder)) {}

  Checkpoint Read() && {
    OpenRanks();
    config_ = ToJson((*model_)["ds_config"]);
    checkpoint_.written_by = absl::StrCat("DeepSpeed ", (*model_)["ds_version"].text);
    checkpoint_.keeps_model_order = true;
    checkpoint_.batches = (*model_)["global_steps"].integer - (*model_)["skipped_steps"].integer;
    StoredOptimizer& optimizer = checkpoint_.optimizers.emplace_back("optimizer");
    ReadGroups(optimizer);
    ReadWeights();
    ReadSchedule(optimizer);
    ReadLoop();
    return std::move(checkpoint_);
  }

 private:
  const Pickled& Open(const std::string& name) {
    if (!IsFile(folder_ / name)) Refuse(Corrupt(name, " is missing.", kCopyAllRanks));
    return *At(name, [&] { return &ReadTorchSave(Bytes::MapFile(folder_ / name), store_); });
  }

  void OpenRanks() {
    std::string prefix;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder_)) {
      const std::string name = entry.path().filename();
      if (name.starts_with("bf16_zero_pp_rank_")) prefix = "bf16_";
      if (absl::StrContains(name, "mp_rank_01") || name.starts_with("layer_") || name.starts_with("expp_rank")) {
        Refuse(Unsupported("the model is split by tensor, pipeline or expert parallelism (", name,
                           "), and only its code says how the parts fit. Load it on one rank, and export that."));
      }
    }
    ranks_ = {&Open(prefix + FileOfRank(0, "optim"))["optimizer_state_dict"]};
    const Json counts = ToJson((*ranks_[0])["partition_count"]);
    const Json count = counts.is_array() && !counts.empty() ? counts[0] : counts;
    if (!count.is_number_integer() || count < 1) Refuse(Corrupt("it does not say how many ranks wrote it."));
    while (ranks_.size() < count.get<size_t>())
      ranks_.push_back(&Open(prefix + FileOfRank(ranks_.size(), "optim"))["optimizer_state_dict"]);
    is_stage_3_ = !(*ranks_[0])["fp32_flat_groups"].is(Pickled::Kind::kNone);
    model_ = &Open(is_stage_3_ ? FileOfRank(0, "model") : "mp_rank_00_model_states.pt");
  }

  const Pickled& BaseOf(const Pickled& rank) const {
    return rank[is_stage_3_ ? "optimizer_state_dict" : "base_optimizer_state"];
  }

  std::vector<const Pickled*> OfRanks(absl::FunctionRef<const Pickled&(const Pickled&)> pick) const {
    std::vector<const Pickled*> all;
    for (const Pickled* rank : ranks_) all.push_back(&pick(*rank));
    return all;
  }

  const Pickled& StateOf(const Pickled& rank, const Pickled& id) const {
    static const Pickled none;
    for (const auto& [key, slots] : BaseOf(rank)["state"].entries) {
      if (key->integer == id.integer) return *slots;
    }
    return none;
  }

  // DeepSpeed's own Adams have torch's rule.
  Json OptionsOf(const Pickled& group) const {
    Json options = ToJson(group);
    const Json& named = Member(config_, "optimizer");
    const std::string type = absl::AsciiStrToLower(TextMember(named, "type"));
    if (Member(options, "bias_correction") == true) {
      options.erase("bias_correction");
      options["amsgrad"] = false;
    }
    if (options.contains("amsgrad") && (type == "adam" || type == "adamw"))
      options.emplace("decoupled_weight_decay",
                      type == "adamw" || Member(Member(named, "params"), "adam_w_mode") != false);
    if (absl::StrContains(type, "onebit") || absl::StrContains(type, "zeroone"))
      Refuse(Unsupported("its optimizer compresses the gradients, which a run cannot."));
    options.erase("step");
    options["params"] = Json::array();
    return options;
  }

  void ReadGroups(StoredOptimizer& optimizer) {
    size_t flat = 0;
    for (const Pickled* group : BaseOf(*ranks_[0])["param_groups"].items) {
      optimizer.groups.push_back(OptionsOf(*group));
      for (const Pickled* id : (*group)["params"].items) ReadFlatGroup(flat++, *id, (*group)["step"], optimizer);
    }
    if (flat == 0 || flat != (*model_)["param_shapes"].items.size()) {
      Refuse(
          Unsupported("it does not list the optimizer's groups and their weights, as under elastic_checkpoint or "
                      "NVMe offload. Load it, and save it again without those."));
    }
  }

  void ReadFlatGroup(size_t flat, const Pickled& id, const Pickled& group_step, StoredOptimizer& optimizer) {
    const char* key = is_stage_3_ ? "fp32_flat_groups" : "single_partition_of_fp32_groups";
    const FlatVector weights(OfRanks([&](const Pickled& rank) -> const Pickled& { return rank[key].Item(flat); }));
    Slots counts;
    if (group_step.is(Pickled::Kind::kInt)) counts["step"] = Tensor::Scalar(DType::kInt64, ToJson(group_step));
    std::map<std::string, FlatVector> slots;
    const Pickled& state = StateOf(*ranks_[0], id);
    if (state.entries.empty() && !BaseOf(*ranks_[0])["state"].entries.empty())
      Refuse(Unsupported("a part of its optimizer state is not saved, as under a partial offload."));
    for (const auto& [name, value] : state.entries) {
      const auto parts = OfRanks([&](const Pickled& rank) -> const Pickled& { return StateOf(rank, id)[name->text]; });
      if (name->text != "step") {
        slots.emplace(name->text, parts);
        continue;
      }
      if (std::ranges::any_of(parts, [&](const Pickled* each) { return ToJson(*each) != ToJson(*value); }))
        Refuse(Corrupt("the ranks are at different steps.", kCopyAllRanks));
      counts["step"] = Tensor::Scalar(DType::kFloat64, ToJson(*value));
    }
    const Pickled& paddings = (*ranks_[0])["param_alignment_paddings"];
    int64_t offset = 0;
    for (size_t i = 0; const auto& [text, size] : (*model_)["param_shapes"].Item(flat).entries) {
      budget_.Take(text->text);
      const std::string name(text->text);
      const Shape shape = ShapeIn(*size);
      At(name, [&] {
        trained_[name] = weights.Take(shape, offset, is_stage_3_);
        Slots& own = optimizer.state[WithoutWrappers(name)] = slots.empty() ? Slots() : counts;
        for (const auto& [slot, all] : slots) own[slot] = all.Take(shape, offset, is_stage_3_);
      });
      optimizer.groups.back()["params"].push_back(WithoutWrappers(name));
      offset += is_stage_3_ ? weights.ShareOf(ElementCount(shape)) : ElementCount(shape);
      if (!paddings.items.empty()) offset += std::clamp<int64_t>(paddings.Item(flat).Item(i++).integer, 0, 1 << 20);
    }
    const int64_t spare = weights.size() - (is_stage_3_ ? offset * std::ssize(ranks_) : offset);
    if (spare < 0 || spare >= (is_stage_3_ ? 1 : 2 * std::ssize(ranks_)))
      Refuse(Corrupt("the ranks' shards do not add up to the weights.", kCopyAllRanks));
  }

  // Stage 3 leaves only placeholders in the module.
  std::map<std::string, Tensor> FrozenWeights() {
    std::map<std::string, Tensor> frozen;
    const auto& shapes = (*model_)["frozen_param_shapes"].entries;
    std::vector<const Pickled*> fragments;
    for (size_t rank = 0; is_stage_3_ && !shapes.empty() && rank < ranks_.size(); ++rank)
      fragments.push_back(&Open(FileOfRank(rank, "model"))["frozen_param_fragments"]);
    for (size_t i = 0; is_stage_3_ && i < shapes.size(); ++i) {
      std::vector<const Pickled*> parts;
      for (const Pickled* own : fragments) parts.push_back(&(*own)[shapes[i].first->text]);
      frozen[shapes[i].first->KeyText()] = FlatVector(parts).Take(ShapeIn(*shapes[i].second), 0, true);
    }
    return frozen;
  }

  void ReadWeights() {
    std::map<std::string, Tensor> whole = FrozenWeights();
    whole.insert(trained_.begin(), trained_.end());
    const Json shared = budget_.ToJson((*model_)["shared_params"]);
    // A tied weight is listed under one of its names.
    std::map<const void*, std::string> name_at;
    const auto& entries = (*model_)["module"].entries;
    for (const auto& [key, value] : entries) {
      if (value->tensor && value->tensor->count() > 0 && whole.contains(key->KeyText()))
        name_at.emplace(value->tensor->address(), key->KeyText());
    }
    std::map<std::string, size_t> index_of;
    for (const auto& [key, value] : entries) {
      budget_.Take(key->text);
      if (!value->tensor) continue;
      std::string name = key->KeyText();
      if (!whole.contains(name) && shared.contains(name)) name = TextMember(shared, name);
      if (!whole.contains(name) && name_at.contains(value->tensor->address())) name = name_at[value->tensor->address()];
      if (!whole.contains(name) && is_stage_3_ && value->tensor->count() == 0)
        Refuse(Unsupported("this DeepSpeed did not save the frozen weight ", name, ". Save it with a newer one."));
      const auto [entry, is_new] = index_of.try_emplace(name, checkpoint_.weights.size());
      if (is_new) checkpoint_.weights.push_back({{}, whole.contains(name) ? whole[name] : *value->tensor});
      checkpoint_.weights[entry->second].names.push_back(WithoutWrappers(key->text));
    }
    if (checkpoint_.weights.empty()) Refuse(Corrupt("it lists no weights.", kCopyAllRanks));
  }

  // The Trainer and Accelerate keep their own files in the folder above.
  void ReadSchedule(StoredOptimizer& optimizer) {
    const fs::path above = folder_.parent_path();
    const Pickled* state = &(*model_)["lr_scheduler"];
    for (const char* name : {"scheduler.pt", "scheduler.bin"}) {
      if (state->entries.empty() && IsFile(above / name))
        state = At(name, [&] { return &ReadFile(above / name, store_); });
    }
    const Json saved = budget_.ToJson(*state);
    if (saved.contains("last_batch_iteration")) {
      optimizer.library_scheduler =
          DeepSpeedScheduler(Member(config_, "scheduler"), WholeSteps(saved["last_batch_iteration"]) + 1,
                             Member(Member(Member(config_, "optimizer"), "params"), "lr"));
    } else if (saved.contains("last_epoch") || saved.contains("_schedulers")) {
      optimizer.schedulers.push_back(saved);
    } else if (!saved.empty()) {
      optimizer.library_scheduler = DeepSpeedScheduler(nullptr, 0, nullptr);
    }
    const fs::path arguments = above / "training_args.bin";
    TakeTrainerFiles(above, IsFile(arguments) ? ToJson(ReadFile(arguments, store_)) : Json(), checkpoint_);
  }

  void ReadLoop() {
    Json limit = ToJson((*ranks_[0])["clip_grad"]);
    if (!limit.is_number()) limit = Member(config_, "gradient_clipping");
    Ints version;
    for (const std::string_view part : absl::StrSplit((*model_)["ds_version"].text, absl::ByAnyChar(".+"))) {
      if (int64_t number = 0; version.size() < 3 && absl::SimpleAtoi(part, &number)) version.push_back(number);
    }
    // The default went from none to 1 between these two.
    if (limit.is_null() && config_.is_object() && version.size() == 3)
      limit = version <= Ints{0, 19, 0} ? Json(0) : version >= Ints{0, 19, 3} ? Json(1) : Json();
    if (limit.is_number()) checkpoint_.clip_global_norm = limit;
    for (const auto& [key, type] : {std::pair("fp16", "float16"), std::pair("bf16", "bfloat16")}) {
      if (Member(Member(config_, key), "enabled") == true) checkpoint_.precision = absl::StrCat("mixed_", type);
    }
    if (const int64_t steps = (*model_)["global_steps"].integer; steps > 0 && !checkpoint_.trainer) {
      checkpoint_.evidence.push_back(absl::StrCat("A step here is one update of all ranks, so use --batch-size ",
                                                  (*model_)["global_samples"].integer / steps, "."));
    }
  }

  fs::path folder_;
  PickleStore store_;
  CopyBudget budget_;
  std::vector<const Pickled*> ranks_;
  const Pickled* model_ = nullptr;
  bool is_stage_3_ = false;
  Json config_;
  std::map<std::string, Tensor> trained_;
  Checkpoint checkpoint_;
};

}  // namespace

bool IsDeepSpeed(const Input& input) { return FolderOfStep(input.path).has_value(); }

Reader OpenDeepSpeed(const Input& input, const ExportOptions& options) {
  if (!options.ignore_keys.empty()) Refuse(Invalid("--ignore-key does not apply to a DeepSpeed folder."));
  return ReaderOf(ZeroReader(FolderOfStep(input.path).value_or("")).Read());
}

}  // namespace onnx_resume::torch
