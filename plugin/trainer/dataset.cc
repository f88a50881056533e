#include "plugin/trainer/dataset.h"

#include <absl/strings/match.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <numeric>

#include "base/bands.h"
#include "base/refusal.h"
#include "onnx_ext/lower/fixed_shapes.h"

namespace onnx_resume {
namespace {

std::string NameFor(const Arrays& arrays, const std::vector<ValueInfo>& inputs, size_t position, size_t model_inputs) {
  const std::string& name = inputs[position].name;
  const std::string alias = AliasOf(position, inputs.size(), model_inputs);
  if (arrays.contains(name)) return name;
  if (!alias.empty() && arrays.contains(alias)) return alias;
  Strings present;
  for (const auto& [key, array] : arrays) present.push_back(key);

  Refuse(Invalid("there is no array '", name, !alias.empty() && name != alias ? "' or '" + alias : "",
                 "'. The file has: ", absl::StrJoin(present, ", "), ". Save one with that name."));
}

// As in Keras, a last axis of length 1 may be there or not.
Tensor Fitted(const Tensor& array, const ValueInfo& input, bool is_target) {
  Shape shape = array.shape();
  if (!input.type.shape) return array.Reshaped(shape);
  Shape wanted = *input.type.shape;
  if (shape.size() + 1 == wanted.size() && wanted.back() == 1 && !shape.empty()) shape.push_back(1);
  if (shape.size() == wanted.size() + 1 && shape.back() == 1) shape.pop_back();
  if (!wanted.empty()) wanted[0] = -1;
  const bool is_of_classes = input.type.dtype == DType::kInt64 && shape.size() == wanted.size() + 1;
  const bool is_of_rows = is_target && IsFloat(input.type.dtype) && shape.size() + 1 == wanted.size();
  if (!std::ranges::equal(shape, wanted,
                          [](int64_t extent, int64_t expected) { return expected < 0 || extent == expected; })) {
    Refuse(Invalid("it has the shape ", ShapeText(array.shape()), ", but the run needs ", NameOf(input.type.dtype),
                   ShapeText(wanted), ", with one row for each sample. ",
                   is_target && is_of_classes ? "It takes class numbers; if these are one-hot, give their argmax(-1)."
                   : is_of_rows               ? "If these are class numbers, make them one-hot."
                                              : "Reshape it, or check that it is the data of this model."));
  }
  return array.Reshaped(shape);
}

void CheckWholeNumbers(const Tensor& array, DType dtype) {
  if (IsFloat(dtype) || array.dtype() == dtype) return;
  return array.ForEachPart([&](const Tensor& part) {
    const std::vector<double> values = part.ToDoubles();
    const std::vector<double> cast = part.Cast(dtype).ToDoubles();
    const auto changed = std::ranges::mismatch(values, cast).in1;
    if (changed == values.end()) return;
    Refuse(
        Invalid("it holds ", *changed, ", but the run needs ", NameOf(dtype), " values. Give class numbers or ids."));
  });
}

}  // namespace

NamedTensor ArrayFor(const Arrays& arrays, const std::vector<ValueInfo>& inputs, size_t position,
                     size_t model_input_count) {
  const std::string name = NameFor(arrays, inputs, position, model_input_count);
  return At(absl::StrCat("the array '", name, "'"), [&] {
    const Tensor array = Fitted(OrRefuse(arrays.at(name)), inputs[position], position >= model_input_count);
    CheckWholeNumbers(array, inputs[position].type.dtype);
    return NamedTensor{name, array};
  });
}

std::vector<Tensor> InOrder(const std::vector<NamedTensor>& given, const std::vector<ValueInfo>& inputs,
                            size_t model_input_count) {
  Arrays arrays;
  for (const auto& [name, tensor] : given) arrays[name] = tensor;
  std::vector<Tensor> ordered;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Tensor array = ArrayFor(arrays, inputs, i, model_input_count).tensor;
    if (const Shape shape = inputs[i].type.shape.value_or(Shape{});
        !shape.empty() && shape[0] >= 0 && shape[0] != array.shape()[0]) {
      Refuse(Invalid("the array '", inputs[i].name, "' has ", array.shape()[0], " rows, and the run takes exactly ",
                     shape[0], ". Give batches of that size, or export with an example of this one."));
    }
    ordered.push_back(array.Cast(inputs[i].type.dtype));
  }
  return ordered;
}

void RefuseUnusedWeights(const std::string& name, const Tensor& array, const std::vector<ValueInfo>& inputs) {
  const bool holds_weights =
      absl::StrContainsIgnoreCase(name, "sample_weight") || absl::StrContainsIgnoreCase(name, "class_weight");
  if (!holds_weights || std::ranges::count(inputs, name, &ValueInfo::name) > 0 ||
      GapBetween(array, Tensor::Filled(array.dtype(), array.shape(), 1)).unequal == 0)
    return;
  Refuse(Unsupported(
      "the run's loss does not read the array '", name,
      "'. Leave it out to train without weights; or resume in your framework, or export a loss that takes it."));
}

