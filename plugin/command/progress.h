#pragma once

#include <absl/strings/str_format.h>

#include <chrono>
#include <indicators/progress_bar.hpp>
#include <iostream>
#include <utility>

#include "base/platform/system.h"

namespace onnx_resume::command {

// A bar on standard error, if that is a terminal.
class Progress {
 public:
  explicit Progress(int64_t total) : total_(total) {}

  void Show(int64_t done, int64_t step, double loss) {
    const auto now = std::chrono::steady_clock::now();
    if (!on_terminal_ || (done < total_ && now - shown_ < std::chrono::milliseconds(100))) return;
    shown_ = now;
    open_ = done < total_;
    bar_.set_option(indicators::option::PostfixText(absl::StrFormat("step %d  loss %.5g", step, loss)));
    bar_.set_progress(100 * done / total_);
  }

  void EndLine() {
    if (std::exchange(open_, false)) std::cerr << '\n';
  }
  ~Progress() { EndLine(); }

 private:
  int64_t total_;
  bool on_terminal_ = platform::ErrorsGoToTerminal();
  bool open_ = false;
  std::chrono::steady_clock::time_point shown_;
  indicators::ProgressBar bar_{indicators::option::BarWidth(24), indicators::option::ShowPercentage(true),
                               indicators::option::ShowRemainingTime(true), indicators::option::Stream(std::cerr)};
};

}  // namespace onnx_resume::command
