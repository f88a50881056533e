#include "base/json.h"

#include "base/platform/output_file.h"
#include "base/platform/process.h"
#include "base/python_literal.h"
#include "base/refusal.h"
#include "tests/support/tensors.h"

namespace onnx_resume::testing {
namespace {

TEST_CASE("A key that a file lacks, or a count that no integer holds, is a refusal") {
  const Json json = ParseJson(R"({"small": 3, "huge": 1e300})");
  const auto count = [&](const char* key) { return Attempt([&] { return json[key].get<int64_t>(); }); };
  CHECK(*count("small") == 3);
  CHECK(count("absent").status().message() == "the content is malformed (a key is missing)");
  CHECK(count("huge").status().message() == "the content is malformed (a count is out of range)");
}

TEST_CASE("A config may have a key for each of very many classes") {
  std::string labels;
  for (int i = 0; i < 300'000; ++i) absl::StrAppend(&labels, i == 0 ? "" : ",", "\"", i, "\": \"label\"");
  const auto path = std::filesystem::temp_directory_path() / absl::StrCat("config-", platform::ProcessId(), ".json");
  OutputFile::WriteWhole(path, absl::StrCat(R"({"id2label": {)", labels, R"(}, "limit": [Infinity], "size": 5})"));
  const Json json = ReadTopOfJsonFile(path);
  std::filesystem::remove(path);
  CHECK(Member(json, "id2label").is_null());
  CHECK(json["limit"][0] == INFINITY);
  CHECK(json["size"] == 5);
}

TEST_CASE("A Python literal is read whole, or not at all") {
  CHECK(ParsePythonLiteral(R"({'a': (1, .5,), "b": [True, None], 'c': 'it\'s'})") ==
        ParseJson(R"({"a": [1, 0.5], "b": [true, null], "c": "it's"})"));
  for (const char* text : {"", "(1, 2", "(1 2)", "(,)", "[1)", "1, 2", "{'a'}", "{1: 2}", "'open", "sum", "1.2.3"})
    CHECK(!ParsePythonLiteral(text));
  CHECK(!ParsePythonLiteral(std::string(100'000, '[')));
}

}  // namespace
}  // namespace onnx_resume::testing