void Dataset::Column::Add(const Tensor& shard) {
  const auto row_type = [](const Tensor& each) { return TypeText(each.Rows(0, 0)); };
  if (!shards.empty() && (ends.empty() || shard.shape().empty() || row_type(shard) != row_type(shards[0])))
    Refuse(Invalid("it is ", TypeText(shards[0]), " in one file and ", TypeText(shard),
                   " in another. Only the number of rows may differ."));
  if (!shard.shape().empty()) ends.push_back((ends.empty() ? 0 : ends.back()) + shard.shape()[0]);
  // A copy outlasts a change of the file.
  constexpr size_t kLargestCopied = size_t{64} << 20;
  const size_t row_bytes = shard.byte_size() / std::max<int64_t>(shard.shape().empty() ? 1 : shard.shape()[0], 1);
  const Tensor flat = shard.Flat().Reshaped(shard.shape());
  shards.push_back(ends.empty() || ends.back() * row_bytes <= kLargestCopied ? flat.Owned() : flat);
  flat.Contiguous().ReleaseNow();
}

Tensor Dataset::Column::Gather(std::span<const int64_t> rows) const {
  if (ends.empty()) return shards[0].Cast(dtype);
  Shape shape = shards[0].shape();
  shape[0] = 1;
  const size_t row_bytes = ElementCount(shape) * SizeOf(shards[0].dtype());
  // In the order of the files, so that only one at a time has pages in memory.
  std::vector<size_t> places(rows.size());
  std::iota(places.begin(), places.end(), 0);
  std::ranges::sort(places, {}, [&](size_t place) { return rows[place]; });
  std::string gathered(rows.size() * row_bytes, '\0');
  for (auto place = places.begin(); place != places.end();) {
    const size_t shard = std::ranges::upper_bound(ends, rows[*place]) - ends.begin();
    const int64_t first_row = shard > 0 ? ends[shard - 1] : 0;
    const Bytes bytes = shards[shard].Contiguous();
    for (; place != places.end() && rows[*place] < ends[shard]; ++place) {
      const std::string_view row = bytes.view().substr((rows[*place] - first_row) * row_bytes, row_bytes);
      row.copy(&gathered[*place * row_bytes], row_bytes);
      bytes.Release(row);
    }
    bytes.Verify();
    bytes.ReleaseNow();
  }
  shape[0] = std::ssize(rows);
  return Tensor::View(shards[0].dtype(), shape, Bytes(std::move(gathered))).Cast(dtype);
}

Dataset Dataset::Open(const DataFiles& files, const std::vector<ValueInfo>& inputs, size_t model_input_count,
                      int64_t batch_size) {
  for (const auto& [name, array] : files.arrays) {
    if (array.ok()) RefuseUnusedWeights(name, *array, inputs);
  }
  for (const auto& [name, shards] : files.later_shards) {
    for (const Tensor& shard : shards) RefuseUnusedWeights(name, shard, inputs);
  }
  Dataset dataset;
  std::string first_name;
  Ints first_ends;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto [name, array] = ArrayFor(files.arrays, inputs, i, model_input_count);
    const std::string place = absl::StrCat("the array '", name, "'");
    Column& column = dataset.columns_.emplace_back(inputs[i].type.dtype);
    column.Add(array);
    for (const Tensor& shard :
         files.later_shards.contains(name) ? files.later_shards.at(name) : std::vector<Tensor>()) {
      const Tensor fitted = ArrayFor({{name, shard}}, inputs, i, model_input_count).tensor;
      At(place, [&] { column.Add(fitted); });
    }
    if (column.ends.empty()) continue;

    const int64_t rows = column.ends.back();
    if (rows == 0) Refuse(Invalid(place, " has no rows. Give at least one sample."));
    if (first_name.empty()) {
      first_name = name;
      first_ends = column.ends;
      dataset.rows_ = rows;
    }
    if (rows != dataset.rows_)
      Refuse(Invalid(place, " has ", rows, " rows, but '", first_name, "' has ", dataset.rows_,
                     ". Give each sample a row in every array."));
    if (column.ends.size() > 1 && first_ends.size() == column.ends.size() && first_ends != column.ends)
      Refuse(Invalid(place, " must have as many rows as '", first_name,
                     "' in each file, or the samples would be mixed up."));
    const int64_t fixed = inputs[i].type.shape.value_or(Shape{-1})[0];
    dataset.takes_any_batch_size_ &= fixed < 0;
    if (fixed >= 0 && (fixed != batch_size || rows % batch_size != 0)) {
      Refuse(Invalid(place, ": the graph takes batches of exactly ", fixed,
                     ". Use that --batch-size, and a multiple of it in rows."));
    }
  }
  if (first_name.empty()) dataset.rows_ = 1;
  return dataset;
}

uint64_t Dataset::ChecksumOf(bool as_stored) const {
  Ints checksums;
  for (const Column& column : columns_) {
    const RunningChecksum checksum = Xxh3();
    for (const Tensor& shard : column.shards) {
      (as_stored ? shard : shard.Cast(column.dtype)).ForEachChunk([&](std::string_view chunk) { checksum(chunk); });
      shard.Contiguous().ReleaseNow();
    }
    checksums.push_back(static_cast<int64_t>(checksum({})));
  }
  return Tensor::FromInts({std::ssize(checksums)}, checksums).Checksum();
}

std::vector<Tensor> Dataset::Batch(std::span<const int64_t> rows) const {
  std::vector<Tensor> batch;
  for (const Column& column : columns_) batch.push_back(column.Gather(rows));
  return batch;
}

}  // namespace onnx_resume
