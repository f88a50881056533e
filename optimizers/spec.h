// A rule, schedule, step or constraint with its settings, and how each kind declares the settings that it has.
#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace onnx_resume {

// A double is a hyperparameter, which a graph holds as an initializer. The other types choose the formula.
using Setting = std::variant<bool, int64_t, double, std::string, std::vector<double>>;

struct DeclaredSetting {
  // What it means that a Spec leaves the setting out: its default, an error, or another formula.
  enum class Absence : uint8_t { kDefault, kRequired, kOptional };

  std::string_view name;
  Setting value;  // The default. Without one, it only gives the type.
  Absence absence = Absence::kDefault;
  std::vector<std::string_view> choices = {};  // Of a text. Empty if any will do.
  // Of a whole number, or of a list's length.
  int64_t least = std::numeric_limits<int64_t>::min();
  int64_t most = std::numeric_limits<int64_t>::max();
};
using DeclaredSettings = std::vector<DeclaredSetting>;

template <typename T = double>
DeclaredSetting Required(std::string_view name) {
  return {name, T{}, DeclaredSetting::Absence::kRequired};
}
template <typename T = double>
DeclaredSetting Optional(std::string_view name) {
  return {name, T{}, DeclaredSetting::Absence::kOptional};
}
// The first choice is the default.
DeclaredSetting OneOf(std::string_view name, std::vector<std::string_view> choices);
DeclaredSetting InRange(DeclaredSetting setting, int64_t least, int64_t most);
DeclaredSettings operator+(DeclaredSettings first, const DeclaredSettings& second);

// Null if the kind is unknown or has no such setting.
const DeclaredSetting* FindDeclared(std::string_view kind, std::string_view key);
// With those that every schedule has. Empty if the kind is unknown.
const DeclaredSettings& SettingsOf(std::string_view kind);

struct Spec {
  std::string kind;
  std::map<std::string, Setting, std::less<>> settings = {};

  // The setting or its default. A key that the kind does not declare, another type, or an absent setting without a
  // default is a bug of ours, and throws std::logic_error.
  bool Flag(std::string_view key) const;
  int64_t Integer(std::string_view key) const;
  double Number(std::string_view key) const;
  const std::string& Text(std::string_view key) const;
  const std::vector<double>& Numbers(std::string_view key) const;

  // These may be asked of any kind, and throw only for a key that no kind declares.
  // Whether the Spec itself holds the setting.
  bool Has(std::string_view key) const;
  // The setting or its default, if there is either.
  const Setting* Find(std::string_view key) const;
  bool Is(std::string_view key, const Setting& value) const;
  double NumberOr(std::string_view key, double otherwise) const;

  bool operator==(const Spec&) const = default;
};

// Two Specs mean the same if this makes them equal.
Spec WithDefaults(Spec spec);

// Refuses a setting that is missing, unknown, of another type, or not among the declared choices or range.
void ValidateSettings(const Spec& spec);
void ValidateSetting(const std::string& kind, const std::string& key, const Setting& value);

}  // namespace onnx_resume
