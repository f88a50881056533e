#pragma once

#include "base/json.h"
#include "onnx_ext/model.h"

namespace onnx_resume {

// A way from one layout to another, as steps that a host carries out: ["reshape", shape], ["transpose", order],
// ["take", axis, indices], ["row", index] and ["place", index, rows]. Each has its way back.
struct Route {
  void Add(Json step, Json step_back);
  void Reshape(const Shape& from, const Shape& to);
  // Views the tensor as `factors`, puts those axes in `order`, and views the result as `to`.
  void Rearrange(const Shape& from, const Shape& factors, const Ints& order, const Shape& to);
  // Puts equal blocks of an axis, with a letter for each, in another order.
  void ReorderBlocks(size_t axis, int64_t extent, std::string_view from, std::string_view to);
  void AppendReversed(const Route& more);

  Json there = Json::array();
  Json back = Json::array();
};

}  // namespace onnx_resume
