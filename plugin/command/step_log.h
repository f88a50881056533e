#pragma once

#include <absl/functional/function_ref.h>

#include <filesystem>
#include <string>
#include <vector>

namespace onnx_resume::command {

// The CSV file of `train --log`. It has each saved step once, also across stops and kills.
class StepLog {
 public:
  // Keeps the rows up to `step`. But a log that goes beyond a run which was never trained is that of another run.
  // With an empty path, nothing is written. Each of the `metrics` of a validation gets a column.
  StepLog(const std::filesystem::path& path, int64_t step, bool was_trained, const std::vector<std::string>& metrics);

  void Add(int64_t step, double loss, double rate);
  void AddToLast(const std::vector<std::pair<std::string, double>>& metrics);
  void DropLast(int64_t rows);
  // The rows so far belong to the next save.
  void MakeDue();
  // Those rows follow the run, so the log never shows a step that was lost. Meanwhile they wait in a file beside it.
  // Another thread may add and drop later rows while it runs.
  void SaveAfter(absl::FunctionRef<void()> save_run);

 private:
  void Rewrite(const std::string& rows);

  std::filesystem::path path_;
  std::filesystem::path waiting_;
  std::vector<std::string> more_columns_;
  bool has_new_columns_ = false;
  uint64_t kept_bytes_ = 0;
  std::vector<std::string> unsaved_;
  std::string due_;
};

}  // namespace onnx_resume::command
