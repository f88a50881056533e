#include "onnx_ext/gradient/gradient_sum.h"

#include <utility>

#include "onnx_ext/gradient/rules.h"

namespace onnx_resume {

void GradientSum::Add(Value gradient) {
  BuilderOf(of_).SetType(gradient, {of_.dtype(), of_.shape()});
  const std::optional<Piece> piece = PieceOf(gradient);
  if (!piece) return AddWhole(gradient);
  if (!FitsBeside(*piece)) JoinPieces();
  pieces_.emplace(piece->end, *piece);
}

Value GradientSum::Total() {
  JoinPieces();
  return total_;
}

std::optional<GradientSum::Piece> GradientSum::PieceOf(Value gradient) const {
  const BuiltNode* pad = MadeBy(gradient, "Pad");
  if (!pad || pad->in.size() != 3 || !pad->in[2] || !pad->attributes.empty()) return std::nullopt;
  const Tensor* amounts = BuilderOf(of_).ConstantOf(pad->in[1]);
  const Tensor* fill = BuilderOf(of_).ConstantOf(pad->in[2]);
  if (!amounts || !fill || fill->Item() != 0) return std::nullopt;
  std::optional<Piece> piece;
  const Ints pads = amounts->ToInts();
  for (int64_t axis = 0; axis < of_.rank(); ++axis) {
    const int64_t before = pads.at(axis);
    const int64_t after = pads.at(of_.rank() + axis);
    if (before == 0 && after == 0) continue;
    const int64_t end = of_.shape()[axis] - after;
    if (piece || before < 0 || after < 0 || end <= before) return std::nullopt;
    piece = Piece{gradient, pad->in[0], axis, before, end};
  }
  return piece;
}

bool GradientSum::FitsBeside(const Piece& piece) const {
  if (pieces_.empty()) return true;
  const auto next = pieces_.upper_bound(piece.begin);
  return pieces_.begin()->second.axis == piece.axis && (next == pieces_.end() || next->second.begin >= piece.end);
}

void GradientSum::JoinPieces() {
  const std::map<int64_t, Piece> pieces = std::exchange(pieces_, {});
  if (pieces.empty()) return;
  const Piece& first = pieces.begin()->second;
  if (pieces.size() == 1) return AddWhole(first.padded);
  Values parts;
  int64_t covered = 0;
  const auto fill_to = [&](int64_t end) {
    if (end == covered) return;
    Dims dims = DimsOf(first.part);
    dims[first.axis] = end - covered;
    parts.push_back(Full(BuilderOf(of_), dims, 0, of_.dtype()));
  };
  for (const auto& [end, piece] : pieces) {
    fill_to(piece.begin);
    parts.push_back(piece.part);
    covered = end;
  }
  fill_to(of_.shape()[first.axis]);
  AddWhole(Concat(parts, first.axis));
}

void GradientSum::AddWhole(Value gradient) {
  total_ = total_ ? total_ + Unexpanded(gradient) : gradient;
  BuilderOf(of_).SetType(total_, {of_.dtype(), of_.shape()});
}

}  // namespace onnx_resume
