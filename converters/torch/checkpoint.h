// The parts of a PyTorch checkpoint, found by their structure whatever their keys.
#pragma once

#include <filesystem>
#include <map>

#include "converters/graph/binding.h"
#include "converters/torch/formats/formats.h"
#include "converters/torch/optimizer/library_schedule.h"
#include "optimizers/run.h"

namespace onnx_resume::torch {

// One parameter's state. A plain number, such as an old `step`, is a scalar.
using Slots = std::map<std::string, Tensor>;

// What a live optimizer of a class that we do not know was seen to do.
struct Traced {
  std::string name;
  std::string function;
  StateTensors shared;
  Strings scheduled;  // "beta1" or "momentum", if the function reads that as it reads the learning rate.
  Json places;        // Where the object keeps each tensor. Only the Python package reads them.
};

struct StoredOptimizer {
  std::string key;
  std::string class_name = {};              // Only if the object itself was pickled.
  Json groups = Json::array();              // `params` lists numbers or names.
  std::map<std::string, Slots> state = {};  // By the text of those.
  std::vector<Json> schedulers = {};
  std::optional<Traced> traced = {};
  LibraryScheduler library_scheduler = {};
  std::function<bool(const NamedWeight&)> may_train = {};  // If its library says which weights it may have.
};

// The text of a number or a name in `params`.
std::string IdText(const Json& id);

// What transformers' Trainer writes beside the state.
struct TrainerFiles {
  Json arguments;
  Json state;
  Json model_config;
};

struct Checkpoint {
  std::string written_by = {};
  std::vector<NamedWeight> weights = {};  // Views of the same memory are one weight.
  bool order_is_known = true;
  std::vector<StoredOptimizer> optimizers = {};
  Json scaler = {};
  // The loop's own counts, where they have a usual name.
  std::optional<int64_t> batches = {};
  std::optional<int64_t> epoch = {};
  std::optional<int64_t> steps_per_epoch = {};
  std::optional<TrainerFiles> trainer = {};
  bool is_lightning = false;
  // What a library's conventions or a script's arguments say.
  std::string optimizer_name = {};
  std::optional<double> clip_global_norm = {};  // 0 for none.
  double label_smoothing = 0;
  std::string precision = {};
  bool keeps_model_order = false;  // Each group lists its weights as the model does.
  bool has_copies = false;         // Weights that are equal need not be tied.
  std::optional<SavedAverage> average = {};
  Json loop = {};  // As Source::loop.
  // The key of its weights, if they are only an average of the trained ones.
  std::string only_average = {};
  // What only a live loop can show.
  bool shows_no_clipping = false;
  bool is_known_new = false;
  Strings evidence = {};
  std::vector<OpenQuestion> questions = {};
};

// The entries under `ignored_keys` are left out.
Checkpoint FindParts(const Pickled& root, const Strings& ignored_keys);
Checkpoint ReadCheckpoint(const std::filesystem::path& path, ReadObjects read, const Strings& ignored_keys);

// If the folder is a Trainer's. `arguments` are those of its training_args.bin.
void TakeTrainerFiles(const std::filesystem::path& folder, const Json& arguments, Checkpoint& checkpoint);

}  // namespace onnx_resume::torch
