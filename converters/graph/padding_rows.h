// Exporters lose an embedding's padding_idx. The table and its optimizer state may show it.
#pragma once

#include "optimizers/run.h"

namespace onnx_resume {

// Then the table has no padding_idx.
bool EachRowHasHadGradients(const Parameter& table);

// The row of a table that has never had a gradient although it is all zeros, as only a padding_idx is; or else
// `suggested`, if that row has never had one.
std::optional<int64_t> FindPaddingRow(const Parameter& table, std::optional<int64_t> suggested);

}  // namespace onnx_resume
