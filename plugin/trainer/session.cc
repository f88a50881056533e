#include "plugin/trainer/session.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_join.h>

#include <atomic>
#include <tuple>

#include "base/platform/process.h"
#include "base/refusal.h"
#include "onnx_ext/proto/onnx_tools.h"
#include "plugin/trainer/operators/operators.h"
#include "plugin/trainer/runtime.h"

namespace onnx_resume {
namespace {

std::atomic<Runtime*> main_threads_runtime = nullptr;
std::atomic<bool> is_interrupted = false;

// ONNX Runtime only sets a flag, which it reads before each node.
void InterruptMainThread() {
  is_interrupted = true;
  if (const Runtime* runtime = main_threads_runtime)
    std::ignore = runtime->api().RunOptionsSetTerminate(runtime->main_threads_options());
}

void RunInterruptibly(Runtime& runtime, absl::FunctionRef<OrtStatus*(const OrtRunOptions*)> run) {
  const bool is_main = platform::IsMainThread();
  if (is_main) {
    runtime.Check(runtime.api().RunOptionsUnsetTerminate(runtime.main_threads_options()));
    main_threads_runtime = &runtime;
    is_interrupted = false;
  }
  const platform::Interruptible interruptible(InterruptMainThread);
  const absl::Status status = Catching([&] { runtime.Check(run(is_main ? runtime.main_threads_options() : nullptr)); });
  if (!status.ok() && is_main && is_interrupted) Refuse(absl::CancelledError("a signal has interrupted the call."));
  OrRefuse(status);
}

// ReshapeFusion fails on a Reshape with a computed shape that is followed by one with a constant shape. The other one
// moves the channels last for a Resize, whose kernel then cannot shrink an image in cubic mode.
const char* FaultyOptimizers(const Graph& graph) {
  bool has_cubic = false;
  ForEachNode(
      graph, [&](const Node& node) { has_cubic |= node.Is("", "Resize") && node.Get<std::string>("mode") == "cubic"; });
  return has_cubic ? "ReshapeFusion;TransposeOptimizer_CPUExecutionProvider" : "ReshapeFusion";
}

Model CopyingModel(DType dtype) {
  Model model = NewModel(kBaseOpset);
  model.graph = {.name = "copy",
                 .inputs = {{"x", {dtype}}},
                 .outputs = {{"y", {dtype}}},
                 .nodes = {{"Identity", "", {"x"}, {"y"}}}};
  return model;
}

// The first session with a domain adds it to a table of ONNX Runtime's, which others read without a lock. So all wait
// for one that does nothing else.
void AnnounceKernelDomain() {
  [[maybe_unused]] static const bool is_announced = [] {
    Runtime& runtime = Runtime::At({});
    const OrtApi& api = runtime.api();
    const auto domain = NewKernelDomain(1);
    const auto options = runtime.Make(api.ReleaseSessionOptions, api.CreateSessionOptions);
    runtime.Check(api.SetIntraOpNumThreads(options.get(), 1));
    runtime.Check(api.AddCustomOpDomain(options.get(), domain.get()));
    const std::string bytes = SerializeModel(CopyingModel(DType::kFloat32));
    runtime.Make(api.ReleaseSession, api.CreateSessionFromArray, runtime.environment(), bytes.data(), bytes.size(),
                 options.get());
    return true;
  }();
}

std::vector<const char*> Pointers(const Strings& names) {
  std::vector<const char*> texts;
  for (const std::string& name : names) texts.push_back(name.c_str());
  return texts;
}

}  // namespace

std::string Placement::Text() const {
  int64_t left = 0;
  for (const auto& [op, count] : left_on_cpu) left += count;
  const auto counted = [](std::string* text, const auto& entry) {
    absl::StrAppend(text, entry.second, " ", entry.first);
  };
  return absl::StrCat(provider, " runs ", nodes - left, " of ", nodes, " nodes, and leaves ", left, " on the CPU",
                      left > 0 ? ": " : "", absl::StrJoin(left_on_cpu, ", ", counted));
}

std::unique_ptr<Session> Session::Create(const Model& model, int threads, const Provider& provider) {
  std::unique_ptr<Session> session(new Session(Runtime::At(provider.runtime), provider));
  session->Open(model, threads);
  if (!provider.IsDefault()) session->FindPlacement();
  return session;
}

std::vector<std::unique_ptr<Session>> Session::CreateWithOneArena(std::span<const Model> models, int threads) {
  // The environment offers one arena at a time. The sessions that take it keep it alive.
  static auto* const offering = new std::mutex;
  const std::scoped_lock lock(*offering);
  Runtime& runtime = Runtime::At({});
  const OrtApi& api = runtime.api();
  const auto memory =
      runtime.Make(api.ReleaseMemoryInfo, api.CreateCpuMemoryInfo, OrtArenaAllocator, OrtMemTypeDefault);
  runtime.Check(api.CreateAndRegisterAllocator(runtime.environment(), memory.get(), nullptr));
  const absl::Cleanup withdraw = [&] {
    api.ReleaseStatus(api.UnregisterAllocator(runtime.environment(), memory.get()));
  };
  std::vector<std::unique_ptr<Session>> sessions;
  for (const Model& model : models)
    sessions.emplace_back(new Session(runtime, {}))->Open(model, threads, /*shares_arena=*/true);
  return sessions;
}

void Session::Open(const Model& model, int threads, bool shares_arena) {
  if (provider_.runtime.empty()) AnnounceKernelDomain();
  const OrtApi& api = runtime_.api();
  for (const ValueInfo& input : model.graph.inputs) inputs_.push_back(input.name);
  for (const ValueInfo& output : model.graph.outputs) outputs_.push_back(output.name);
  const auto options = runtime_.Make(api.ReleaseSessionOptions, api.CreateSessionOptions);
  const auto set = [&](const char* key, const char* value) {
    runtime_.Check(api.AddSessionConfigEntry(options.get(), key, value));
  };
  threads = platform::UsableThreads(threads);
  runtime_.Check(api.SetIntraOpNumThreads(options.get(), threads));
  if (model.opsets.contains(kKernelDomain)) {
    kernels_ = NewKernelDomain(threads);
    runtime_.Check(api.AddCustomOpDomain(options.get(), kernels_.get()));
  }
  if (shares_arena) set("session.use_env_allocators", "1");
  // Between runs the cores belong to the kernel's threads.
  set("session.force_spinning_stop", "1");
  // The pattern is a second block beside the arena that the first run has filled.
  runtime_.Check(api.DisableMemPattern(options.get()));
  set("optimization.disable_specified_optimizers", FaultyOptimizers(model.graph));
  if (!provider_.IsDefault()) set("session.record_ep_graph_assignment_info", "1");
  const std::string bytes = SerializeModel(model);
  const absl::Status status = Attempt([&] {
    if (!provider_.IsDefault()) placement_.provider = runtime_.Append(provider_, options.get());
    session_ = runtime_.Make(api.ReleaseSession, api.CreateSessionFromArray, runtime_.environment(), bytes.data(),
                             bytes.size(), options.get());
  });
  if (absl::IsInvalidArgument(status)) {
    Refuse(Unsupported("ONNX Runtime cannot run the step", provider_.IsDefault() ? "" : " on " + provider_.name, ": ",
                       status.message()));
  }
  OrRefuse(status);
}

void Session::FindPlacement() {
  const OrtApi& api = runtime_.api();
  const OrtEpAssignedSubgraph* const* parts = nullptr;
  size_t count = 0;
  runtime_.Check(api.Session_GetEpGraphAssignmentInfo(session_.get(), &parts, &count));
  for (const OrtEpAssignedSubgraph* part : std::span(parts, count)) {
    const char* name = nullptr;
    const OrtEpAssignedNode* const* nodes = nullptr;
    runtime_.Check(api.EpAssignedSubgraph_GetEpName(part, &name));
    runtime_.Check(api.EpAssignedSubgraph_GetNodes(part, &nodes, &count));
    placement_.nodes += static_cast<int64_t>(count);
    if (ShortProviderName(name) != "cpu" || provider_.ShortName() == "cpu") continue;
    for (const OrtEpAssignedNode* node : std::span(nodes, count)) {
      runtime_.Check(api.EpAssignedNode_GetOperatorType(node, &name));
      ++placement_.left_on_cpu[name];
    }
  }
  output_memory_.resize(outputs_.size());
  runtime_.Check(api.SessionGetMemoryInfoForOutputs(session_.get(), output_memory_.data(), output_memory_.size()));
  placement_.has_own_memory = !std::ranges::all_of(output_memory_, std::bind_front(&Session::IsOnHost, this));
}

bool Session::IsOnHost(const OrtMemoryInfo* memory) const {
  OrtMemoryInfoDeviceType type = OrtMemoryInfoDeviceType_CPU;
  runtime_.api().MemoryInfoGetDeviceType(memory, &type);
  return type == OrtMemoryInfoDeviceType_CPU;
}

Session::Held Session::Lend(const Tensor& tensor) const {
  const OrtApi& api = runtime_.api();
  const auto host =
      runtime_.Make(api.ReleaseMemoryInfo, api.CreateCpuMemoryInfo, OrtDeviceAllocator, OrtMemTypeDefault);
  const Bytes bytes = tensor.InMemory().Contiguous();
  OrtValue* value = nullptr;
  runtime_.Check(api.CreateTensorWithDataAsOrtValue(host.get(), const_cast<char*>(bytes.view().data()), bytes.size(),
                                                    tensor.shape().data(), tensor.shape().size(),
                                                    static_cast<ONNXTensorElementDataType>(tensor.dtype()), &value));
  return {value, [bytes, release = api.ReleaseValue](OrtValue* lent) { release(lent); }};
}

Tensor Session::ViewOf(const Held& value) const {
  const OrtApi& api = runtime_.api();
  const auto info = runtime_.Make(api.ReleaseTensorTypeAndShapeInfo, api.GetTensorTypeAndShape, value.get());
  ONNXTensorElementDataType type = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
  size_t rank = 0;
  void* data = nullptr;
  runtime_.Check(api.GetTensorElementType(info.get(), &type));
  runtime_.Check(api.GetDimensionsCount(info.get(), &rank));
  Shape shape(rank);
  runtime_.Check(api.GetDimensions(info.get(), shape.data(), rank));
  runtime_.Check(api.GetTensorMutableData(value.get(), &data));
  const DType dtype = DTypeFromOnnx(type);
  return Tensor::View(dtype, shape,
                      Bytes::Borrow({static_cast<const char*>(data), ElementCount(shape) * SizeOf(dtype)}));
}

std::vector<Tensor> Session::Run(std::span<const Tensor> inputs) {
  results_.clear();
  std::vector<Held> lent;
  std::vector<const OrtValue*> values;
  for (const Tensor& input : inputs) values.push_back(lent.emplace_back(Lend(input)).get());
  std::vector<OrtValue*> results(outputs_.size());
  RunInterruptibly(runtime_, [&](const OrtRunOptions* options) {
    return runtime_.api().Run(session_.get(), options, Pointers(inputs_).data(), values.data(), values.size(),
                              Pointers(outputs_).data(), outputs_.size(), results.data());
  });
  for (OrtValue* result : results) results_.emplace_back(result, runtime_.api().ReleaseValue);
  for (const Tensor& input : inputs) input.Verify();
  std::vector<Tensor> outputs;
  for (const Held& result : results_) outputs.push_back(ViewOf(result));
  return outputs;
}

std::vector<Session::Held> Session::RunHeld(std::span<const Held> inputs) const {
  const OrtApi& api = runtime_.api();
  const auto host =
      runtime_.Make(api.ReleaseMemoryInfo, api.CreateCpuMemoryInfo, OrtDeviceAllocator, OrtMemTypeDefault);
  const auto binding = runtime_.Make(api.ReleaseIoBinding, api.CreateIoBinding, session_.get());
  for (size_t i = 0; i < inputs.size(); ++i)
    runtime_.Check(api.BindInput(binding.get(), inputs_[i].c_str(), inputs[i].get()));
  for (size_t i = 0; i < outputs_.size(); ++i) {
    const bool is_on_host = output_memory_.empty() || IsOnHost(output_memory_[i]);
    runtime_.Check(
        api.BindOutputToDevice(binding.get(), outputs_[i].c_str(), is_on_host ? host.get() : output_memory_[i]));
  }
  runtime_.Check(api.SynchronizeBoundInputs(binding.get()));
  RunInterruptibly(runtime_, [&](const OrtRunOptions* options) {
    return api.RunWithBinding(session_.get(), options, binding.get());
  });
  runtime_.Check(api.SynchronizeBoundOutputs(binding.get()));

  OrtAllocator* allocator = nullptr;
  OrtValue** values = nullptr;
  size_t count = 0;
  runtime_.Check(api.GetAllocatorWithDefaultOptions(&allocator));
  runtime_.Check(api.GetBoundOutputValues(binding.get(), allocator, &values, &count));
  std::vector<Held> results;
  // A result lies in its session's memory.
  for (OrtValue* value : std::span(values, count))
    results.emplace_back(value, [session = session_, release = api.ReleaseValue](OrtValue* own) { release(own); });
  allocator->Free(allocator, static_cast<void*>(values));
  return results;
}

// The one way to move a tensor that every provider has is to run a model.
Session& Session::CopierOf(DType dtype) {
  std::unique_ptr<Session>& copier = copiers_[dtype];
  if (!copier) copier = Create(CopyingModel(dtype), 1, provider_);
  return *copier;
}

Session::Held Session::Upload(const Tensor& tensor) {
  const Held lent = Lend(tensor);
  return placement_.has_own_memory && IsFloat(tensor.dtype()) ? CopierOf(tensor.dtype()).RunHeld({&lent, 1}).at(0)
                                                              : lent;
}

Tensor Session::Download(const Held& value) {
  const OrtMemoryInfo* memory = nullptr;
  runtime_.Check(runtime_.api().GetTensorMemoryInfo(value.get(), &memory));
  const Tensor view = ViewOf(value);
  if (IsOnHost(memory)) return view.Owned();
  const char* input = "x";
  const char* output = "y";
  const OrtValue* source = value.get();
  OrtValue* copy = nullptr;
  runtime_.Check(
      runtime_.api().Run(CopierOf(view.dtype()).session_.get(), nullptr, &input, &source, 1, &output, 1, &copy));
  return ViewOf(Held(copy, runtime_.api().ReleaseValue)).Owned();
}

}  // namespace onnx_resume
