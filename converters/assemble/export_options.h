#pragma once

#include <filesystem>
#include <optional>

#include "base/json.h"
#include "onnx_ext/model.h"

namespace onnx_resume {

// What a source cannot hold, or holds wrongly. Null and empty mean not given.
struct ExportOptions {
  Json model_config;
  Json loss;
  Json optimizer;
  Strings param_names;
  Strings no_decay;
  std::string keras_backend;
  // Of a Keras loss: {"sample_weight": its number of axes}, or {"class_weight": from classes to their weights}.
  Json weighting;
  std::filesystem::path graph;
  std::optional<Model> graph_in_memory;
  Json schedule;  // {"name": ..., "kwargs": ...}
  std::optional<int64_t> steps_per_epoch;
  std::optional<double> clip_global_norm;  // 0 for none.
  Strings freeze;
  Strings train;
  Strings padding_rows;  // Each is GLOB=ROW.
  Strings ignore_keys;
  std::optional<double> loss_factor;
  std::optional<double> learning_rate;
  std::optional<double> average_decay;
  Json feeds;  // For a placeholder's name, the number that the loop feeds, or else its shape.
  // The loop did nothing beyond forward, backward and step, unless another option says so.
  bool plain_loop = false;
  bool fresh_optimizer = false;
  bool no_graph = false;
  // For a description only: the weights, and no optimizer.
  bool weights_only = false;
  // A live loop knows what is frozen, and shows much else that a file does not.
  bool live = false;
  // Messages name the options as Python's keywords.
  bool as_keywords = false;

  bool replaces_optimizer() const { return fresh_optimizer && !optimizer.is_null(); }
};

// The keys are the command's options, with underscores.
ExportOptions OptionsFromJson(const Json& json);
bool IsGiven(const Json& value);
// As its user has written it: `no_graph` or --no-graph.
std::string OptionName(const std::string& key, bool as_keyword);

}  // namespace onnx_resume
