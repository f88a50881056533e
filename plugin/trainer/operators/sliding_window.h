#pragma once

#include "base/refusal.h"
#include "plugin/trainer/operators/operators.h"

namespace onnx_resume {

// How a window moves over an image whose channels are last.
struct SlidingWindow {
  explicit SlidingWindow(AttributeReader attribute)
      : size(attribute("size")),
        strides(attribute("strides")),
        dilations(attribute("dilations")),
        before(attribute("pads")),
        after(before.begin() + std::ssize(size), before.end()) {
    before.resize(size.size());
  }

  Shape ShapeOfResult(const Shape& x, int64_t channels) const {
    Shape y = {x.at(0)};
    for (size_t axis = 0; axis < size.size(); ++axis) {
      const int64_t room = x.at(axis + 1) + before[axis] + after[axis] - (size[axis] - 1) * dilations[axis] - 1;
      if (room < 0)
        Refuse(Invalid("an image of ", ShapeText({x.begin() + 1, x.end() - 1}), " is smaller than the window ",
                       ShapeText(size)));
      y.push_back(room / strides[axis] + 1);
    }
    y.push_back(channels);
    return y;
  }

  Ints size;
  Ints strides;
  Ints dilations;
  Ints before;
  Ints after;
};

}  // namespace onnx_resume
