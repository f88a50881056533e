#include "optimizers/support/json.h"

#include <array>
#include <limits>

#include "optimizers/support/bytes.h"
#include "optimizers/support/status.h"

namespace onnx_resume {
namespace {

constexpr int kMaxDepth = 200;

struct PythonNumber {
  std::string_view word;
  double value;
};
constexpr std::array kPythonNumbers = {
    PythonNumber{"NaN", std::numeric_limits<double>::quiet_NaN()},
    PythonNumber{"Infinity", std::numeric_limits<double>::infinity()},
    PythonNumber{"-Infinity", -std::numeric_limits<double>::infinity()},
};

// The parser knows no NaN, so such words pass through it as strings that begin with a null character.
absl::StatusOr<std::string> QuotePythonNumbers(std::string_view text) {
  std::string quoted;
  bool in_string = false;
  int depth = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto* number = std::ranges::find_if(kPythonNumbers, [&](const PythonNumber& known) {
      return !in_string && text.substr(i).starts_with(known.word);
    });
    if (number != kPythonNumbers.end()) {
      absl::StrAppend(&quoted, "\"\\u0000", number->word, "\"");
      i += number->word.size() - 1;
      continue;
    }
    const char letter = text[i];
    quoted += letter;
    if (in_string && letter == '\\' && i + 1 < text.size()) quoted += text[++i];
    if (letter == '"') in_string = !in_string;
    if (in_string) continue;
    if (letter == ']' || letter == '}') --depth;
    if ((letter == '[' || letter == '{') && ++depth > kMaxDepth) {
      return Invalid("the JSON is nested more than ", kMaxDepth, " deep, which no real config is");
    }
  }
  return quoted;
}

void RestorePythonNumbers(Json& json) {
  if (json.is_structured()) {
    for (Json& child : json) RestorePythonNumbers(child);
  } else if (const auto* text = json.get_ptr<const std::string*>(); text && text->starts_with('\0')) {
    const std::string word = text->substr(1);
    for (const PythonNumber& number : kPythonNumbers) {
      if (word == number.word) json = number.value;
    }
  }
}

}  // namespace

absl::StatusOr<Json> ParseJson(std::string_view text) {
  ASSIGN_OR_RETURN(const std::string quoted, QuotePythonNumbers(text));
  try {
    Json json = Json::parse(quoted);
    RestorePythonNumbers(json);
    return json;
  } catch (const Json::exception& error) {
    const std::string_view what = error.what();
    return Corrupt("not valid JSON in UTF-8 (", what.substr(what.find("] ") + 2, 200),
                   "). Write it with json.dump, which uses double quotes, true, false and null.");
  }
}

absl::StatusOr<Json> ReadJsonFile(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const Bytes bytes, Bytes::MapFile(path));
  return Within(path.string(), ParseJson(bytes.view()));
}

std::string DumpJson(const Json& json, int indent) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

const Json& Member(const Json& json, std::string_view key) {
  static const Json absent;
  const auto found = json.find(key);
  return found == json.end() ? absent : *found;
}

std::string TextMember(const Json& json, std::string_view key) {
  const Json& member = Member(json, key);
  return member.is_string() ? member.get<std::string>() : "";
}

}  // namespace onnx_resume
