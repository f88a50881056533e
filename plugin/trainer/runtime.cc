#include "plugin/trainer/runtime.h"

#include <absl/strings/match.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <span>

#include "base/platform/system.h"
#include "base/refusal.h"

namespace onnx_resume {
namespace {

// The first that says which provider has taken which node.
constexpr uint32_t kApiVersion = 24;

const OrtApiBase* BaseIn(const std::filesystem::path& library) {
  // Later versions would report to their makers.
  platform::SetVariableIfUnset("ORT_DISABLE_TELEMETRY", "1");
  const auto entry = reinterpret_cast<const OrtApiBase* (*)()>(platform::LoadSymbol(library, "OrtGetApiBase"));
  if (!entry) Refuse(Invalid(library.string(), " is not ONNX Runtime. Give the path of libonnxruntime.so."));
  return entry();
}

// A built-in provider finds its ONNX Runtime through one symbol of the process, and crashes on that of another version.
void RefuseSecondHost(const std::filesystem::path& runtime) {
  const std::filesystem::path loaded = platform::LibraryThatExports("Provider_GetHost");
  const auto folder = [](const std::filesystem::path& file) {
    return std::filesystem::weakly_canonical(file).parent_path();
  };
  if (loaded.empty() || runtime.empty() || folder(loaded) == folder(runtime)) return;
  Refuse(Unsupported("this process has already loaded the ONNX Runtime in ", folder(loaded).string(),
                     ", and the providers of two cannot share one. Use that one, or train in a process of its own."));
}

std::string RemedyFor(const std::string& name) {
  if (name == "cuda" || name == "tensorrt") return "Install onnxruntime-gpu in place of onnxruntime";
  if (name == "webgpu" || name == "openvino")
    return "Install onnxruntime and onnxruntime-ep-" + name + ", and the device's driver";
  return "Install an onnxruntime package that has it, or name the provider's library";
}

}  // namespace

Runtime& Runtime::At(const std::filesystem::path& library) {
  const auto load = [&] {
    const OrtApiBase* base = library.empty() ? OrtGetApiBase() : BaseIn(library);
    const std::string description = absl::StrCat("ONNX Runtime ", base->GetVersionString(), " (",
                                                 library.empty() ? "the bundled one" : library.string(), ")");
    const OrtApi* api = base->GetApi(kApiVersion);
    if (!api) Refuse(Unsupported(description, " is too old. Install 1.", kApiVersion, " or later."));
    return new Runtime(*api, description);
  };
  if (library.empty()) {
    static Runtime* own = load();
    return *own;
  }
  static auto* mutex = new std::mutex;
  static auto* loaded = new std::map<std::filesystem::path, Runtime*>;
  const std::scoped_lock lock(*mutex);
  Runtime*& runtime = (*loaded)[std::filesystem::weakly_canonical(library)];
  return *(runtime ? runtime : runtime = load());
}

Runtime::Runtime(const OrtApi& api, std::string description) : api_(api), description_(std::move(description)) {
  // Errors come back as statuses, so the log would only repeat them.
  Check(api_.CreateEnv(ORT_LOGGING_LEVEL_FATAL, "onnx-resume", &environment_));
  Check(api_.DisableTelemetryEvents(environment_));
  Check(api_.CreateRunOptions(&main_threads_options_));
}

void Runtime::Check(OrtStatus* status) const {
  if (!status) return;
  const std::string message = api_.GetErrorMessage(status);
  api_.ReleaseStatus(status);
  // It has no code for these causes.
  for (const char* sign :
       {"bad_alloc", "Failed to allocate memory", "Cannot allocate memory", "pthread_create", "out of memory"}) {
    if (absl::StrContains(message, sign))
      Refuse(absl::ResourceExhaustedError("out of memory. Use smaller batches, or fewer threads."));
  }
  Refuse(Invalid(message));
}

std::vector<std::string> Runtime::BuiltInProviders() const {
  char** names = nullptr;
  int count = 0;
  Check(api_.GetAvailableProviders(&names, &count));
  std::vector<std::string> providers(names, names + count);
  Check(api_.ReleaseAvailableProviders(names, count));
  return providers;
}

void Runtime::Register(const std::filesystem::path& plugin) {
  const std::filesystem::path path = std::filesystem::weakly_canonical(std::filesystem::absolute(plugin));
  if (plugins_.contains(path)) return;
  onnx_resume::At(absl::StrCat(description_, " cannot load ", plugin.string()), [&] {
    Check(api_.RegisterExecutionProviderLibrary(environment_, absl::StrCat("plugin", plugins_.size()).c_str(),
                                                path.c_str()));
  });
  plugins_.insert(path);
}

std::string Runtime::Append(const Provider& provider, OrtSessionOptions* options) {
  const std::scoped_lock lock(mutex_);
  std::vector<const char*> keys;
  std::vector<const char*> values;
  for (const auto& [key, value] : provider.options) {
    keys.push_back(key.c_str());
    values.push_back(value.c_str());
  }
  const std::string wanted = provider.ShortName();
  std::vector<std::string> names = BuiltInProviders();
  if (!provider.library.empty()) {
    Register(provider.library);
    const OrtEpDevice* const* devices = nullptr;
    size_t count = 0;
    Check(api_.GetEpDevices(environment_, &devices, &count));
    const OrtEpDevice* best = nullptr;
    for (const OrtEpDevice* device : std::span(devices, count)) {
      const bool is_gpu = api_.HardwareDevice_Type(api_.EpDevice_Device(device)) == OrtHardwareDeviceType_GPU;
      const auto is_better = [&] {
        return !best || (is_gpu && api_.HardwareDevice_Type(api_.EpDevice_Device(best)) != OrtHardwareDeviceType_GPU);
      };
      if (ShortProviderName(api_.EpDevice_EpName(device)) == wanted && is_better()) best = device;
    }
    if (best) {
      Check(api_.SessionOptionsAppendExecutionProvider_V2(options, environment_, &best, 1, keys.data(), values.data(),
                                                          keys.size()));
      return api_.EpDevice_EpName(best);
    }
  }
  const auto name = std::ranges::find(names, wanted, ShortProviderName);
  if (name == names.end()) {
    Refuse(Unsupported(
        "there is no provider '", provider.name, "' in ", description_, ", which has ", absl::StrJoin(names, ", "),
        provider.library.empty() ? ""
                                 : absl::StrCat(", and ", provider.library.string(), " finds no device of that name"),
        ". ", RemedyFor(wanted), "."));
  }
  if (wanted != "cpu") RefuseSecondHost(provider.runtime);
  if (wanted == "cuda") {
    const auto cuda = Make(api_.ReleaseCUDAProviderOptions, api_.CreateCUDAProviderOptions);
    Check(api_.UpdateCUDAProviderOptions(cuda.get(), keys.data(), values.data(), keys.size()));
    Check(api_.SessionOptionsAppendExecutionProvider_CUDA_V2(options, cuda.get()));
  } else if (wanted == "tensorrt") {
    const auto tensorrt = Make(api_.ReleaseTensorRTProviderOptions, api_.CreateTensorRTProviderOptions);
    Check(api_.UpdateTensorRTProviderOptions(tensorrt.get(), keys.data(), values.data(), keys.size()));
    Check(api_.SessionOptionsAppendExecutionProvider_TensorRT_V2(options, tensorrt.get()));
  } else if (wanted != "cpu") {
    Check(api_.SessionOptionsAppendExecutionProvider(options, name->c_str(), keys.data(), values.data(), keys.size()));
  } else if (!keys.empty()) {
    Refuse(Invalid("the CPU takes no provider options. Name the provider that they are for."));
  }
  return *name;
}

}  // namespace onnx_resume
