// One ONNX Runtime in this process: ours, or the user's, which has their providers. Only its C interface can serve
// both.
#pragma once

#include <onnxruntime_c_api.h>

#include <memory>
#include <mutex>
#include <set>

#include "plugin/trainer/provider.h"

namespace onnx_resume {

class Runtime {
 public:
  // It stays loaded. An empty path is ours.
  static Runtime& At(const std::filesystem::path& library);

  const OrtApi& api() const { return api_; }
  OrtEnv* environment() const { return environment_; }
  // A signal's handler may reach for them at any time, so they are never freed.
  OrtRunOptions* main_threads_options() const { return main_threads_options_; }

  // Refuses with the status's message, if there is one.
  void Check(OrtStatus* status) const;

  // What `create` makes from the arguments.
  template <typename T, typename Create, typename... Arguments>
  std::shared_ptr<T> Make(void (*release)(T*), Create create, Arguments... arguments) const {
    T* made = nullptr;
    Check(create(arguments..., &made));
    return {made, release};
  }

  // Refuses one that is not there. Returns its full name.
  std::string Append(const Provider& provider, OrtSessionOptions* options);

 private:
  Runtime(const OrtApi& api, std::string description);
  std::vector<std::string> BuiltInProviders() const;
  void Register(const std::filesystem::path& plugin);

  const OrtApi& api_;
  std::string description_;
  OrtEnv* environment_ = nullptr;
  OrtRunOptions* main_threads_options_ = nullptr;
  std::mutex mutex_;
  std::set<std::filesystem::path> plugins_;
};

}  // namespace onnx_resume
