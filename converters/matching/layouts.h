// How frameworks lay out the same weight. Everything is described by its way to PyTorch's layout.
#pragma once

#include <set>

#include "base/json.h"
#include "onnx_ext/model.h"

namespace onnx_resume {

// A way from one layout to another, as steps that a host carries out: ["reshape", shape], ["transpose", order],
// ["take", axis, indices], ["row", index] and ["place", index, rows]. Each has its way back.
struct Route {
  void Reshape(const Shape& from, const Shape& to);
  void Transpose(const Ints& order);
  void Add(Json step, Json step_back);
  void Append(const Route& more);
  Route Reversed() const { return {back, there}; }

  Json there = Json::array();
  Json back = Json::array();
};

// A weight, or one row of a weight that PyTorch has as two.
struct Piece {
  size_t weight;
  std::string layer;
  std::string role;
  Shape shape;  // At the end of the route.
  Route route = {};
  // PyTorch's recurrent layers have a second bias, which this weight includes.
  bool is_phantom = false;
};

struct ListedWeight {
  std::string name;
  Shape shape;
};

// The weights as they are.
std::vector<Piece> PiecesOf(const std::vector<ListedWeight>& weights);

// Weights of Keras or Flax, in PyTorch's layout. Where one may be meant in several ways, `known` shapes decide.
std::vector<Piece> PiecesInTorchLayout(const std::vector<ListedWeight>& weights, const std::set<Shape>& known);

}  // namespace onnx_resume
