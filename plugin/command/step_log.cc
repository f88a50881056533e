#include "plugin/command/step_log.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include <cmath>

#include "base/folder.h"
#include "base/platform/output_file.h"
#include "base/text.h"
#include "plugin/outputs/replacing.h"

namespace onnx_resume::command {
namespace {

std::optional<int64_t> StepOfRow(std::string_view row) { return ParseWholeNumber(row.substr(0, row.find(','))); }

// It reads from the end, so a resume does not take longer as the log grows.
size_t BytesUpTo(int64_t step, std::string_view log) {
  while (true) {
    log = absl::StripTrailingAsciiWhitespace(log);
    const size_t start = log.rfind('\n') + 1;
    if (start == 0 || StepOfRow(log.substr(start)).value_or(step) <= step) return log.size();
    log = log.substr(0, start);
  }
}

}  // namespace

StepLog::StepLog(const std::filesystem::path& path, int64_t step, bool was_trained)
    : path_(path), waiting_(path.string() + ".unsaved") {
  if (path.empty()) return;
  const Bytes waiting = MapIfFile(waiting_);
  for (const std::string_view row : absl::StrSplit(waiting.view(), '\n')) {
    if (StepOfRow(row).value_or(INT64_MAX) <= step) unsaved_.emplace_back(row);
  }
  const Bytes log = MapIfFile(path);
  if (!IsOfKind(log, OutputKind::kLog)) return;
  if (unsaved_.empty()) {
    kept_bytes_ = BytesUpTo(step, log.view());
    const std::string_view all = absl::StripTrailingAsciiWhitespace(log.view());
    if (!was_trained && StepOfRow(all.substr(all.rfind('\n') + 1)) != step) kept_bytes_ = 0;
  } else {
    // The kill may have come in the middle of a row.
    const std::string_view whole_rows = log.view().substr(0, log.view().rfind('\n'));
    kept_bytes_ = BytesUpTo(StepOfRow(unsaved_[0]).value_or(step) - 1, whole_rows);
  }
}

void StepLog::Add(int64_t step, double loss, double rate) {
  if (path_.empty()) return;
  unsaved_.push_back(absl::StrFormat("%d,%.9g,%s", step, loss, std::isnan(rate) ? "" : absl::StrFormat("%.9g", rate)));
}

void StepLog::DropLast(int64_t rows) {
  if (!path_.empty()) unsaved_.resize(unsaved_.size() - rows);
}

void StepLog::SaveAfter(absl::FunctionRef<void()> save_run) {
  if (path_.empty()) return save_run();
  const std::string rows = absl::StrCat(unsaved_.empty() ? "" : "\n", absl::StrJoin(unsaved_, "\n"));
  // The run matters more, so it is saved whatever becomes of its log.
  const absl::Status waits = Catching([&] { OutputFile::WriteWhole(waiting_, rows); });
  save_run();
  if (kept_bytes_ == 0 || !IsFile(path_) || std::filesystem::file_size(path_) < kept_bytes_) {
    OutputFile::WriteWhole(path_, absl::StrCat(kLogHeader, rows, "\n"));
    kept_bytes_ = kLogHeader.size();
  } else {
    WriteFrom(path_, kept_bytes_, rows + "\n");
  }
  kept_bytes_ += rows.size();
  unsaved_.clear();
  std::error_code ignored;
  std::filesystem::remove(waiting_, ignored);
  OrRefuse(waits);
}

}  // namespace onnx_resume::command
