// The calls that read or write a framework's checkpoints and live state, and the command.
#include "base/platform/system.h"
#include "converters/assemble/revise.h"
#include "converters/sources.h"
#include "converters/torch/optimizer/edits.h"
#include "onnx_ext/run/adopt.h"
#include "plugin/api/full/questions.h"
#include "plugin/api/handles.h"
#include "plugin/api/tensors.h"
#include "plugin/command/commands.h"

using namespace onnx_resume;  // NOLINT(google-build-using-namespace)

namespace {

void LoadPlugin(const std::string& path) {
  const auto init =
      reinterpret_cast<decltype(&onnx_resume_plugin_init)>(platform::LoadSymbol(path, "onnx_resume_plugin_init"));
  if (!init) Refuse(Invalid(path, " is not a plugin: it does not define onnx_resume_plugin_init."));
  if (init() != ONNX_RESUME_OK) Refuse(Invalid("the plugin ", path, " failed to start: ", onnx_resume_last_error()));
}

Model TrainableModel(Exported exported) { return TrainableModel(exported.run, std::move(exported.network)); }

}  // namespace

extern "C" {

OnnxResumeStatus onnx_resume_run_export(const char* checkpoint, const char* options, OnnxResumeRun** run) {
  return Guarded([&] {
    Model model = TrainableModel(ExportCheckpoint(TextAt(checkpoint), JsonOrNull(options), /*as_keywords=*/true));
    for (const auto& [name, tensor] : InitializersOf(model))
      At(absl::StrCat(checkpoint, ": the tensor '", name, "'"), [&] { return tensor->Verify(); });
    Give(std::move(model), run);
  });
}

OnnxResumeStatus onnx_resume_run_gather(const char* state, const OnnxResumeTensor* tensors, size_t count,
                                        const char* options, OnnxResumeRun** run) {
  return Guarded([&] {
    // No file is read here, so none can be malformed.
    OrRefuse(BlameOurselves(Catching([&] {
      Give(TrainableModel(ExportLive(JsonOrNull(&Required(state)), Borrow(tensors, count), JsonOrNull(options))), run);
    })));
  });
}

OnnxResumeStatus onnx_resume_run_revise(const OnnxResumeRun* run, const OnnxResumeRun* forward, const char* changes,
                                        OnnxResumeRun** revised) {
  return Guarded([&] {
    const Model model = Adopted(Required(run).model);
    Give(Revise(model, forward ? forward->model : model, JsonOrNull(changes), torch::ReviseOptimizers), revised);
  });
}

OnnxResumeStatus onnx_resume_run_ask(const OnnxResumeRun* run, const char* question, const char* arguments,
                                     const OnnxResumeTensor* tensors, size_t count, OnnxResumeAnswer** answer) {
  return Guarded([&] {
    static const OnnxResumeRun none;
    const OnnxResumeRun& subject = run ? *run : none;
    OnnxResumeAnswer*& result = Required(answer);
    std::vector<NamedTensor> returned;
    const Json json =
        Ask(TextAt(question), {subject.model, subject.run, JsonOrNull(arguments), Borrow(tensors, count), returned});
    result = new OnnxResumeAnswer{DumpJson(json), std::move(returned)};
  });
}

OnnxResumeStatus onnx_resume_load_plugin(const char* path) {
  return Guarded([&] { LoadPlugin(TextAt(path)); });
}

int onnx_resume_main(int argc, char** argv) { return command::Main(argc, argv, LoadPlugin); }

}  // extern "C"
