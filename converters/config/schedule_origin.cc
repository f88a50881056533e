#include "converters/config/schedule_origin.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include "base/checksum.h"
#include "optimizers/spec_json.h"

namespace onnx_resume {
namespace {

std::string ArgumentText(const Json& value) {
  if (value.is_null()) return "None";
  if (value.is_boolean()) return value == true ? "True" : "False";
  if (value.is_number_float()) {
    // A fraction that was stored as float32 has only seven digits.
    const double number = value.get<double>();
    return absl::StrFormat("%.*g", std::abs(number) < 1 && number == static_cast<float>(number) ? 7 : 10, number);
  }
  if (!value.is_structured()) return DumpJson(value);
  if (value.contains("name")) return CallText(value);
  std::vector<std::string> items;
  for (const auto& [key, item] : value.items())
    items.push_back((value.is_array() ? "" : key + ": ") + ArgumentText(item));
  return absl::StrCat(value.is_array() ? "[" : "{", absl::StrJoin(items, ", "), value.is_array() ? "]" : "}");
}

std::string FingerprintOf(const Scheduled& scheduled) {
  Json specs = Json::array();
  for (const Spec& spec : scheduled.schedules) specs.push_back(SpecToJson(spec));
  return absl::StrCat(absl::Hex(Xxh3()(DumpJson(specs)), absl::kZeroPad16));
}

}  // namespace

std::string CallText(const Json& call) {
  std::vector<std::string> arguments;
  for (const auto& [key, value] : Member(call, "kwargs").items()) arguments.push_back(key + "=" + ArgumentText(value));
  if (arguments.empty()) return TextMember(call, "name");
  return absl::StrCat(TextMember(call, "name"), "(", absl::StrJoin(arguments, ", "), ")");
}

void NoteOrigin(const Scheduled& scheduled, const ScheduleOrigin& origin, Source& source) {
  if (!scheduled.schedules.empty())
    source.schedules[FingerprintOf(scheduled)] = {{"call", origin.call}, {"known_from", origin.known_from}};
}

std::optional<ScheduleOrigin> NotedOrigin(const Scheduled& scheduled, const Source& source) {
  const Json& note = Member(source.schedules, FingerprintOf(scheduled));
  if (!Member(note, "known_from").is_number_integer()) return std::nullopt;
  return ScheduleOrigin{TextMember(note, "call"), note["known_from"]};
}

}  // namespace onnx_resume
