#include "converters/config/config.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/limits.h"

namespace onnx_resume {
namespace {

bool IsWhole(const Json& json) {
  return json.is_number() && std::abs(json.get<double>()) < 0x1p53 &&
         json.get<double>() == std::floor(json.get<double>());
}

std::string Excerpt(const Json& json) {
  constexpr size_t kLongest = 80;
  const std::string text = json.is_number_float() ? absl::StrCat(json.get<double>()) : DumpJson(json);
  return text.size() > kLongest ? text.substr(0, kLongest) + "..." : text;
}

void Flatten(const Json& json, std::vector<double>& numbers) {
  if (!json.is_array()) return numbers.push_back(json.is_boolean() ? json.get<bool>() : json.get<double>());
  for (const Json& item : json) Flatten(item, numbers);
}

}  // namespace

Config::Config(Json json) : json_(json.is_null() ? Json::object() : std::move(json)) {
  if (!json_.is_object()) Refuse(Invalid("its config is ", Excerpt(json_), ", not an object"));
}

void Config::RefuseValue(std::string_view key, std::string_view expected) const {
  if (!Has(key)) Refuse(Invalid("'", key, "' is missing. It must be ", expected, "."));
  Refuse(Invalid("'", key, "' is ", Excerpt(Member(json_, key)), ", but must be ", expected, "."));
}

const Json& Config::Get(std::string_view key) {
  read_.emplace(key);
  return Member(json_, key);
}

void Config::Rename(const std::string& from, const std::string& to) {
  if (Has(from)) Set(to, Get(from));
}

double Config::Number(std::string_view key, std::optional<double> fallback) {
  const Json& value = Get(key);
  if (value.is_null() && fallback) return *fallback;
  if (!value.is_number() || !std::isfinite(value.get<double>())) RefuseValue(key, "a finite number");
  return value.get<double>();
}

int64_t Config::Int(std::string_view key, std::optional<int64_t> fallback) {
  const Json& value = Get(key);
  // There, None is no default but means all axes.
  if (value.is_null() && fallback && !(key == "axis" && Mentions(key))) return *fallback;
  if (!IsWhole(value)) RefuseValue(key, "a whole number");
  return value.get<int64_t>();
}

int64_t Config::Count(std::string_view key, std::optional<int64_t> fallback) {
  const int64_t count = Int(key, fallback);
  if (count < 1) RefuseValue(key, "1 or more");
  return count;
}

bool Config::Flag(std::string_view key, bool fallback) {
  const Json& value = Get(key);
  if (value.is_null()) return fallback;
  if (value.is_number()) return value != 0;
  if (!value.is_boolean()) RefuseValue(key, "true or false");
  return value.get<bool>();
}

std::string Config::Text(std::string_view key, const std::string& fallback) {
  const Json& value = Get(key);
  if (value.is_null()) return fallback;
  if (!value.is_string()) RefuseValue(key, "a string");
  return value.get<std::string>();
}

std::string Config::Choice(std::string_view key, std::initializer_list<std::string_view> choices) {
  std::string text = Text(key, std::string(*choices.begin()));
  if (std::ranges::count(choices, text) == 0) RefuseValue(key, "one of " + absl::StrJoin(choices, ", "));
  return text;
}

Ints Config::IntList(std::string_view key, const Ints& fallback, size_t length) {
  const Json& value = Get(key);
  if (value.is_null()) return fallback;
  if (IsWhole(value)) return Ints(length, value.get<int64_t>());
  if (!value.is_array() || !std::ranges::all_of(value, IsWhole)) RefuseValue(key, "a list of whole numbers");
  return value.get<Ints>();
}

Ints Config::Axes(int64_t rank) {
  Ints all(rank);
  std::iota(all.begin(), all.end(), 0);
  return IntList("axis", Mentions("axis") ? all : Ints{-1});
}

std::vector<double> Config::Numbers(std::string_view key) {
  const Json& value = Get(key);
  if (!value.is_array() || !std::ranges::all_of(value, &Json::is_number)) RefuseValue(key, "a list of numbers");
  return value.get<std::vector<double>>();
}

std::vector<std::string> Config::Texts(std::string_view key) {
  const Json& value = Get(key);
  if (value.is_null()) return {};
  if (value.is_string()) return {value.get<std::string>()};
  if (!value.is_array() || !std::ranges::all_of(value, &Json::is_string)) RefuseValue(key, "a list of strings");
  return value.get<std::vector<std::string>>();
}

void Config::Ignore(std::initializer_list<std::string_view> keys) {
  for (const std::string_view key : keys) read_.emplace(key);
}

void Config::RequireOff(std::initializer_list<std::string_view> keys) {
  for (const std::string_view key : keys) {
    const Json& value = Get(key);
    if (value.empty() || value == false || value == 0) continue;
    Refuse(Unsupported("'", key, "' is ", Excerpt(value), ", which cannot be resumed exactly."));
  }
}

void Config::Finish() {
  std::vector<std::string> unread;
  for (const auto& [key, value] : json_.items()) {
    if (value.is_null() || read_.contains(key) || key.ends_with("_initializer")) continue;
    unread.push_back(absl::StrCat("'", key, "' (", Excerpt(value), ")"));
  }
  if (unread.empty()) return;
  Refuse(Unsupported("the setting ", absl::StrJoin(unread, ", "), " is unknown, and might change training."));
}

int64_t WholeSteps(double steps) {
  if (!(std::abs(steps) <= static_cast<double>(limits::kCount)))
    Refuse(Invalid("a schedule counts ", steps, " steps, and the limit is ", limits::kCount, "."));
  return static_cast<int64_t>(std::floor(steps));
}

Tensor TensorFromJson(const Json& json, DType dtype) {
  Shape shape;
  for (const Json* level = &json; level->is_array(); level = &level->front()) {
    shape.push_back(std::ssize(*level));
    if (level->empty()) break;
  }
  std::vector<double> numbers;
  Flatten(json, numbers);
  if (std::ssize(numbers) != ElementCount(shape))
    Refuse(Invalid("the lists of the constant ", Excerpt(json), " differ in length"));
  return Tensor::FromDoubles(dtype, shape, numbers);
}

}  // namespace onnx_resume
