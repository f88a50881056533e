#include "converters/matching/route.h"

#include <algorithm>

namespace onnx_resume {

void Route::Add(Json step, Json step_back) {
  there.push_back(std::move(step));
  back.insert(back.begin(), std::move(step_back));
}

void Route::Reshape(const Shape& from, const Shape& to) {
  if (from != to) Add(Json::array({"reshape", to}), Json::array({"reshape", from}));
}

void Route::Rearrange(const Shape& from, const Shape& factors, const Ints& order, const Shape& to) {
  if (std::ranges::is_sorted(order)) return Reshape(from, to);
  Ints inverse(order.size());
  Shape moved;
  for (const int64_t axis : order) {
    inverse[axis] = std::ssize(moved);
    moved.push_back(factors[axis]);
  }
  Reshape(from, factors);
  Add(Json::array({"transpose", order}), Json::array({"transpose", inverse}));
  Reshape(moved, to);
}

void Route::ReorderBlocks(size_t axis, int64_t extent, std::string_view from, std::string_view to) {
  const size_t size = extent / from.size();
  const auto take = [&](std::string_view present, std::string_view wanted) {
    std::vector<size_t> indices(extent);
    for (size_t i = 0; i < size * wanted.size(); ++i) indices[i] = present.find(wanted[i / size]) * size + i % size;
    return Json::array({"take", axis, indices});
  };
  if (from != to) Add(take(from, to), take(to, from));
}

void Route::AppendReversed(const Route& more) {
  there.insert(there.end(), more.back.begin(), more.back.end());
  back.insert(back.begin(), more.there.begin(), more.there.end());
}

}  // namespace onnx_resume
