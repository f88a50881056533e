#pragma once

#include <initializer_list>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/json.h"
#include "base/refusal.h"
#include "base/registry.h"
#include "base/tensor.h"

namespace onnx_resume {

// The keyword arguments of a layer, a loss or an optimizer. It remembers which keys were read, so that Finish can
// refuse the rest: a setting that nobody understood might change training.
// A key whose value is null counts as absent.
class Config {
 public:
  explicit Config(Json json);

  bool Has(std::string_view key) const { return !Member(json_, key).is_null(); }
  // Even as null.
  bool Mentions(std::string_view key) const { return json_.contains(key); }
  bool WasRead(std::string_view key) const { return read_.contains(key); }
  const Json& Get(std::string_view key);
  void Set(const std::string& key, Json value) { json_[key] = std::move(value); }
  // Gives the key `from` its newer name.
  void Rename(const std::string& from, const std::string& to);

  double Number(std::string_view key, std::optional<double> fallback = {});
  int64_t Int(std::string_view key, std::optional<int64_t> fallback = {});
  // At least 1.
  int64_t Count(std::string_view key, std::optional<int64_t> fallback = {});
  bool Flag(std::string_view key, bool fallback = false);
  std::string Text(std::string_view key, const std::string& fallback = {});
  // The first choice is the default.
  std::string Choice(std::string_view key, std::initializer_list<std::string_view> choices);
  // A list; or one number, repeated `length` times.
  Ints IntList(std::string_view key, const Ints& fallback, size_t length = 1);
  // The key `axis`: the last one by default, and all of them if it is null.
  Ints Axes(int64_t rank);
  std::vector<double> Numbers(std::string_view key);
  std::vector<std::string> Texts(std::string_view key);

  // For keys that cannot change training.
  void Ignore(std::initializer_list<std::string_view> keys);
  // For features that we cannot continue, if they are switched on.
  void RequireOff(std::initializer_list<std::string_view> keys);
  void Finish();

 private:
  [[noreturn]] void RefuseValue(std::string_view key, std::string_view expected) const;

  Json json_;
  std::set<std::string, std::less<>> read_;
};

// Rounds a number of steps down, and refuses one that no run could reach.
int64_t WholeSteps(double steps);

// The shape and the numbers of a scalar or of nested lists.
Tensor TensorFromJson(const Json& json, DType dtype);

}  // namespace onnx_resume
