#include "converters/matching/weights.h"

#include <algorithm>
#include <numeric>

namespace onnx_resume {

std::string ReadPath(std::string_view path, DescribedWeight& weight) {
  const size_t split = path.find_last_of("./");
  const std::string last(path.substr(split + 1));
  const auto is = [&](const Strings& words) { return std::ranges::count(words, last) > 0; };
  weight.layer_names = {std::string(split == std::string_view::npos ? "" : path.substr(0, split))};
  const std::string stem = last.substr(0, last.find_last_not_of("0123456789_") + 1);
  if (stem == "bias" || stem == "b" || is({"beta", "offset", "in_proj_bias"}) || last.starts_with("bias_ih") ||
      last.starts_with("bias_hh"))
    weight.role = Role::kBias;
  if (is({"mean", "moving_mean", "running_mean"})) weight.role = Role::kMean;
  if (is({"var", "moving_variance", "running_var"})) weight.role = Role::kVariance;
  return last;
}

Ints OrderBetween(const Axes& from, const Axes& to) {
  Ints order(from.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int64_t axis) { return to.find(from[axis]); });
  return order;
}

Axes OutputsFirst(size_t rank) { return ("oi" + Axes(rank, 's')).substr(0, rank); }

}  // namespace onnx_resume
