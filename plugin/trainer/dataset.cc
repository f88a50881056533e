#include "plugin/trainer/dataset.h"

#include <absl/strings/match.h>
#include <absl/strings/str_join.h>

#include <algorithm>

#include "base/bands.h"
#include "base/refusal.h"
#include "converters/containers/npz.h"

namespace onnx_resume {
namespace {

std::string NameFor(const Arrays& arrays, const std::vector<ValueInfo>& inputs, size_t position, size_t model_inputs) {
  const std::string& name = inputs[position].name;
  const bool is_target = position >= model_inputs;
  const bool sole = (is_target ? inputs.size() - model_inputs : model_inputs) == 1;
  const std::string alias = is_target ? "y" : "x";
  if (arrays.contains(name)) return name;
  if (sole && arrays.contains(alias)) return alias;
  Strings present;
  for (const auto& [key, array] : arrays) present.push_back(key);

  Refuse(Invalid("there is no array '", name, sole && name != alias ? "' or '" + alias : "",
                 "'. The file has: ", absl::StrJoin(present, ", "), ". Save one with that name."));
}

// As in Keras, a last axis of length 1 may be there or not.
Tensor Fitted(const Tensor& array, const ValueInfo& input, bool is_target) {
  Shape shape = array.shape();
  if (!input.type.shape) return Tensor::View(array.dtype(), shape, array.Contiguous());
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
  return Tensor::View(array.dtype(), shape, array.Contiguous());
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
  Refuse(Unsupported("the run's loss does not read the array '", name,
                     "'. Leave it out to train without weights; or go on in your framework, or export a loss that "
                     "takes it."));
}

Dataset Dataset::Open(const std::filesystem::path& path, const Arrays& arrays, const std::vector<ValueInfo>& inputs,
                      size_t model_input_count, int64_t batch_size) {
  for (const auto& [name, array] : arrays) {
    if (array.ok()) At(path.string(), [&] { RefuseUnusedWeights(name, *array, inputs); });
  }
  Dataset dataset;
  std::string first_name;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const NamedTensor found = At(path.string(), [&] { return ArrayFor(arrays, inputs, i, model_input_count); });
    const auto& [name, array] = found;
    const std::string place = absl::StrCat(path.string(), ": the array '", name, "'");

    // A copy outlasts a change of the file.
    constexpr size_t kLargestCopied = size_t{64} << 20;
    dataset.columns_.push_back({array.byte_size() <= kLargestCopied ? array.Owned() : array, inputs[i].type.dtype});
    if (array.shape().empty()) continue;  // A foreign step may take a scalar, which every batch gets whole.

    const int64_t rows = array.shape()[0];
    if (rows == 0) Refuse(Invalid(place, " has no rows. Give at least one sample."));
    if (first_name.empty()) {
      first_name = name;
      dataset.rows_ = rows;
    }
    if (rows != dataset.rows_)
      Refuse(Invalid(place, " has ", rows, " rows, but '", first_name, "' has ", dataset.rows_,
                     ". Give each sample a row in every array."));
    const int64_t fixed = inputs[i].type.shape.value_or(Shape{-1})[0];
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
  for (const auto& [array, dtype] : columns_)
    checksums.push_back(static_cast<int64_t>((as_stored ? array : array.Cast(dtype)).Checksum()));
  return Tensor::FromInts({std::ssize(checksums)}, checksums).Checksum();
}

std::vector<Tensor> Dataset::Batch(std::span<const int64_t> rows) const {
  std::vector<Tensor> batch;
  for (const auto& [array, dtype] : columns_) {
    Shape shape = array.shape();
    const std::string_view all = array.Contiguous().view();
    std::string gathered(shape.empty() ? all : "");
    if (!shape.empty()) {
      const size_t row_bytes = all.size() / std::exchange(shape[0], std::ssize(rows));
      gathered.reserve(rows.size() * row_bytes);
      for (const int64_t row : rows) gathered += all.substr(row * row_bytes, row_bytes);
    }
    array.Verify();
    batch.push_back(Tensor::View(array.dtype(), shape, Bytes(std::move(gathered))).Cast(dtype));
  }
  return batch;
}

}  // namespace onnx_resume
