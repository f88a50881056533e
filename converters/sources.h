// The way in: every source is a row of one list.
#pragma once

#include "converters/assemble/assemble.h"

namespace onnx_resume {

struct SourceEntry {
  // The keys of OptionsFromJson that apply. Any other is refused, since its user would believe that it was applied.
  struct Options {
    std::vector<std::string_view> keys;
    std::string_view instead;  // What to do in place of another.
  };

  std::string_view name;
  std::string_view written_by;  // For the manual, which leaves out a row that has none.
  const Options& options;
  bool (*recognizes)(const Input&);
  Reader (*open)(const Input&, const ExportOptions&);
  bool is_live = false;
};

// The first that recognizes an input reads it.
const std::vector<SourceEntry>& Sources();

// The name of the source that would read it, or "".
std::string_view FormatOf(const std::filesystem::path& path);

// A run or any other model.
bool IsOnnxFile(const std::filesystem::path& path);

// With `as_keywords`, messages name the options as Python does.
Exported ExportCheckpoint(const std::filesystem::path& path, const Json& options, bool as_keywords = false);
Exported ExportLive(const Json& state, const std::vector<NamedTensor>& tensors, const Json& options);
// For a run that a host has put together itself.
Exported ExportRun(Run run, const ExportOptions& options);

// As much of a checkpoint as can be read: without the graph if need be, and then without the optimizer.
struct PartialExport {
  Exported exported;
  absl::Status obstacle;            // What ExportCheckpoint would say, apart from its questions.
  absl::Status optimizer_obstacle;  // Why the optimizer is left out.
};
PartialExport ReadPartially(const std::filesystem::path& path, const Json& options);

}  // namespace onnx_resume
