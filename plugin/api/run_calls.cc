// Reading, changing and writing runs, and the answers that those calls give.
#include "base/folder.h"
#include "converters/convert.h"
#include "onnx_ext/lower/portable.h"
#include "onnx_ext/proto/onnx_tools.h"
#include "onnx_ext/run/checksums.h"
#include "onnx_ext/run/merge.h"
#include "onnx_ext/run/proof_record.h"
#include "onnx_ext/run/run_file.h"
#include "onnx_ext/run/state.h"
#include "plugin/api/handles.h"
#include "plugin/api/parts.h"
#include "plugin/api/settings.h"
#include "plugin/api/tensors.h"
#include "plugin/outputs/lowered.h"
#include "plugin/outputs/replacing.h"
#include "plugin/trainer/initialization.h"

using namespace onnx_resume;  // NOLINT(google-build-using-namespace)

namespace {

Tensor TensorNamed(const OnnxResumeRun& run, const std::string& name) {
  const auto initializers = InitializersOf(run.model);
  const auto stored = run.run.stored_names.find(name);
  const auto found = initializers.find(stored == run.run.stored_names.end() ? name : stored->second);
  if (found == initializers.end())
    Refuse(Invalid("the run has no tensor '", name, "'. onnx_resume_run_describe lists them."));
  return *found->second;
}

const OnnxResumeDescription& DescriptionOf(const OnnxResumeRun& run) {
  const std::scoped_lock lock(run.describing);
  if (!run.description) run.description = std::make_unique<Description>(run.model, run.run);
  return run.description->root();
}

LoweredRun Lowered(Model model, int dropout, LoweringChoices choices = {}) {
  InitializeIfNew(model);
  choices.dropout = WantsDropout(model, dropout);
  return LowerRun(std::move(model), choices);
}

}  // namespace

