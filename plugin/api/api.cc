// The C interface: handles, and the edge at which refusals become codes.

#include <absl/base/no_destructor.h>

#include <map>
#include <mutex>
#include <tuple>

#include "base/folder.h"
#include "base/platform/process.h"
#include "base/platform/system.h"
#include "base/refusal.h"
#include "base/text.h"
#include "converters/assemble/revise.h"
#include "converters/torch/optimizer/edits.h"
#include "onnx_ext/proto/onnx_tools.h"
#include "onnx_ext/run/adopt.h"
#include "onnx_ext/run/checksums.h"
#include "onnx_ext/run/extensions.h"
#include "onnx_ext/run/merge.h"
#include "onnx_ext/run/proof_record.h"
#include "onnx_ext/run/run_file.h"
#include "onnx_ext/run/state.h"
#include "onnx_ext/run/trained.h"
#include "plugin/api/call.h"
#include "plugin/api/host_run.h"
#include "plugin/api/parts.h"
#include "plugin/api/questions.h"
#include "plugin/api/tensors.h"
#include "plugin/command/commands.h"
#include "plugin/outputs/replacing.h"
#include "plugin/trainer/dataset.h"
#include "plugin/trainer/probe.h"
#include "plugin/trainer/trainer.h"

using namespace onnx_resume;  // NOLINT(google-build-using-namespace)

struct OnnxResumeRun {
  Model model;
  Run run;
  std::optional<std::string> divergence = {};  // Of the trainer that it was taken from.
};

struct OnnxResumeBuilder {
  HostRun host;
};

struct OnnxResumeTrainer {
  std::unique_ptr<Trainer> trainer;
  Trainer::Options options;
  std::set<std::string> inputs_with_defaults = InputsWithDefaults(trainer->model());
  int process = platform::ProcessId();
  std::mutex mutex = {};

  // A new one takes over if other defaults are overridden, and in a forked child, which has none of the old threads.
  Trainer& Ready(const std::set<std::string>& fed) {
    const bool is_forked = process != platform::ProcessId();
    if (!is_forked && fed == options.fed) return *trainer;
    Trainer::Options next = options;
    next.fed = fed;
    std::unique_ptr<Trainer> old = std::exchange(trainer, Trainer::Create(trainer->model(), next));
    if (is_forked) std::ignore = old.release();
    options = next;
    process = platform::ProcessId();
    return *trainer;
  }
};

struct OnnxResumeProbe {
  Probe probe;
  int process = platform::ProcessId();
};

struct OnnxResumeAnswer {
  std::string text;
  std::vector<NamedTensor> tensors = {};
  // A tensor with strides is gathered only when someone asks for it.
  std::map<size_t, std::pair<OnnxResumeTensor, Ints>> lent = {};  // With its strides.
  std::mutex lending = {};
};

namespace {

// It outlasts its thread's other objects, since an atexit handler may still call.
thread_local absl::NoDestructor<std::string> last_error;

template <typename Work>
OnnxResumeStatus Guarded(Work work) {
  const absl::Status status = Catching([&] {
    const CallInProgress call;
    work();
  });
  if (status.ok()) return ONNX_RESUME_OK;
  *last_error = PrintableMessage(status.message());
  if (absl::IsInvalidArgument(status)) return ONNX_RESUME_INVALID;
  if (absl::IsCancelled(status)) return ONNX_RESUME_INTERRUPTED;
  return absl::IsDataLoss(status)        ? ONNX_RESUME_CORRUPT
         : absl::IsUnimplemented(status) ? ONNX_RESUME_UNSUPPORTED
         : absl::IsInternal(status)      ? ONNX_RESUME_INTERNAL
                                         : ONNX_RESUME_FAILED;
}

template <typename Handle>
void Free(Handle* handle) {
  Guarded([&] {
    // Its threads do not exist in a forked child, and at exit ONNX Runtime may be gone.
    if constexpr (requires { handle->process; }) {
      if (handle && (handle->process != platform::ProcessId() || IsExiting())) return;
    }
    delete handle;
  });
}

template <typename T>
T& Required(T* pointer) {
  if (!pointer) Refuse(Invalid("an argument is NULL"));
  return *pointer;
}

std::string Text(const char* text) { return &Required(text); }

Strings Texts(const char* const* texts, size_t count) {
  Strings all;
  for (size_t i = 0; i < count; ++i) all.push_back(Text((&Required(texts))[i]));
  return all;
}

Json JsonOrNull(const char* text) { return text ? ParseJson(text) : Json(); }

// JSON, or else a name.
Json NameOrJson(const char* text) {
  return Text(text).starts_with('{') || Text(text).starts_with('[') ? JsonOrNull(text) : Json(text);
}

void Give(Model model, OnnxResumeRun** handle) {
  OnnxResumeRun*& result = Required(handle);
  ValidateTraining(model);
  Run run = DescribeRun(model);
  result = new OnnxResumeRun{std::move(model), std::move(run)};
}

int ThreadsFor(int asked) { return asked > 0 ? asked : platform::CoreCount(); }

void LoadPlugin(const std::string& path) {
  const auto init =
      reinterpret_cast<decltype(&onnx_resume_plugin_init)>(platform::LoadSymbol(path, "onnx_resume_plugin_init"));
  if (!init) Refuse(Invalid(path, " is no plugin: it does not define onnx_resume_plugin_init."));
  if (init() != ONNX_RESUME_OK) Refuse(Invalid("the plugin ", path, " failed to start: ", *last_error));
}

Model TrainableModel(Exported exported) { return TrainableModel(exported.run, std::move(exported.network)); }

Model WithOwnMemory(Model model) {
  for (const auto& [name, tensor] : InitializersOf(model)) *tensor = tensor->Owned();
  return model;
}

}  // namespace

