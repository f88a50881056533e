#pragma once

#include <cmath>
#include <concepts>
#include <filesystem>
#include <limits>
#include <string>
#include <string_view>

// Without this, a key that a constant object lacks is undefined behaviour, and the keys come from files.
namespace onnx_resume {
[[noreturn]] void RefuseMalformed(std::string_view cause);
}  // namespace onnx_resume
#define JSON_ASSERT(holds) ((holds) ? void() : ::onnx_resume::RefuseMalformed("a key is missing"))
#include <nlohmann/json.hpp>

// The library casts any number to the integer that is asked for, which is undefined for one that is too large.
template <std::integral Integer>
  requires(!std::same_as<Integer, bool>)
struct nlohmann::adl_serializer<Integer, void> {
  // NOLINTBEGIN(readability-identifier-naming): the library calls these.
  static void to_json(auto& json, Integer value) { nlohmann::to_json(json, value); }
  static void from_json(const auto& json, Integer& value) {
    using Limits = std::numeric_limits<Integer>;
    if (json.is_number_float()) {
      const double number = json.template get<double>();
      if (!(number >= static_cast<double>(Limits::min()) && number < std::ldexp(1, Limits::digits)))
        onnx_resume::RefuseMalformed("a count is out of range");
    }
    nlohmann::from_json(json, value);
  }
  // NOLINTEND(readability-identifier-naming)
};

namespace onnx_resume {

using Json = nlohmann::ordered_json;

// For an object with an entry for each tensor. It sorts its keys, and fills in less than quadratic time.
nlohmann::json ParseListing(std::string_view text);

// Also takes a byte order mark, and NaN and Infinity as Python writes them.
Json ParseJson(std::string_view text);
Json ReadJsonFile(const std::filesystem::path& path);
// Without the objects inside, which may have a key for each class of a classifier.
Json ReadTopOfJsonFile(const std::filesystem::path& path);

// Strict JSON: a number that is not finite becomes null, and bytes that are not UTF-8 are replaced.
std::string DumpJson(const Json& json, int indent = -1);

// {"__float__": "inf"} stands for a number that JSON lacks.
inline constexpr const char* kFloatTag = "__float__";
Json WithoutInfinities(Json json);

// The member, or null if it is absent or `json` is no object.
const Json& Member(const Json& json, std::string_view key);
// The member if it is a string, or else "".
std::string TextMember(const Json& json, std::string_view key);

}  // namespace onnx_resume
