// The calls that compute on ONNX Runtime.
#include <tuple>

#include "base/platform/system.h"
#include "onnx_ext/run/run_file.h"
#include "onnx_ext/run/state.h"
#include "plugin/api/handles.h"
#include "plugin/api/tensors.h"
#include "plugin/report/comparison.h"
#include "plugin/trainer/dataset.h"
#include "plugin/trainer/evaluator.h"
#include "plugin/trainer/probe.h"
#include "plugin/trainer/shares.h"
#include "plugin/trainer/trainer.h"
#include "plugin/trainer/update_proof.h"

using namespace onnx_resume;  // NOLINT(google-build-using-namespace)

struct OnnxResumeTrainer {
  std::unique_ptr<Trainer> trainer;
  Trainer::Options options;
  std::set<std::string> inputs_with_defaults = InputsWithDefaults(trainer->graphs());
  int process = platform::ProcessId();
  std::mutex mutex = {};
  std::optional<Source> source = {};  // Once a step has needed it.
  std::unique_ptr<Evaluator> evaluator = {};

  // A new one takes over if other defaults are overridden, and in a forked child, which has none of the old threads.
  Trainer& Ready(const std::set<std::string>& fed) {
    const bool is_forked = process != platform::ProcessId();
    if (!is_forked && fed == options.fed) return *trainer;
    if (is_forked && !options.provider.IsDefault())
      Refuse(Invalid("a trainer on a device does not survive a fork. Make a new one in the child."));
    Trainer::Options next = options;
    next.fed = fed;
    std::unique_ptr<Trainer> old = std::exchange(trainer, Trainer::Create(trainer->model(), next));
    if (is_forked) std::ignore = std::pair(old.release(), evaluator.release());
    evaluator.reset();
    options = next;
    process = platform::ProcessId();
    return *trainer;
  }
};

struct OnnxResumeProbe {
  Probe probe;
  int process = platform::ProcessId();
};

namespace {

int ThreadsFor(int asked) { return asked > 0 ? asked : platform::CoreCount(); }

Trainer& ReadyFor(OnnxResumeTrainer& trainer, const std::vector<NamedTensor>& arrays) {
  std::set<std::string> fed;
  for (const auto& [name, array] : arrays) {
    if (trainer.inputs_with_defaults.contains(name)) fed.insert(name);
  }
  return trainer.Ready(fed);
}

Provider ProviderFrom(const OnnxResumeProvider& given) {
  Provider provider{
      .name = TextOrEmpty(given.name), .library = TextOrEmpty(given.library), .runtime = TextOrEmpty(given.runtime)};
  const Strings values = TextsAt(given.option_values, given.option_count);
  for (size_t i = 0; const std::string& key : TextsAt(given.option_keys, given.option_count))
    provider.options[key] = values[i++];
  for (const std::string& folder : TextsAt(given.package_folders, given.package_folder_count))
    provider.package_folders.emplace_back(folder);
  return provider;
}

// Makes the trainer ready for such a batch, and returns its arrays in the trainer's order.
std::vector<Tensor> BatchFor(OnnxResumeTrainer& trainer, const std::vector<NamedTensor>& arrays) {
  const Trainer& stepper = ReadyFor(trainer, arrays);
  for (const auto& [name, array] : arrays) RefuseUnusedWeights(name, array, stepper.data_inputs());
  return InOrder(arrays, stepper.data_inputs(), stepper.model_input_count());
}

}  // namespace

