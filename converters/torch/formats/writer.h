// Writes what torch.save would, with only the globals that torch.load(weights_only=True) allows.
#pragma once

#include <filesystem>

#include "base/json.h"
#include "base/tensor.h"

namespace onnx_resume::torch {

// Each call adds one object to the container that is being written. A dict takes keys and values in turn.
class SaveWriter {
 public:
  void Dict(absl::FunctionRef<void()> entries);
  void List(absl::FunctionRef<void()> items);
  void Text(std::string_view text);
  void Value(const Json& value);
  // The keys and values of an object, for the dict that is being written.
  void Entries(const Json& object);
  void Value(const Tensor& tensor) { View(AddStorage(tensor)); }

  // Several views of one storage are a tied tensor.
  size_t AddStorage(const Tensor& tensor);
  void View(size_t storage);

  void Save(const std::filesystem::path& path) const;

 private:
  void Member(const std::string& key, const Json& value);
  void Tuple(const Json& items);
  void Global(std::string_view name);

  std::string pickle_ = "\x80\x02";
  std::vector<Tensor> storages_;
};

}  // namespace onnx_resume::torch
