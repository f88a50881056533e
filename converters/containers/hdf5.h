#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/tensor.h"

namespace onnx_resume {

// A group or a dataset. Only attributes of strings are kept, and a single string is a list of one.
struct Hdf5Node {
  std::string name;
  std::map<std::string, std::vector<std::string>> attributes = {};
  std::vector<Hdf5Node> children = {};
  std::optional<Tensor> tensor = {};

  // The node at a path with slashes, or null.
  const Hdf5Node* Find(std::string_view path) const;
  std::string Text(const std::string& attribute) const;
};

bool LooksLikeHdf5(std::string_view bytes);

// Reads the structure. A plain dataset becomes a view of `bytes`; a compressed one is read into memory.
// Links and storage that lead to other files are refused.
Hdf5Node ReadHdf5(const Bytes& bytes);

}  // namespace onnx_resume
