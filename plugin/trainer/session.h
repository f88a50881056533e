#pragma once

#include <memory>
#include <span>
#include <vector>

#include "onnx_ext/model.h"
#include "plugin/trainer/provider.h"

struct OrtCustomOpDomain;
struct OrtSession;
struct OrtValue;
struct OrtMemoryInfo;

namespace onnx_resume {

class Runtime;

// Which provider computes what, after ONNX Runtime has optimized the graph.
struct Placement {
  std::string provider;
  int64_t nodes = 0;
  std::map<std::string, int64_t> left_on_cpu = {};  // For each operator, how many nodes.
  bool has_own_memory = false;

  std::string Text() const;
};

// A model on ONNX Runtime.
class Session {
 public:
  // A tensor in the memory of the host or of a device.
  using Held = std::shared_ptr<OrtValue>;

  // Any provider but the default one must be Completed.
  static std::unique_ptr<Session> Create(const Model& model, int threads, const Provider& provider = {});
  // On the CPU. Memory that one frees can serve the others.
  static std::vector<std::unique_ptr<Session>> CreateWithOneArena(std::span<const Model> models, int threads);

  // Empty for the default provider.
  const Placement& placement() const { return placement_; }

  // One tensor for each input of the graph, in order. Their bytes are borrowed, not copied.
  // The results are views of the runtime's memory, and last until the next call.
  // On the main thread, a request to stop cancels it.
  std::vector<Tensor> Run(std::span<const Tensor> inputs);

  // The same, but each result stays where it was computed.
  std::vector<Held> RunHeld(std::span<const Held> inputs) const;
  Held Lend(const Tensor& tensor) const;
  // Of a value in the memory of the host. It lasts as long as the value.
  Tensor ViewOf(const Held& value) const;
  // On the device. Without one, it shares the tensor's bytes.
  Held Upload(const Tensor& tensor);
  // A copy.
  Tensor Download(const Held& value);

 private:
  Session(Runtime& runtime, Provider provider) : runtime_(runtime), provider_(std::move(provider)) {}
  void Open(const Model& model, int threads, bool shares_arena = false);
  void FindPlacement();
  bool IsOnHost(const OrtMemoryInfo* memory) const;
  Session& CopierOf(DType dtype);

  Runtime& runtime_;
  Provider provider_;
  std::shared_ptr<OrtCustomOpDomain> kernels_;
  std::shared_ptr<OrtSession> session_;
  Strings inputs_;
  Strings outputs_;
  std::vector<const OrtMemoryInfo*> output_memory_;
  Placement placement_;
  std::map<DType, std::unique_ptr<Session>> copiers_;
  std::vector<Held> results_;
};

}  // namespace onnx_resume
