// The fuzz targets on their corpus, and on the same mutations of it in every run. `./dev fuzz` searches further.
#include <catch2/catch_translate_exception.hpp>
#include <filesystem>
#include <set>

#include "base/json.h"
#include "base/refusal.h"
#include "tests/fuzz/targets.h"
#include "tests/support/tensors.h"

namespace onnx_resume::testing {
namespace {

std::string Mutated(std::string input, std::mt19937& random) {
  for (auto edits = 1 + random() % 3; edits > 0 && !input.empty(); --edits) {
    const size_t at = random() % input.size();
    const size_t digit = input.find_first_of("0123456789", at);
    switch (random() % 6) {
      case 0: input[at] = static_cast<char>(input[at] ^ (1 << random() % 8)); break;
      case 1: input[at] = "\x00\x01\x7f\xff"[random() % 4]; break;
      case 2: input.erase(at, 1 + random() % 8); break;
      case 3: input.insert(at, input.substr(random() % input.size(), 1 + random() % 24)); break;
      default:
        if (digit != std::string::npos)
          input.replace(digit, 1, std::array{"0", "-1", "7", "99999999999"}[random() % 4]);
    }
  }
  return input;
}

CATCH_TRANSLATE_EXCEPTION(const Refusal& refusal) { return refusal.status.ToString(); }

TEST_CASE("Every parser takes or refuses each mutation of its corpus") {
  constexpr size_t kMutations = 3000;
  for (const FuzzTarget& target : FuzzTargets()) {
    INFO(target.name);
    const std::filesystem::directory_iterator folder(std::filesystem::path(ONNX_RESUME_CORPUS) / target.name);
    std::vector<std::string> seeds;
    for (const std::filesystem::path& path : std::set<std::filesystem::path>(begin(folder), end(folder))) {
      const std::string input(Bytes::MapFile(path).view());
      const absl::Status status = Fuzz(target, input);
      INFO(path << ": " << status);
      CHECK(!absl::IsInternal(status));
      // The others once made a parser crash.
      if (path.filename().string().starts_with("found-")) continue;
      CHECK(status.ok());
      seeds.push_back(input);
    }
    std::mt19937 random(1);
    size_t refused = 0;
    for (size_t i = 0; i < kMutations; ++i) {
      const absl::Status status = Fuzz(target, Mutated(seeds.at(i % seeds.size()), random));
      if (absl::IsInternal(status)) FAIL_CHECK("mutation " << i << ": " << status);
      refused += !status.ok();
    }
    CHECK(refused > 0);
    CHECK(refused < kMutations);
  }
}

TEST_CASE("An index out of range in a parser is our bug, even if the parser goes on") {
  static constexpr auto kOverrun = [](std::string_view input) { static_cast<void>(input.at(input.size())); };
  CHECK(absl::IsInternal(Fuzz({"stops", kOverrun}, "input")));
  const FuzzTarget goes_on{"goes on", [](std::string_view input) { Attempt([&] { kOverrun(input); }).IgnoreError(); }};
  CHECK(absl::IsInternal(Fuzz(goes_on, "input")));
  CHECK(absl::IsDataLoss(Fuzz({"refuses", [](std::string_view) { RefuseMalformed("cut short"); }}, "input")));
  CHECK(absl::IsInternal(Fuzz({"unforeseen", [](std::string_view) { throw std::runtime_error("?"); }}, "input")));
  CHECK(absl::IsInternal(BlameOurselves(Within("a place", Malformed("a key is missing")))));
  CHECK(absl::IsDataLoss(BlameOurselves(Corrupt("a checksum is wrong"))));
}

}  // namespace
}  // namespace onnx_resume::testing
