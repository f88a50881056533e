// Small languages of the command line.
#pragma once

#include <string>
#include <vector>

#include "base/json.h"

namespace onnx_resume {

// "linear:warmup=5,total=40" as {"name": "linear", "kwargs": {"warmup": 5, "total": 40}}.
// A value is a Python literal, or else text.
Json ParseCall(std::string_view text);

// For a config that a user wrote, so that none of it is passed over. Settings beside a "name" move into its "kwargs",
// and a key that has no place is refused. `is_call` tells {"name": ...} from a dict that has such a key.
Json WithSettingsInPlace(Json given, bool is_call = true);

// The patterns of an option such as --freeze.
class Globs {
 public:
  Globs(std::string option, std::vector<std::string> patterns)
      : option_(std::move(option)), patterns_(std::move(patterns)), used_(patterns_.size()) {}

  bool empty() const { return patterns_.empty(); }
  bool MatchAny(const std::vector<std::string>& names);
  // A pattern that never matched is probably a typing error.
  void RequireAllUsed() const;

 private:
  std::string option_;
  std::vector<std::string> patterns_;
  std::vector<bool> used_;
};

// "a, b, c and 4 more".
std::string SomeOf(const std::vector<std::string>& names);

}  // namespace onnx_resume