extern "C" {

OnnxResumeStatus onnx_resume_run_load(const char* path, OnnxResumeRun** run) {
  return Guarded([&] { Give(LoadVerified(TextAt(path)), run); });
}

OnnxResumeStatus onnx_resume_run_from_bytes(const void* bytes, size_t size, OnnxResumeRun** run) {
  return Guarded([&] {
    Model model = ParseModel({&Required(static_cast<const char*>(bytes)), size});
    VerifyChecksums(model);
    Give(std::move(model), run);
  });
}

OnnxResumeStatus onnx_resume_run_from_parts(const OnnxResumeTensor* parts, size_t count, OnnxResumeRun** run) {
  return Guarded([&] { Give(FromParts(Borrow(parts, count)), run); });
}

OnnxResumeStatus onnx_resume_run_update(const OnnxResumeRun* run, const OnnxResumeTensor* state, size_t count,
                                        OnnxResumeRun** updated) {
  return Guarded([&] { Give(WithOwnMemory(WithState(Required(run).model, Borrow(state, count))), updated); });
}

OnnxResumeStatus onnx_resume_run_merge(const OnnxResumeRun* const* runs, const double* weights, size_t count,
                                       OnnxResumeRun** merged) {
  return Guarded([&] {
    std::vector<Branch> branches(count);
    for (size_t i = 0; i < count; ++i)
      branches[i] = {absl::StrCat("run ", i), Required((&Required(runs))[i]).model, weights ? weights[i] : 1};
    Model model = Merge(std::move(branches));
    for (const auto& [name, tensor] : InitializersOf(model)) *tensor = tensor->Owned().InMemory();
    Give(std::move(model), merged);
  });
}

OnnxResumeStatus onnx_resume_run_adapt(const OnnxResumeRun* run, const OnnxResumeSpec* implemented, size_t count,
                                       OnnxResumeRun** adapted) {
  return Guarded([&] {
    std::vector<Capability> capabilities;
    for (const OnnxResumeSpec& spec : ListAt(implemented, count)) capabilities.push_back(CapabilityFrom(spec));
    Give(InFormsOfHost(Required(run).model, capabilities), adapted);
  });
}

OnnxResumeStatus onnx_resume_run_record_proof(const OnnxResumeRun* run, const char* proof, OnnxResumeRun** proved) {
  return Guarded([&] {
    OnnxResumeRun*& result = Required(proved);
    Model model = WithProof(Required(run).model, JsonOrNull(&Required(proof)));
    Run described = DescribeRun(model);
    result = new OnnxResumeRun{std::move(model), std::move(described)};
  });
}

void onnx_resume_run_free(OnnxResumeRun* run) { Free(run); }

OnnxResumeStatus onnx_resume_run_save(const OnnxResumeRun* run, const char* path) {
  return Guarded([&] {
    constexpr std::string_view kForce = "pass force=True (in C, call onnx_resume_run_save_over)";
    RequireSameKind(TextAt(path), OutputKind::kRun, kForce);
    RequireNoProgressLost(path, Required(run).model, run->run.step, kForce);
    if (run->divergence && MapIfFile(path).size() > 0)
      Refuse(Invalid(*run->divergence, " So ", path, " stays as it was. Choose another name, or ", kForce, "."));
    SaveRun(run->model, path);
  });
}

OnnxResumeStatus onnx_resume_run_save_over(const OnnxResumeRun* run, const char* path) {
  return Guarded([&] { SaveRun(Required(run).model, TextAt(path)); });
}

OnnxResumeStatus onnx_resume_run_to_bytes(const OnnxResumeRun* run, OnnxResumeAnswer** answer) {
  return Guarded([&] {
    OnnxResumeAnswer*& result = Required(answer);
    result = new OnnxResumeAnswer{SerializeModel(Sealed(Required(run).model))};
  });
}

OnnxResumeStatus onnx_resume_run_describe(const OnnxResumeRun* run, const OnnxResumeDescription** description) {
  return Guarded([&] {
    const OnnxResumeDescription*& result = Required(description);
    result = &DescriptionOf(Required(run));
  });
}

OnnxResumeStatus onnx_resume_run_value(const OnnxResumeRun* run, const char* group, const char* setting,
                                       int64_t steps_ahead, double* value) {
  return Guarded([&] {
    double& result = Required(value);
    if (!DescriptionOf(Required(run)).optimizers_say_all)
      Refuse(Unsupported("only the run's graph says what a step does. Step it with a trainer, or lower it."));
    result = ValueAhead(run->run, TextOrEmpty(group), TextAt(setting), steps_ahead);
  });
}

OnnxResumeStatus onnx_resume_run_read(const OnnxResumeRun* run, const char* name, DLTensor* destination) {
  return Guarded([&] {
    const Tensor source = TensorNamed(Required(run), TextAt(name));
    At(absl::StrCat("'", name, "'"), [&] { CopyInto(source, Required(destination)); });
  });
}

OnnxResumeStatus onnx_resume_run_view(const OnnxResumeRun* run, const char* name, OnnxResumeAnswer** answer) {
  return Guarded([&] {
    OnnxResumeAnswer*& result = Required(answer);
    const Tensor tensor = TensorNamed(Required(run), TextAt(name)).Owned().InMemory();
    result = new OnnxResumeAnswer{"", {{name, tensor}}};
  });
}

OnnxResumeStatus onnx_resume_run_lower(const OnnxResumeRun* run, int dropout, OnnxResumeAnswer** answer) {
  return Guarded([&] {
    OnnxResumeAnswer*& result = Required(answer);
    LoweredRun lowered = Lowered(Required(run).model, dropout);
    for (NamedTensor& state : lowered.state) state.tensor = state.tensor.Owned();
    result = new OnnxResumeAnswer{SerializeModel(lowered.step), std::move(lowered.state)};
  });
}

OnnxResumeStatus onnx_resume_run_save_lowered(const OnnxResumeRun* run, const char* path, int dropout, int force) {
  return Guarded([&] {
    LoweredRun lowered = Lowered(Required(run).model, dropout);
    if (force == 0) RequireRoomForLowered(lowered, TextAt(path), "pass force=True");
    SaveLowered(std::move(lowered), TextAt(path));
  });
}

OnnxResumeStatus onnx_resume_run_lower_with(const OnnxResumeRun* run, const OnnxResumeLowering* lowering,
                                            OnnxResumeAnswer** answer) {
  return Guarded([&] {
    OnnxResumeAnswer*& result = Required(answer);
    const OnnxResumeLowering& given = Required(lowering);
    if (given.evaluation != 0 && !given.path)
      Refuse(Invalid("the evaluation model is written next to the step. Give a path."));
    LoweringChoices choices{.portable = given.portable != 0, .evaluation = given.evaluation != 0};
    for (const OnnxResumeShape& shape : ListAt(given.shapes, given.shape_count))
      std::ranges::copy(ListAt(shape.sizes, shape.rank), std::back_inserter(choices.shapes[TextAt(shape.name)]));
    LoweredRun lowered = Lowered(Required(run).model, given.dropout, choices);
    const Json report = {{"operators", OperatorsOf(lowered.step)},
                         {"obstacles", choices.portable ? ObstaclesToPortability(lowered.step) : ""}};
    std::vector<NamedTensor> tensors;
    if (given.path) {
      if (given.force == 0) RequireRoomForLowered(lowered, given.path, "pass force=True");
      SaveLowered(std::move(lowered), given.path);
    } else {
      const Bytes step(SerializeModel(lowered.step));
      tensors.push_back({"", Tensor::View(DType::kUint8, {static_cast<int64_t>(step.size())}, step)});
      for (const auto& [name, tensor] : lowered.state) tensors.push_back({name, tensor.Owned()});
    }
    result = new OnnxResumeAnswer{DumpJson(report), std::move(tensors)};
  });
}

OnnxResumeStatus onnx_resume_convert(const char* config, const char* dialect, int approximate,
                                     OnnxResumeAnswer** answer) {
  return Guarded([&] {
    OnnxResumeAnswer*& result = Required(answer);
    std::error_code ignored;
    const bool is_json = TextAt(config).find('{') != std::string::npos && !std::filesystem::exists(config, ignored);
    const Conversion conversion = ConvertConfig(is_json ? JsonOrNull(config) : ReadJsonFile(config), TextAt(dialect),
                                                approximate != 0, "Pass approximate=True");
    result = new OnnxResumeAnswer{DumpJson({{"config", conversion.config}, {"differences", conversion.differences}})};
  });
}

const char* onnx_resume_answer_text(const OnnxResumeAnswer* answer, size_t* size) {
  if (size) *size = answer ? answer->text.size() : 0;
  return answer ? answer->text.c_str() : nullptr;
}

size_t onnx_resume_answer_tensor_count(const OnnxResumeAnswer* answer) { return answer ? answer->tensors.size() : 0; }

const OnnxResumeTensor* onnx_resume_answer_tensor(OnnxResumeAnswer* answer, size_t index) {
  if (index >= onnx_resume_answer_tensor_count(answer)) return nullptr;
  const OnnxResumeTensor* lent = nullptr;
  Guarded([&] {
    const std::scoped_lock lock(answer->lending);
    auto& [name, tensor] = answer->tensors[index];
    if (!answer->lent.contains(index)) {
      tensor = tensor.InMemory();
      auto& [view, strides] = answer->lent[index];
      view = {name.c_str(), Lend(tensor, strides)};
    }
    lent = &answer->lent[index].first;
  });
  return lent;
}

void onnx_resume_answer_free(OnnxResumeAnswer* answer) { Free(answer); }

}  // extern "C"
