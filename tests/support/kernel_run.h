#pragma once

#include <map>
#include <string>
#include <vector>

#include "optimizers/kernel/buffer.h"
#include "optimizers/kernel/kernel.h"
#include "optimizers/update.h"

namespace onnx_resume::testing {

// A Run's update, instantiated directly as an Eigen kernel, with memory for its state and gradients.
class KernelRun {
 public:
  KernelRun(const Run& run, int threads) {
    std::map<std::string, Value> state;
    std::map<std::string, Gradient> gradients;
    for (const NamedTensor& tensor : OptimizerState(run)) state[tensor.name] = Add(tensor);
    for (const Parameter& parameter : run.parameters) {
      state[parameter.name] = Add({parameter.name, parameter.value});
      gradients[parameter.name].values = Add({"gradient/" + parameter.name, parameter.value});
    }
    std::vector<Kernel::Assignment> assignments;
    for (const auto& [name, next] : BuildUpdate(run, state, gradients).next) assignments.push_back({state[name], next});
    kernel_ = std::make_unique<Kernel>(program_, assignments, threads);
  }

  void Set(const std::string& name, const Tensor& value) { value.CopyTo(buffers_.at(name).data()); }
  Tensor Get(const std::string& name) const { return buffers_.at(name).tensor(); }
  void Step() { kernel_->Run(memory_); }

 private:
  Value Add(const NamedTensor& named) {
    const auto& [name, tensor] = named;
    memory_.push_back(buffers_.try_emplace(name, tensor).first->second.data());
    return program_.Input(tensor.dtype(), tensor.shape());
  }

  Program program_;
  std::unique_ptr<Kernel> kernel_;
  std::map<std::string, Buffer> buffers_;
  std::vector<void*> memory_;
};

// One optimizer with one group over all the weights, at step 0.
inline Run FreshRun(const std::vector<Tensor>& weights, Group group, std::vector<Spec> steps = {}) {
  Run run;
  group.name = "optimizer";
  for (const Tensor& weight : weights) {
    group.parameters.push_back(run.parameters.size());
    run.parameters.push_back({"w" + std::to_string(run.parameters.size()), weight});
  }
  StartFresh(run.optimizers.emplace_back("optimizer", 0, std::move(steps), std::vector{std::move(group)}),
             run.parameters);
  return run;
}

}  // namespace onnx_resume::testing
