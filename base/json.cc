#include "base/json.h"

#include <array>
#include <limits>

#include "base/bytes.h"
#include "base/limits.h"
#include "base/refusal.h"
#include "base/text.h"

namespace onnx_resume {
namespace {

struct PythonNumber {
  std::string_view word;
  double value;
};
constexpr std::array kPythonNumbers = {
    PythonNumber{"NaN", std::numeric_limits<double>::quiet_NaN()},
    PythonNumber{"Infinity", std::numeric_limits<double>::infinity()},
    PythonNumber{"-Infinity", -std::numeric_limits<double>::infinity()},
};

// Checks the limits, and finds the numbers that only Python writes.
std::map<size_t, std::string_view> Scan(std::string_view text, size_t most_keys) {
  const auto past = [](auto... limit) { return Invalid("the JSON ", limit..., ", which no real one does."); };
  if (text.size() > limits::kJsonBytes) Refuse(past("has more than ", limits::kJsonBytes, " bytes"));
  std::map<size_t, std::string_view> numbers;
  std::vector<size_t> keys = {0};
  size_t values = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    switch (text[i]) {
      case '"':
        while (++i < text.size() && text[i] != '"') i += text[i] == '\\';
        break;
      case '[':
      case '{':
        keys.push_back(0);
        if (keys.size() > limits::kJsonDepth + 1) Refuse(past("is nested more than ", limits::kJsonDepth, " deep"));
        [[fallthrough]];
      case ',':
        if (++values > limits::kJsonValues) Refuse(past("has more than ", limits::kJsonValues, " values"));
        break;
      case ']':
      case '}':
        if (keys.size() > 1) keys.pop_back();
        break;
      case ':':
        if (++keys.back() > most_keys) Refuse(past("has an object with more than ", most_keys, " keys"));
        break;
      case 'N':
      case 'I':
      case '-':
        for (const auto& [word, value] : kPythonNumbers) {
          if (!text.substr(i).starts_with(word) || numbers.size() > values) continue;
          numbers[i] = word;
          i += word.size() - 1;
        }
        break;
      default: break;
    }
  }
  return numbers;
}

template <typename Result>
Result Parse(std::string_view text, const typename Result::parser_callback_t& keeps = nullptr) {
  try {
    return Result::parse(text, keeps);
  } catch (const Json::exception& error) {
    const std::string_view what = error.what();
    Refuse(Corrupt("not valid JSON in UTF-8 (", what.substr(what.find("] ") + 2, 200),
                   "). Write it with json.dump, which uses double quotes, true, false and null."));
  }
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

Json ParseWithPythonNumbers(std::string_view text, size_t most_keys, const Json::parser_callback_t& keeps = nullptr) {
  const auto numbers = Scan(text, most_keys);
  if (numbers.empty()) return Parse<Json>(text, keeps);
  // The parser knows no NaN, so such words pass through it as strings that begin with a null character.
  std::string quoted;
  size_t done = 0;
  for (const auto& [position, word] : numbers) {
    absl::StrAppend(&quoted, text.substr(done, position - done), "\"\\u0000", word, "\"");
    done = position + word.size();
  }
  Json json = Parse<Json>(absl::StrCat(quoted, text.substr(done)), keeps);
  RestorePythonNumbers(json);
  return json;
}

}  // namespace

nlohmann::json ParseListing(std::string_view text) {
  Scan(text, limits::kEntries);
  return Parse<nlohmann::json>(text);
}

Json ParseJson(std::string_view text) { return ParseWithPythonNumbers(text, limits::kJsonKeys); }

Json ReadJsonFile(const std::filesystem::path& path) {
  const Bytes bytes = Bytes::MapFile(path);
  return At(path.string(), [&] { return ParseJson(Utf8Text(bytes.view())); });
}

Json ReadTopOfJsonFile(const std::filesystem::path& path) {
  size_t members = 0;
  const auto keeps = [&](int depth, Json::parse_event_t event, const Json& /*parsed*/) {
    if (event == Json::parse_event_t::key && depth == 1 && ++members > limits::kJsonKeys)
      Refuse(Invalid("the JSON has more than ", limits::kJsonKeys, " keys, which no real one does."));
    return depth == 0 || event != Json::parse_event_t::object_start;
  };
  const Bytes bytes = Bytes::MapFile(path);
  Json json = At(path.string(), [&] { return ParseWithPythonNumbers(Utf8Text(bytes.view()), SIZE_MAX, keeps); });
  for (Json& member : json) {
    if (member.is_discarded()) member = nullptr;
  }
  return json;
}

std::string DumpJson(const Json& json, int indent) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

Json WithoutInfinities(Json json) {
  if (json.is_number_float() && !std::isfinite(json.get<double>()))
    return {{kFloatTag, absl::StrCat(json.get<double>())}};
  if (!json.is_structured()) return json;
  for (Json& child : json) child = WithoutInfinities(std::move(child));
  return json;
}

const Json& Member(const Json& json, std::string_view key) {
  static const Json absent;
  const auto found = json.find(key);
  return found == json.end() ? absent : *found;
}

void RefuseMalformed(std::string_view cause) { Refuse(Malformed(cause)); }

std::string TextMember(const Json& json, std::string_view key) {
  const Json& member = Member(json, key);
  return member.is_string() ? member.get<std::string>() : "";
}

}  // namespace onnx_resume
