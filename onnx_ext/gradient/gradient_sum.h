#pragma once

#include <map>

#include "onnx_ext/graph/ops.h"

namespace onnx_resume {

// Adds up the gradients that one value gets from its readers. Those of separate slices are laid side by side, so none
// is padded to the full size and added.
class GradientSum {
 public:
  explicit GradientSum(Value of) : of_(of) {}

  void Add(Value gradient);
  // Absent if nothing was added.
  Value Total();

 private:
  // A gradient that is `part` from `begin` to `end` along `axis`, and zero elsewhere.
  struct Piece {
    Value padded;
    Value part;
    int64_t axis;
    int64_t begin;
    int64_t end;
  };

  std::optional<Piece> PieceOf(Value gradient) const;
  bool FitsBeside(const Piece& piece) const;
  void JoinPieces();
  void AddWhole(Value gradient);

  Value of_;
  Value total_;
  std::map<int64_t, Piece> pieces_;  // By where they end.
};

}  // namespace onnx_resume
