// From a checkpoint on disk to a Run and its Network.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "base/json.h"
#include "onnx_ext/run/network.h"

namespace onnx_resume {

// What a checkpoint cannot hold, or holds wrongly. Null and empty mean not given.
struct ExportOptions {
  Json model_config;
  Json loss;
  Json optimizer;
  std::vector<std::string> param_names;
  std::vector<std::string> no_decay;
  std::string keras_backend;
  std::filesystem::path graph;
  Json schedule;  // {"name": ..., "kwargs": ...}
  std::optional<int64_t> steps_per_epoch;
  std::optional<double> clip_global_norm;  // 0 for none.
  std::vector<std::string> freeze;
  std::vector<std::string> train;
  std::vector<std::string> padding_rows;  // Each is GLOB=ROW.
  std::vector<std::string> ignore_keys;
  std::optional<double> loss_factor;
  // The loop did nothing beyond forward, backward and step, unless another option says so.
  bool plain_loop = false;
  bool fresh_optimizer = false;
  bool no_graph = false;
  // For a description only: the weights, and no optimizer.
  bool weights_only = false;
  // A live loop knows what is frozen, its graph is mended already, and an output that is the loss is not served.
  bool live = false;
  // Questions name their options as Python's keywords.
  bool as_keywords = false;
};

struct Exported {
  Run run;
  std::unique_ptr<Network> network;
  bool omits_optimizer = false;  // The file has one, and `weights_only` has left it out.
  // For each of a live Keras model's weights among the parameters, the index of its tensor.
  std::vector<size_t> origins;
};

// The run file's content. Nothing is returned that could not be trained.
Model TrainableModel(const Run& run, std::unique_ptr<Network> network);
Model TrainableModel(Exported exported);

bool IsOnnxFile(const std::filesystem::path& path);

// An ONNX model without training_info gets a new run.
Exported ExportCheckpoint(const std::filesystem::path& path, const ExportOptions& options);

}  // namespace onnx_resume
