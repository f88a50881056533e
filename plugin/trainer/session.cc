#include "plugin/trainer/session.h"

#include <onnxruntime_cxx_api.h>

#include "base/refusal.h"
#include "onnx_ext/proto/onnx_tools.h"

namespace onnx_resume {
namespace {

Ort::Env& Environment() {
  // Errors come back as exceptions, so the log would only repeat them.
  static auto* environment = new Ort::Env(ORT_LOGGING_LEVEL_FATAL, "onnx-resume");
  return *environment;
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
    options.SetIntraOpNumThreads(threads);
    // Between runs the cores belong to the kernel's threads.
    options.AddConfigEntry("session.force_spinning_stop", "1");
    // The pattern is a second block beside the arena that the first run has filled.
    options.DisableMemPattern();
    runtime->session = Ort::Session(Environment(), bytes.data(), bytes.size(), options);
  } catch (const Ort::Exception& error) {
    Refuse(Unsupported("ONNX Runtime cannot run the step: ", error.what()));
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
    runtime_->results = runtime_->session.Run({}, pointers(runtime_->inputs).data(), values.data(), values.size(),
                                              pointers(runtime_->outputs).data(), runtime_->outputs.size());
  } catch (const Ort::Exception& error) {
    Refuse(Invalid(error.what()));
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
