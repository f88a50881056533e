#include "plugin/trainer/session.h"

#include <absl/strings/match.h>
#include <onnxruntime_cxx_api.h>

#include <atomic>
#include <tuple>

#include "base/platform/process.h"
#include "base/refusal.h"
#include "onnx_ext/proto/onnx_tools.h"

namespace onnx_resume {
namespace {

Ort::Env& Environment() {
  // Errors come back as exceptions, so the log would only repeat them.
  static auto* environment = new Ort::Env(ORT_LOGGING_LEVEL_FATAL, "onnx-resume");
  return *environment;
}

// A signal's handler may reach for them at any time, so they are never freed.
Ort::RunOptions& MainThreadsOptions() {
  static auto* options = new Ort::RunOptions;
  return *options;
}

std::atomic<bool> is_interrupted = false;

// ONNX Runtime only sets a flag, which it reads before each node.
void InterruptMainThread() {
  is_interrupted = true;
  std::ignore = Ort::GetApi().RunOptionsSetTerminate(MainThreadsOptions());
}

// It has no code for these causes.
absl::Status UnlessOutOfMemory(const Ort::Exception& error, absl::Status otherwise) {
  for (const char* sign : {"bad_alloc", "Failed to allocate memory", "Cannot allocate memory", "pthread_create"}) {
    if (absl::StrContains(error.what(), sign))
      return absl::ResourceExhaustedError("out of memory. Use smaller batches, or fewer threads.");
  }
  return otherwise;
}

}  // namespace

struct Session::Runtime {
  Ort::Session session{nullptr};
  Strings inputs;
  Strings outputs;
  std::vector<Ort::Value> results;
};

Session::Session(std::unique_ptr<Runtime> runtime) : runtime_(std::move(runtime)) {}
Session::~Session() = default;

std::unique_ptr<Session> Session::Create(const Model& model, int threads) {
  const std::string bytes = SerializeModel(model);
  auto runtime = std::make_unique<Runtime>();
  for (const ValueInfo& input : model.graph.inputs) runtime->inputs.push_back(input.name);
  for (const ValueInfo& output : model.graph.outputs) runtime->outputs.push_back(output.name);
  try {
    Ort::SessionOptions options;
    options.SetIntraOpNumThreads(platform::UsableThreads(threads));
    // Between runs the cores belong to the kernel's threads.
    options.AddConfigEntry("session.force_spinning_stop", "1");
    // The pattern is a second block beside the arena that the first run has filled.
    options.DisableMemPattern();
    // It fails on a Reshape with a computed shape that is followed by one with a constant shape.
    options.AddConfigEntry("optimization.disable_specified_optimizers", "ReshapeFusion");
    runtime->session = Ort::Session(Environment(), bytes.data(), bytes.size(), options);
  } catch (const Ort::Exception& error) {
    Refuse(UnlessOutOfMemory(error, Unsupported("ONNX Runtime cannot run the step: ", error.what())));
  }
  return std::unique_ptr<Session>(new Session(std::move(runtime)));
}

std::vector<Tensor> Session::Run(std::span<const Tensor> inputs) {
  const auto pointers = [](const Strings& names) {
    std::vector<const char*> texts;
    for (const std::string& name : names) texts.push_back(name.c_str());
    return texts;
  };
  runtime_->results.clear();
  const bool is_main = platform::IsMainThread();
  const Ort::RunOptions defaults{nullptr};
  if (is_main) {
    MainThreadsOptions().UnsetTerminate();
    is_interrupted = false;
  }
  const platform::Interruptible interruptible(InterruptMainThread);
  try {
    const Ort::MemoryInfo memory = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
    std::vector<Tensor> buffers;
    std::vector<Ort::Value> values;
    for (const Tensor& input : inputs) {
      const std::string_view bytes = buffers.emplace_back(input.InMemory()).Contiguous().view();
      values.push_back(Ort::Value::CreateTensor(memory, const_cast<char*>(bytes.data()), bytes.size(),
                                                input.shape().data(), input.shape().size(),
                                                static_cast<ONNXTensorElementDataType>(input.dtype())));
    }
    runtime_->results = runtime_->session.Run(is_main ? MainThreadsOptions() : defaults,
                                              pointers(runtime_->inputs).data(), values.data(), values.size(),
                                              pointers(runtime_->outputs).data(), runtime_->outputs.size());
    for (const Tensor& buffer : buffers) buffer.Verify();
  } catch (const Ort::Exception& error) {
    if (is_main && is_interrupted) Refuse(absl::CancelledError("a signal has interrupted the call."));
    Refuse(UnlessOutOfMemory(error, Invalid(error.what())));
  }
  std::vector<Tensor> outputs;
  for (const Ort::Value& result : runtime_->results) {
    const Ort::TensorTypeAndShapeInfo info = result.GetTensorTypeAndShapeInfo();
    const DType dtype = DTypeFromOnnx(info.GetElementType());
    const Bytes bytes =
        Bytes::Borrow({static_cast<const char*>(result.GetTensorRawData()), info.GetElementCount() * SizeOf(dtype)});
    outputs.emplace_back() = Tensor::View(dtype, info.GetShape(), bytes);
  }
  return outputs;
}

}  // namespace onnx_resume
