#include "converters/graph/padding_rows.h"

#include <algorithm>

namespace onnx_resume {
namespace {

bool SumsGradients(std::string_view slot) { return slot == "m" || slot == "v" || slot == "momentum"; }

bool IsZero(std::string_view bytes) { return bytes.find_first_not_of('\0') == std::string_view::npos; }

bool IsZeroRow(const Tensor& table, int64_t row) {
  return std::ranges::all_of(table.Rows(row, row + 1).ToDoubles(), [](double value) { return value == 0; });
}

// The first two of them.
Ints RowsOfZeroBytes(const Tensor& table) {
  const size_t width = table.byte_size() / table.shape()[0];
  Ints rows;
  size_t done = 0;
  bool zero = true;
  table.ForEachChunk([&](std::string_view chunk) {
    while (!chunk.empty() && rows.size() < 2) {
      const std::string_view part = chunk.substr(0, width - done % width);
      chunk.remove_prefix(part.size());
      zero = zero && IsZero(part);
      if ((done += part.size()) % width == 0 && std::exchange(zero, true))
        rows.push_back(static_cast<int64_t>(done / width) - 1);
    }
  });
  return rows;
}

}  // namespace

bool EachRowHasHadGradients(const Parameter& table) {
  return table.value.count() > 0 && std::ranges::any_of(table.slots, [&](const auto& slot) {
           return SumsGradients(slot.first) && slot.second.shape() == table.value.shape() &&
                  RowsOfZeroBytes(slot.second).empty();
         });
}

std::optional<int64_t> FindPaddingRow(const Parameter& table, std::optional<int64_t> suggested) {
  const Shape& shape = table.value.shape();
  bool has_history = false;
  const auto untouched = [&](int64_t row) {
    return std::ranges::all_of(table.slots, [&](const auto& slot) {
      const bool sums_gradients = slot.second.shape() == shape && SumsGradients(slot.first);
      has_history |= sums_gradients;
      return !sums_gradients || IsZeroRow(slot.second, row);
    });
  };
  if (table.value.count() == 0) return std::nullopt;
  if (suggested && *suggested >= 0 && *suggested < shape[0] && untouched(*suggested) && has_history) return suggested;
  const Ints rows = RowsOfZeroBytes(table.value);
  return rows.size() == 1 && shape[0] > 1 && untouched(rows[0]) ? std::optional(rows[0]) : std::nullopt;
}

}  // namespace onnx_resume
