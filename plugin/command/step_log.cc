#include "plugin/command/step_log.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_format.h>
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

// The name of a model's output must not break the file.
std::string ColumnFor(std::string metric) {
  std::ranges::replace_if(metric, [](char letter) { return !absl::ascii_isalnum(letter); }, '_');
  return "validation_" + metric;
}

std::string Padded(std::string_view row, size_t more_columns) {
  const auto commas = static_cast<size_t>(std::ranges::count(row, ','));
  return std::string(row).append(std::max(commas, 2 + more_columns) - commas, ',');
}

}  // namespace

StepLog::StepLog(const std::filesystem::path& path, int64_t step, bool was_trained, const Strings& metrics)
    : path_(path), waiting_(path.string() + ".unsaved") {
  if (path.empty()) return;
  const Bytes waiting = MapIfFile(waiting_);
  for (const std::string_view row : absl::StrSplit(waiting.view(), '\n')) {
    if (StepOfRow(row).value_or(INT64_MAX) <= step) unsaved_.emplace_back(row);
  }
  const Bytes log = MapIfFile(path);
  if (!IsOfKind(log, OutputKind::kLog)) {
    kept_bytes_ = 0;
  } else if (unsaved_.empty()) {
    kept_bytes_ = BytesUpTo(step, log.view());
    const std::string_view all = absl::StripTrailingAsciiWhitespace(log.view());
    if (!was_trained && StepOfRow(all.substr(all.rfind('\n') + 1)) != step) kept_bytes_ = 0;
  } else {
    // The kill may have come in the middle of a row.
    const std::string_view whole_rows = log.view().substr(0, log.view().rfind('\n'));
    kept_bytes_ = BytesUpTo(StepOfRow(unsaved_[0]).value_or(step) - 1, whole_rows);
  }
  if (kept_bytes_ > 0) {
    const Strings columns = absl::StrSplit(log.view().substr(0, log.view().find_first_of("\r\n")), ',');
    more_columns_.assign(columns.begin() + 3, columns.end());
  }
  for (const std::string& metric : metrics) {
    if (std::ranges::count(more_columns_, ColumnFor(metric)) > 0) continue;
    more_columns_.push_back(ColumnFor(metric));
    has_new_columns_ = true;
  }
}

void StepLog::Add(int64_t step, double loss, double rate) {
  if (path_.empty()) return;
  unsaved_.push_back(absl::StrFormat("%d,%.9g,%s", step, loss, std::isnan(rate) ? "" : absl::StrFormat("%.9g", rate)));
}

void StepLog::AddToLast(const std::vector<std::pair<std::string, double>>& metrics) {
  for (size_t i = 0; !path_.empty() && i < more_columns_.size(); ++i) {
    const auto metric =
        std::ranges::find(metrics, more_columns_[i], [](const auto& each) { return ColumnFor(each.first); });
    absl::StrAppend(&unsaved_.back(), ",", metric == metrics.end() ? "" : absl::StrFormat("%.9g", metric->second));
  }
}

void StepLog::Rewrite(const std::string& rows) {
  std::string text(kLogHeader);
  for (const std::string& column : more_columns_) absl::StrAppend(&text, ",", column);
  const Bytes log = MapIfFile(path_);
  const std::string_view kept = log.view().substr(0, log.size() < kept_bytes_ ? 0 : kept_bytes_);
  for (const std::string_view row : absl::StrSplit(kept, absl::ByAnyChar("\r\n"), absl::SkipEmpty())) {
    if (row.data() != kept.data()) absl::StrAppend(&text, "\n", Padded(row, more_columns_.size()));
  }
  OutputFile::WriteWhole(path_, absl::StrCat(text, rows, "\n"));
  kept_bytes_ = text.size();
  has_new_columns_ = false;
}

void StepLog::DropLast(int64_t rows) {
  if (!path_.empty()) unsaved_.resize(unsaved_.size() - rows);
}

void StepLog::MakeDue() {
  for (const std::string& row : std::exchange(unsaved_, {}))
    absl::StrAppend(&due_, "\n", Padded(row, more_columns_.size()));
}

void StepLog::SaveAfter(absl::FunctionRef<void()> save_run) {
  if (path_.empty()) return save_run();
  const std::string& rows = due_;
  // The run matters more, so it is saved whatever becomes of its log.
  const absl::Status waits = Catching([&] { OutputFile::WriteWhole(waiting_, rows); });
  save_run();
  if (kept_bytes_ == 0 || has_new_columns_ || !IsFile(path_) || std::filesystem::file_size(path_) < kept_bytes_) {
    Rewrite(rows);
  } else {
    WriteFrom(path_, kept_bytes_, rows + "\n");
  }
  kept_bytes_ += rows.size();
  due_.clear();
  std::error_code ignored;
  std::filesystem::remove(waiting_, ignored);
  OrRefuse(waits);
}

}  // namespace onnx_resume::command
