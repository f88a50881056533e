// What the Python package gathers of a module and its optimizers.
#include "base/folder.h"
#include "converters/containers/archive.h"
#include "converters/torch/aten/saved_program.h"
#include "converters/torch/export.h"

namespace onnx_resume::torch {
namespace {

AtenProgram ProgramIn(const Json& given, const Input& input) {
  AtenProgram program{given};
  for (const auto& [name, index] : given.at("tensors").items()) program.tensors[name] = input.TensorAt(index);
  return program;
}

Traced TracedIn(const Json& given, const Input& input) {
  Traced traced{.name = given.at("name"),
                .function = {},
                .shared = {},
                .scheduled = given.at("scheduled"),
                .places = given.at("places")};
  traced.function = At(traced.name, [&] { return TranslateToFormula(ProgramIn(given.at("program"), input)); });
  for (const auto& [name, index] : given.at("shared").items()) traced.shared[name] = input.TensorAt(index);
  return traced;
}

}  // namespace

Reader OpenLive(const Input& input, const ExportOptions& /*options*/) {
  const Json& state = input.state;
  Checkpoint checkpoint{"torch " + TextMember(state, "version")};
  for (const Json& weight : state.at("weights"))
    checkpoint.weights.push_back({weight.at("names").get<Strings>(), input.TensorAt(weight.at("tensor"))});
  for (const Json& given : state.at("optimizers")) {
    StoredOptimizer& optimizer =
        checkpoint.optimizers.emplace_back("optimizer", given.at("class").get<std::string>(), given.at("groups"));
    for (const Json& scheduler : given.at("schedulers")) optimizer.schedulers.push_back(scheduler);
    if (given.contains("traced")) optimizer.traced = TracedIn(given["traced"], input);
    for (size_t number = 0; const Json& slots : given.at("state")) {
      Slots& own = optimizer.state[absl::StrCat(number++)];
      for (const auto& [name, index] : slots.items()) own[name] = input.TensorAt(index);
    }
  }
  checkpoint.scaler = Member(state, "scaler");
  checkpoint.shows_no_clipping = Member(state, "unclipped") == true;
  checkpoint.is_known_new = Member(state, "is_new") == true;
  if (Member(state, "step").is_number()) checkpoint.batches = state["step"].get<int64_t>();
  return ReaderOf(std::move(checkpoint));
}

std::optional<Model> CapturedGraph(const Input& input, const std::filesystem::path& file) {
  if (const Json& given = Member(input.state, "program"); !given.is_null()) return Translate(ProgramIn(given, input));
  const Bytes bytes = MapIfFile(file);
  if (!LooksLikeZip(bytes.view())) return std::nullopt;
  return At(file.string(), [&] { return Translate(ReadSavedProgram(bytes)); });
}

}  // namespace onnx_resume::torch
