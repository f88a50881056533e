// What is paired between two models: whole weights, or the parts of those that one model has as several.
#pragma once

#include "converters/matching/route.h"
#include "converters/matching/weights.h"

namespace onnx_resume {

struct Piece : DescribedWeight {
  size_t weight = 0;  // Its index in the model.
  Axes axes = {};
  Route cut = {};           // From the whole weight.
  bool is_implied = false;  // A further part of a sum, which has no elements of its own.
};

using Pieces = std::vector<Piece>;

// Those of two models, each in the first of its readings that the other model has a use for.
std::pair<Pieces, Pieces> PiecesOf(const DescribedWeights& a, const DescribedWeights& b, bool split);

// Whether one can be rearranged into the other, whatever their roles.
bool Fits(const Piece& a, const Piece& b);

// Between the whole weights. `feature_map` is what the source's inputs were flattened from, if its channels must move.
Route RouteBetween(const Piece& source, const Piece& target, const Shape& feature_map);

}  // namespace onnx_resume
