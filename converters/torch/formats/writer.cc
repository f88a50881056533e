#include "converters/torch/formats/writer.h"

#include <absl/strings/numbers.h>

#include <bit>

#include "base/refusal.h"
#include "converters/containers/zip_writer.h"
#include "converters/torch/formats/formats.h"

namespace onnx_resume::torch {
namespace {

template <typename Number>
std::string_view BytesOf(const Number& number) {
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

}  // namespace

void SaveWriter::Dict(absl::FunctionRef<void()> entries) {
  pickle_ += "}(";
  entries();
  pickle_ += 'u';
}

void SaveWriter::List(absl::FunctionRef<void()> items) {
  pickle_ += "](";
  items();
  pickle_ += 'e';
}

void SaveWriter::Tuple(const Json& items) {
  pickle_ += '(';
  for (const Json& item : items) Value(item);
  pickle_ += 't';
}

void SaveWriter::Text(std::string_view text) {
  absl::StrAppend(&pickle_, "X", BytesOf(static_cast<uint32_t>(text.size())), text);
}

void SaveWriter::Entries(const Json& object) {
  for (const auto& [key, value] : object.items()) Member(key, value);
}

void SaveWriter::Global(std::string_view name) {
  const size_t dot = name.rfind('.');
  absl::StrAppend(&pickle_, "c", name.substr(0, dot), "\n", name.substr(dot + 1), "\n");
}

// JSON has neither tuples nor numbers as keys, which these few settings are.
void SaveWriter::Member(const std::string& key, const Json& value) {
  Text(key);
  if (value.is_array() &&
      (key == "betas" || key == "eps" || key == "etas" || key == "step_sizes" || key == "ns_coefficients"))
    return Tuple(value);
  if (key != "milestones" || !value.is_object()) return Value(value);
  Global("collections.Counter");
  Dict([&] {
    for (const auto& [milestone, count] : value.items()) {
      Value(ParseJson(milestone));
      Value(count);
    }
  });
  pickle_ += "\x85R";
}

void SaveWriter::Value(const Json& value) {
  if (value.is_string()) return Text(value.get_ref<const std::string&>());
  if (value.contains(kFloatTag)) {
    double number = 0;
    if (!absl::SimpleAtod(TextMember(value, kFloatTag), &number)) RefuseMalformed(DumpJson(value) + " is no number");
    return Value(Json(number));
  }
  if (value.is_object()) {
    Dict([&] {
      for (const auto& [key, member] : value.items()) Member(key, member);
    });
  } else if (value.is_array()) {
    List([&] {
      for (const Json& item : value) Value(item);
    });
  } else if (value.is_number_float()) {
    absl::StrAppend(&pickle_, "G", BytesOf(__builtin_bswap64(std::bit_cast<uint64_t>(value.get<double>()))));
  } else if (value.is_number()) {
    absl::StrAppend(&pickle_, "\x8a\x08", BytesOf(value.get<int64_t>()));
  } else {
    pickle_ += value.is_null() ? 'N' : value == true ? '\x88' : '\x89';
  }
}

size_t SaveWriter::AddStorage(const Tensor& tensor) {
  storages_.push_back(StorageClassOf(tensor.dtype()).empty() ? tensor.Cast(DType::kInt64) : tensor);
  return storages_.size() - 1;
}

void SaveWriter::View(size_t storage) {
  const Tensor& tensor = storages_.at(storage);
  Global("torch._utils._rebuild_tensor_v2");
  pickle_ += "((";
  Text("storage");
  Global(StorageClassOf(tensor.dtype()));
  Text(absl::StrCat(storage));
  Text("cpu");
  Value(tensor.count());
  pickle_ += "tQ";
  Value(0);
  Tuple(tensor.shape());
  Tuple(RowMajorStrides(tensor.shape()));
  Value(false);
  Global("collections.OrderedDict");
  pickle_ += ")RtR";
}

void SaveWriter::Save(const std::filesystem::path& path) const {
  OutputFile file = OutputFile::Create(path);
  ZipWriter zip(file);
  zip.Add("archive/data.pkl", pickle_ + ".");
  zip.Add("archive/byteorder", "little");
  for (size_t i = 0; i < storages_.size(); ++i) {
    zip.Add(absl::StrCat("archive/data/", i), storages_[i].byte_size(),
            [&](ChunkSink sink) { return storages_[i].ForEachChunk(sink); });
  }
  zip.Add("archive/version", "3\n");
  zip.Finish();
  return file.Commit();
}

}  // namespace onnx_resume::torch
