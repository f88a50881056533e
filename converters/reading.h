#pragma once

#include "converters/export.h"

namespace onnx_resume {

// As much of a checkpoint as can be read: without the graph if need be, and then without the optimizer.
struct Reading {
  Exported exported;
  absl::Status obstacle;            // What ExportCheckpoint would say.
  absl::Status optimizer_obstacle;  // Why the optimizer is left out.
};
Reading ReadWhatCanBe(const std::filesystem::path& path, ExportOptions options);

}  // namespace onnx_resume
