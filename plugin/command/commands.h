// The commands, apart from the parsing of their arguments. Results go to standard output, and the rest to standard
// error.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "plugin/outputs/replacing.h"

namespace onnx_resume::command {

inline constexpr std::string_view kForce = "add --force";

struct SourceArguments {
  std::string path;
  Json options = Json::object();  // As they were typed, so some are the names of files.
};

struct ProviderArguments {
  std::string name;
  std::vector<std::string> options;  // Each is KEY=VALUE.
  std::string library;
  std::string runtime;
};

struct TrainArguments {
  std::string run;
  std::string data;
  std::string validation_data;
  int64_t validate_every = 0;
  ProviderArguments provider;
  std::string output;
  std::string log;
  int64_t batch_size = 0;
  std::optional<int64_t> steps;
  std::optional<int64_t> epochs;
  std::optional<int64_t> seed;
  int64_t save_every = 0;
  int threads = 0;
  bool no_shuffle = false;
  std::optional<bool> dropout;
  bool hold_rate = false;
  bool force = false;
};

struct LowerArguments {
  std::string run;
  std::string output;
  std::optional<bool> dropout;
  bool portable = false;
  std::vector<std::string> shapes;
  bool evaluation = false;
};

struct ImportArguments {
  std::string run;
  std::string target;
  std::string output;
  std::string keras_version;
  bool loop_clips = false;
  std::optional<int64_t> steps_per_epoch;
};

struct DiffArguments {
  std::string a;
  std::string b;
  double tolerance = 0;
  bool as_json = false;
};

// Parses the arguments and runs the command. Returns the exit status.
int Main(int argc, char** argv, const std::function<void(const std::string& path)>& load_plugin);

void Export(const SourceArguments& source, const std::string& output, bool force);
void Inspect(const SourceArguments& source, bool as_json, const std::string& page);
// Whether they differ. The options apply to each that is a checkpoint.
bool Diff(const DiffArguments& arguments, const Json& options);
void Check(const std::string& path, bool reseal);
void Lower(const LowerArguments& arguments, bool force);
void Update(const std::string& path, const std::string& state_path, const std::string& output);
// Without weights, all count the same.
void MergeRuns(const std::vector<std::string>& paths, const std::vector<double>& weights, const std::string& output);
void Import(const ImportArguments& arguments);
// The signal that has stopped it early, or 0.
int Train(const TrainArguments& arguments);
void Evaluate(const TrainArguments& arguments, bool as_json);
void Convert(const std::string& config, const std::string& dialect, bool approximate);
// The manual's tables, from the registries.
void Support();

}  // namespace onnx_resume::command