extern "C" {

// The linker sends the destructors of our static objects here, so that a host's atexit handler still finds them.
// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming)
int __wrap___cxa_atexit(void (* /*destroy*/)(void*), void* /*object*/, void* /*library*/) { return 0; }

uint32_t onnx_resume_abi_version() { return ONNX_RESUME_ABI_VERSION; }
const char* onnx_resume_version() { return ONNX_RESUME_VERSION; }
const char* onnx_resume_last_error() { return last_error->c_str(); }

void onnx_resume_interrupt_on_sigint() { platform::InterruptOnCtrlC(); }

OnnxResumeStatus onnx_resume_builder_create(OnnxResumeBuilder** builder) {
  return Guarded([&] { Required(builder) = new OnnxResumeBuilder; });
}

void onnx_resume_builder_free(OnnxResumeBuilder* builder) { Free(builder); }

OnnxResumeStatus onnx_resume_builder_add_parameter(OnnxResumeBuilder* builder, const char* name,
                                                   const DLTensor* value) {
  return Guarded([&] { Required(builder).host.AddParameter(Text(name), Borrow(value)); });
}

OnnxResumeStatus onnx_resume_builder_add_group(OnnxResumeBuilder* builder, const char* optimizer,
                                               const char* const* parameters, size_t count) {
  return Guarded([&] { Required(builder).host.AddGroup(NameOrJson(optimizer), Texts(parameters, count)); });
}

OnnxResumeStatus onnx_resume_builder_add_slot(OnnxResumeBuilder* builder, const char* parameter, const char* slot,
                                              const DLTensor* value) {
  return Guarded([&] { Required(builder).host.AddSlot(Text(parameter), Text(slot), Borrow(value)); });
}

OnnxResumeStatus onnx_resume_builder_set_step(OnnxResumeBuilder* builder, int64_t step) {
  return Guarded([&] { Required(builder).host.SetStep(step); });
}

OnnxResumeStatus onnx_resume_builder_set_graph(OnnxResumeBuilder* builder, const char* path, const char* loss) {
  return Guarded([&] { Required(builder).host.SetGraph(Text(path), NameOrJson(loss)); });
}

OnnxResumeStatus onnx_resume_builder_finish(const OnnxResumeBuilder* builder, OnnxResumeRun** run) {
  return Guarded([&] { Give(TrainableModel(Required(builder).host.Finish()), run); });
}

OnnxResumeStatus onnx_resume_run_export(const char* checkpoint, const char* options, OnnxResumeRun** run) {
  return Guarded([&] {
    Model model = TrainableModel(ExportCheckpoint(Text(checkpoint), JsonOrNull(options), /*as_keywords=*/true));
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

OnnxResumeStatus onnx_resume_run_load(const char* path, OnnxResumeRun** run) {
  return Guarded([&] { Give(LoadVerified(Text(path)), run); });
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

OnnxResumeStatus onnx_resume_run_revise(const OnnxResumeRun* run, const OnnxResumeRun* forward, const char* changes,
                                        OnnxResumeRun** revised) {
  return Guarded([&] {
    const Model model = Adopted(Required(run).model);
    Give(Revise(model, forward ? forward->model : model, JsonOrNull(changes), torch::ReviseOptimizers), revised);
  });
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

void onnx_resume_run_free(OnnxResumeRun* run) { Free(run); }

OnnxResumeStatus onnx_resume_run_save(const OnnxResumeRun* run, const char* path) {
  return Guarded([&] {
    constexpr std::string_view kForce = "pass force=True (in C, call onnx_resume_run_save_over)";
    RequireSameKind(Text(path), OutputKind::kRun, kForce);
    RequireNoProgressLost(path, Required(run).model, run->run.step, kForce);
    if (run->divergence && MapIfFile(path).size() > 0)
      Refuse(Invalid(*run->divergence, " So ", path, " stays as it was. Choose another name, or ", kForce, "."));
    SaveRun(run->model, path);
  });
}

OnnxResumeStatus onnx_resume_run_save_over(const OnnxResumeRun* run, const char* path) {
  return Guarded([&] { SaveRun(Required(run).model, Text(path)); });
}

OnnxResumeStatus onnx_resume_run_to_bytes(const OnnxResumeRun* run, OnnxResumeAnswer** answer) {
  return Guarded([&] {
    OnnxResumeAnswer*& result = Required(answer);
    result = new OnnxResumeAnswer{SerializeModel(Sealed(Required(run).model))};
  });
}

OnnxResumeStatus onnx_resume_run_read(const OnnxResumeRun* run, const char* name, DLTensor* destination) {
  return Guarded([&] {
    const auto initializers = InitializersOf(Required(run).model);
    if (!initializers.contains(Text(name)))
      Refuse(Invalid("the run has no tensor '", name, "'. The question \"describe\" lists them."));
    const Tensor& source = *initializers.at(name);
    At(absl::StrCat("'", name, "'"), [&] { CopyInto(source, Required(destination)); });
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
        Ask(Text(question), {subject.model, subject.run, JsonOrNull(arguments), Borrow(tensors, count), returned});
    result = new OnnxResumeAnswer{DumpJson(json), std::move(returned)};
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

OnnxResumeStatus onnx_resume_trainer_create(const OnnxResumeRun* run, int threads, int dropout,
                                            OnnxResumeTrainer** trainer) {
  return Guarded([&] {
    OnnxResumeTrainer*& result = Required(trainer);
    const Model& model = Required(run).model;
    const Trainer::Options options{dropout == ONNX_RESUME_DROPOUT_AS_BEFORE ? TrainsWithDropout(model) : dropout != 0,
                                   ThreadsFor(threads), /*takes_gradients=*/true};
    result = new OnnxResumeTrainer{Trainer::Create(model, options), options};
  });
}

void onnx_resume_trainer_free(OnnxResumeTrainer* trainer) { Free(trainer); }

OnnxResumeStatus onnx_resume_trainer_step(OnnxResumeTrainer* trainer, const OnnxResumeTensor* batch, size_t count,
                                          double* loss) {
  return Guarded([&] {
    const std::scoped_lock lock(Required(trainer).mutex);
    const std::vector<NamedTensor> arrays = Borrow(batch, count);
    std::set<std::string> fed;
    for (const auto& [name, array] : arrays) {
      if (trainer->inputs_with_defaults.contains(name)) fed.insert(name);
    }
    Trainer& stepper = trainer->Ready(fed);
    for (const auto& [name, array] : arrays) RefuseUnusedWeights(name, array, stepper.data_inputs());
    const Trainer::StepResult result =
        stepper.Step(InOrder(arrays, stepper.data_inputs(), stepper.model_input_count()));
    OrRefuse(result.refusal);
    if (loss) *loss = result.loss;
  });
}

OnnxResumeStatus onnx_resume_trainer_snapshot(const OnnxResumeTrainer* trainer, OnnxResumeRun** run) {
  return Guarded([&] {
    OnnxResumeRun*& result = Required(run);
    auto& held = const_cast<OnnxResumeTrainer&>(Required(trainer));
    std::unique_lock lock(held.mutex);
    const bool is_in_doubt = held.trainer->may_have_diverged();
    const auto divergence = !is_in_doubt ? std::nullopt
                            : IsExiting()
                                ? std::optional<std::string>("the run may have diverged: its last loss was far off.")
                                : held.Ready(held.options.fed).Divergence();
    Model model = WithOwnMemory(held.trainer->model());
    lock.unlock();
    // The graphs have been validated, and at exit ONNX's checker may be gone.
    Run described = DescribeRun(model);
    result = new OnnxResumeRun{std::move(model), std::move(described), divergence};
  });
}

OnnxResumeStatus onnx_resume_probe_create(const OnnxResumeRun* run, const char* options, int threads,
                                          OnnxResumeProbe** probe) {
  return Guarded([&] {
    OnnxResumeProbe*& result = Required(probe);
    result = new OnnxResumeProbe{Probe(Required(run).model, run->run, JsonOrNull(options), ThreadsFor(threads))};
  });
}

void onnx_resume_probe_free(OnnxResumeProbe* probe) { Free(probe); }

OnnxResumeStatus onnx_resume_probe_step(OnnxResumeProbe* probe, const OnnxResumeTensor* tensors, size_t count,
                                        OnnxResumeAnswer** answer) {
  return Guarded([&] {
    OnnxResumeAnswer*& result = Required(answer);
    std::vector<NamedTensor> returned;
    if (Required(probe).process != platform::ProcessId())
      Refuse(Invalid("a probe does not survive a fork. Make a new one in the child."));
    const Json json = probe->probe.Step(Borrow(tensors, count), returned);
    result = new OnnxResumeAnswer{DumpJson(json), std::move(returned)};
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

OnnxResumeStatus onnx_resume_register_rule(const char* name, const char* const* slots, size_t count,
                                           const char* function) {
  return Guarded([&] { RegisterRule(Text(name), Texts(slots, count), Text(function)); });
}

OnnxResumeStatus onnx_resume_register_gradient(const char* domain, const char* op, const char* function) {
  return Guarded([&] { RegisterGradient(Text(domain), Text(op), Text(function)); });
}

OnnxResumeStatus onnx_resume_load_plugin(const char* path) {
  return Guarded([&] { LoadPlugin(Text(path)); });
}

int onnx_resume_main(int argc, char** argv) { return command::Main(argc, argv, LoadPlugin); }

}  // extern "C"
