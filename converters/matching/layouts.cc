#include "converters/matching/layouts.h"

#include <absl/strings/strip.h>

#include <algorithm>

#include "onnx_ext/graph/ops.h"

namespace onnx_resume {
namespace {

Piece Named(size_t index, const ListedWeight& weight) {
  static const std::map<std::string, std::string, std::less<>> roles = {{"bias", "bias"},
                                                                        {"b", "bias"},
                                                                        {"beta", "bias"},
                                                                        {"offset", "bias"},
                                                                        {"moving_mean", "mean"},
                                                                        {"running_mean", "mean"},
                                                                        {"mean", "mean"},
                                                                        {"moving_variance", "variance"},
                                                                        {"running_var", "variance"},
                                                                        {"var", "variance"}};
  const std::string_view name = absl::StripSuffix(weight.name, ":0");
  const size_t split = name.find_last_of("./");
  const std::string_view last = name.substr(split + 1);
  Piece piece{index, std::string(split == std::string_view::npos ? "" : name.substr(0, split)), "weight", weight.shape};
  if (const auto role = roles.find(last); role != roles.end()) piece.role = role->second;
  for (const std::string_view recurrent : {"weight_ih", "weight_hh", "bias_ih", "bias_hh"}) {
    if (!last.starts_with(recurrent)) continue;
    piece.role = recurrent;
    piece.layer += last.substr(recurrent.size());
  }
  return piece;
}

std::string_view LastPart(const std::string& name) {
  return absl::StripSuffix(std::string_view(name).substr(name.find_last_of("./") + 1), ":0");
}

Piece Through(Piece piece, const Shape& reshaped, const Ints& order) {
  piece.route.Reshape(piece.shape, reshaped);
  piece.route.Transpose(order);
  piece.shape.clear();
  for (const int64_t axis : order) piece.shape.push_back(reshaped[axis]);
  return piece;
}

// A dense layer's, a convolution's, a depthwise one's, or that of a projection into or out of attention heads.
Piece Kernel(const Piece& piece, const std::set<Shape>& known) {
  const Shape& shape = piece.shape;
  const int64_t rank = std::ssize(shape);
  Ints order = {rank - 1, rank - 2};
  for (const int64_t axis : AxisRange(0, rank - 2)) order.push_back(axis);
  Shape depthwise = shape;
  depthwise[rank - 1] *= std::exchange(depthwise[rank - 2], 1);
  const int64_t count = ElementCount(shape);
  const std::array ways = {Through(piece, shape, order), Through(piece, depthwise, order),
                           Through(piece, {shape[0], count / shape[0]}, {1, 0}),
                           Through(piece, {count / shape.back(), shape.back()}, {1, 0})};
  const auto* found = std::ranges::find_if(ways, [&](const Piece& way) { return known.contains(way.shape); });
  return found == ways.end() || rank == 2 ? ways[0] : *found;
}

// Keras has a GRU's gates as update, reset, new, and PyTorch as reset, update, new. An LSTM's are the same.
Piece Gates(Piece piece, const char* role, const Shape& recurrent) {
  piece.role = role;
  if (const int64_t units = recurrent[0]; recurrent[1] == 3 * units) {
    Ints order = AxisRange(0, 3 * units);
    std::rotate(order.begin(), order.begin() + units, order.begin() + 2 * units);
    piece.route.Add({"take", 0, order}, {"take", 0, order});
  }
  return piece;
}

void AddRecurrentBiases(const Piece& piece, const Shape& recurrent, std::vector<Piece>& pieces) {
  for (const int row : {0, 1}) {
    Piece part = piece;
    part.shape = {piece.shape.back()};
    if (piece.shape.size() == 2) part.route.Add({"row", row}, {"place", row, 2});
    part.is_phantom = piece.shape.size() == 1 && row == 1;
    pieces.push_back(Gates(part, row == 0 ? "bias_ih" : "bias_hh", recurrent));
  }
}

}  // namespace

void Route::Add(Json step, Json step_back) {
  there.push_back(std::move(step));
  back.insert(back.begin(), std::move(step_back));
}

void Route::Reshape(const Shape& from, const Shape& to) {
  if (from != to) Add(Json::array({"reshape", to}), Json::array({"reshape", from}));
}

void Route::Transpose(const Ints& order) {
  Ints inverse(order.size());
  for (int64_t i = 0; i < std::ssize(order); ++i) inverse[order[i]] = i;
  if (!std::ranges::is_sorted(order)) Add(Json::array({"transpose", order}), Json::array({"transpose", inverse}));
}

void Route::Append(const Route& more) {
  there.insert(there.end(), more.there.begin(), more.there.end());
  back.insert(back.begin(), more.back.begin(), more.back.end());
}

std::vector<Piece> PiecesOf(const std::vector<ListedWeight>& weights) {
  std::vector<Piece> pieces;
  for (size_t i = 0; i < weights.size(); ++i) pieces.push_back(Named(i, weights[i]));
  return pieces;
}

std::vector<Piece> PiecesInTorchLayout(const std::vector<ListedWeight>& weights, const std::set<Shape>& known) {
  std::map<std::string, Shape> recurrent;
  for (const Piece& piece : PiecesOf(weights)) {
    if (LastPart(weights[piece.weight].name) == "recurrent_kernel" && piece.shape.size() == 2)
      recurrent[piece.layer] = piece.shape;
  }
  std::vector<Piece> pieces;
  for (const Piece& piece : PiecesOf(weights)) {
    const std::string_view last = LastPart(weights[piece.weight].name);
    const bool is_kernel =
        (last.ends_with("kernel") || last == "w") && piece.shape.size() >= 2 && ElementCount(piece.shape) > 0;
    if (recurrent.contains(piece.layer) && is_kernel) {
      pieces.push_back(
          Gates(Kernel(piece, known), last == "kernel" ? "weight_ih" : "weight_hh", recurrent[piece.layer]));
    } else if (recurrent.contains(piece.layer) && piece.role == "bias" && !piece.shape.empty()) {
      AddRecurrentBiases(piece, recurrent[piece.layer], pieces);
    } else if (is_kernel) {
      pieces.push_back(Kernel(piece, known));
    } else {
      pieces.push_back(known.contains(piece.shape) || piece.shape.empty()
                           ? piece
                           : Through(piece, {ElementCount(piece.shape)}, {0}));
    }
  }
  return pieces;
}

}  // namespace onnx_resume
