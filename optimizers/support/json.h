#pragma once

#include <absl/status/statusor.h>

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace onnx_resume {

using Json = nlohmann::ordered_json;

// For an object with an entry for each tensor. It sorts its keys, and fills in less than quadratic time.
absl::StatusOr<nlohmann::json> ParseListing(std::string_view text);

// Also takes a byte order mark, and NaN and Infinity as Python writes them.
absl::StatusOr<Json> ParseJson(std::string_view text);
absl::StatusOr<Json> ReadJsonFile(const std::filesystem::path& path);

// Strict JSON: a number that is not finite becomes null, and bytes that are not UTF-8 are replaced.
std::string DumpJson(const Json& json, int indent = -1);

// The member, or null if it is absent or `json` is no object.
const Json& Member(const Json& json, std::string_view key);
// The member if it is a string, or else "".
std::string TextMember(const Json& json, std::string_view key);

}  // namespace onnx_resume