extern "C" {

void onnx_resume_interrupt_on_sigint() { platform::InterruptOnCtrlC(); }

OnnxResumeStatus onnx_resume_builder_prove(OnnxResumeBuilder* builder, OnnxResumeUpdate update, void* context) {
  return Guarded([&] {
    HostRun& host = Required(builder).host;
    const auto& call = Required(update);
    host.RecordProof(ProveUpdate(host.Present(), [&](int64_t step, const std::vector<NamedTensor>& tensors) {
      std::vector<Ints> strides(tensors.size());
      std::vector<OnnxResumeTensor> lent;
      for (const auto& [name, tensor] : tensors) lent.push_back({name.c_str(), Lend(tensor, strides[lent.size()])});
      if (const int code = call(context, step, lent.data(), lent.size()); code != 0)
        Refuse(Invalid("the host's update has returned ", code, " at step ", step, "."));
    }));
  });
}

OnnxResumeStatus onnx_resume_run_predict(const OnnxResumeRun* run, const OnnxResumeTensor* inputs, size_t count,
                                         OnnxResumeAnswer** answer) {
  return !run || count == 0 ? Guarded([] { Refuse(Invalid("a prediction needs a run and the model's inputs.")); })
                            : onnx_resume_run_ask(run, "infer", nullptr, inputs, count, answer);
}

OnnxResumeStatus onnx_resume_run_diff(const OnnxResumeRun* a, const OnnxResumeRun* b, double tolerance,
                                      OnnxResumeAnswer** answer) {
  return Guarded([&] {
    OnnxResumeAnswer*& result = Required(answer);
    if (!(tolerance >= 0)) Refuse(Invalid("the tolerance must be 0 or more."));
    const auto side = [](const OnnxResumeRun& run) { return DescribedRun{run.run, run.model}; };
    result = new OnnxResumeAnswer{
        DumpJson(report::ToJson(report::Compare(side(Required(a)), side(Required(b)), tolerance)))};
  });
}

OnnxResumeStatus onnx_resume_trainer_create(const OnnxResumeRun* run, int threads, int dropout,
                                            OnnxResumeTrainer** trainer) {
  const OnnxResumeProvider cpu{};
  return onnx_resume_trainer_create_on(run, &cpu, threads, dropout, trainer);
}

OnnxResumeStatus onnx_resume_trainer_create_on(const OnnxResumeRun* run, const OnnxResumeProvider* provider,
                                               int threads, int dropout, OnnxResumeTrainer** trainer) {
  return Guarded([&] {
    OnnxResumeTrainer*& result = Required(trainer);
    const Model& model = Required(run).model;
    const Trainer::Options options{WantsDropout(model, dropout),
                                   ThreadsFor(threads),
                                   /*takes_gradients=*/true,
                                   {},
                                   ProviderFrom(Required(provider))};
    result = new OnnxResumeTrainer{Trainer::Create(model, options), options};
  });
}

OnnxResumeStatus onnx_resume_trainer_placement(OnnxResumeTrainer* trainer, OnnxResumeAnswer** answer) {
  return Guarded([&] {
    OnnxResumeAnswer*& result = Required(answer);
    const std::scoped_lock lock(Required(trainer).mutex);
    const auto [provider, nodes, left_on_cpu, has_own_memory] = trainer->trainer->placement();
    const Json json = {
        {"provider", provider}, {"nodes", nodes}, {"left_on_cpu", left_on_cpu}, {"state_on_device", has_own_memory}};
    result = new OnnxResumeAnswer{DumpJson(provider.empty() ? Json() : json)};
  });
}

OnnxResumeStatus onnx_resume_trainer_evaluate(OnnxResumeTrainer* trainer, const OnnxResumeTensor* data, size_t count,
                                              int64_t batch_size, OnnxResumeAnswer** answer) {
  return Guarded([&] {
    OnnxResumeAnswer*& result = Required(answer);
    const std::scoped_lock lock(Required(trainer).mutex);
    if (batch_size < 1) Refuse(Invalid("the batch size must be 1 or more."));
    const std::vector<NamedTensor> arrays = Borrow(data, count);
    Trainer& stepper = ReadyFor(*trainer, arrays);
    const Trainer::Options& options = stepper.options();
    std::unique_ptr<Evaluator>& evaluator = trainer->evaluator;
    if (!evaluator)
      evaluator = std::make_unique<Evaluator>(stepper.graphs(), options.fed, options.threads, options.provider);
    DataFiles files;
    for (const auto& [name, array] : arrays) files.arrays[name] = array;
    result = new OnnxResumeAnswer{DumpJson(WithoutInfinities(
        MetricsAsJson(evaluator->Evaluate(stepper.model(), evaluator->Open(files, batch_size), batch_size))))};
  });
}

void onnx_resume_trainer_free(OnnxResumeTrainer* trainer) { Free(trainer); }

OnnxResumeStatus onnx_resume_trainer_step(OnnxResumeTrainer* trainer, const OnnxResumeTensor* batch, size_t count,
                                          double* loss) {
  return Guarded([&] {
    const std::scoped_lock lock(Required(trainer).mutex);
    const std::vector<Tensor> arrays = BatchFor(*trainer, Borrow(batch, count));
    const Trainer::StepResult result = trainer->trainer->Step(arrays);
    OrRefuse(result.refusal);
    if (loss) *loss = result.loss;
  });
}

OnnxResumeStatus onnx_resume_trainer_step_in_parts(OnnxResumeTrainer* trainer, const OnnxResumeTensor* batches,
                                                   size_t count, size_t parts, const double* shares, double* loss) {
  return Guarded([&] {
    const std::scoped_lock lock(Required(trainer).mutex);
    if (parts == 0 || count % parts != 0)
      Refuse(Invalid("an update needs one or more batches, with the same arrays and a share for each."));
    std::vector<std::vector<Tensor>> given;
    for (size_t part = 0; part < parts; ++part)
      given.push_back(BatchFor(*trainer, Borrow(batches + part * (count / parts), count / parts)));
    Trainer& stepper = *trainer->trainer;
    if (std::ranges::any_of(given, [&](const auto& each) { return each.size() != stepper.data_inputs().size(); }))
      Refuse(Invalid("the batches of an update must have the same arrays."));
    if (!shares && !trainer->source) trainer->source = DescribeRun(stepper.graphs()).source;
    std::vector<double> factors = shares ? std::vector<double>(shares, shares + parts)
                                         : SharesOf(trainer->source.value_or(Source()), stepper.data_inputs(), given);
    if (!std::ranges::all_of(factors, [](double share) { return share >= 0 && std::isfinite(share); }))
      Refuse(Invalid("a batch's share must be a number of 0 or more."));
    // The mean over no labels is NaN.
    for (size_t part = parts; part-- > 0 && given.size() > 1;) {
      if (factors[part] > 0) continue;
      given.erase(given.begin() + static_cast<int64_t>(part));
      factors.erase(factors.begin() + static_cast<int64_t>(part));
    }
    const Trainer::StepResult result = stepper.StepInParts(given, factors);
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
    const auto divergence =
        !is_in_doubt  ? std::nullopt
        : IsExiting() ? std::optional<std::string>("the run may have diverged: its last loss was extremely large.")
                      : held.Ready(held.options.fed).Divergence();
    if (!held.options.provider.IsDefault()) held.Ready(held.options.fed);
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

}  // extern "C"
