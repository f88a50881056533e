#include "base/json.h"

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

}  // namespace
}  // namespace onnx_resume::testing
