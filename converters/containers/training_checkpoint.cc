#include "converters/containers/training_checkpoint.h"

#include "base/folder.h"
#include "base/limits.h"
#include "training_checkpoint_generated.h"

namespace onnx_resume {
namespace {

template <typename Table>
using Tables = flatbuffers::Vector<flatbuffers::Offset<Table>>;

class FlatCheckpointReader {
 public:
  explicit FlatCheckpointReader(const std::filesystem::path& path)
      : path_(path), bytes_(Bytes::MapFile(path)), names_(bytes_.size()) {}

  TrainingCheckpoint Read() {
    const auto* start = reinterpret_cast<const uint8_t*>(bytes_.view().data());
    flatbuffers::Verifier::Options options;
    options.max_tables = 4 * limits::kEntries;
    flatbuffers::Verifier verifier(start, std::min<size_t>(bytes_.size(), options.max_size - 1), options);
    if (!stored::VerifyCheckpointBuffer(verifier) || !stored::GetCheckpoint(start)->weights())
      Refuse(Corrupt("it is cut short or damaged, or has over ", limits::kEntries, " weights. Copy or save it again."));
    const stored::Checkpoint& root = *stored::GetCheckpoint(start);
    if (root.version() != 1 && root.version() != 2)
      Refuse(Unsupported("it has the format version ", root.version(), ", and only 1 and 2 are supported."));
    TrainingCheckpoint checkpoint{
        .trained = {}, .frozen = {}, .has_only_names = root.weights()->has_only_names(), .groups = {}};
    if (checkpoint.has_only_names) return checkpoint;
    checkpoint.trained = ReadArrays(root.weights()->trained());
    checkpoint.frozen = ReadArrays(root.weights()->frozen());
    for (const stored::Group* group : ListOf(root.groups())) {
      auto& moments = checkpoint.groups.emplace_back(group->step(), group->first_rate()).moments;
      for (const stored::Moments* state : ListOf(group->states())) {
        auto& own = moments[NameIn(state->weight())];
        for (const auto& [name, tensor] : ReadArrays(state->moments())) own[name] = tensor;
      }
    }
    return checkpoint;
  }

 private:
  template <typename Table>
  static std::vector<const Table*> ListOf(const Tables<Table>* tables) {
    return tables ? std::vector<const Table*>(tables->begin(), tables->end()) : std::vector<const Table*>();
  }

  // Many tables may point at one long name.
  std::string NameIn(const flatbuffers::String* name) {
    names_.Take(name ? 16.0 * name->size() : 0);
    return flatbuffers::GetString(name);
  }

  Bytes ContentOf(const stored::Array& array) {
    if (const auto* content = array.content())
      return bytes_.Slice(reinterpret_cast<const char*>(content->data()) - bytes_.view().data(), content->size());
    if (array.outside_at() < 0) return {};
    if (outside_.size() == 0) outside_ = MapBeside(path_, path_.filename().string() + ".data");
    return outside_.Slice(array.outside_at(), outside_.size() - std::min<size_t>(array.outside_at(), outside_.size()));
  }

  std::vector<NamedTensor> ReadArrays(const Tables<stored::Array>* arrays) {
    std::vector<NamedTensor> tensors;
    for (const stored::Array* array : ListOf(arrays)) {
      const std::string name = NameIn(array->name());
      const DType dtype = DTypeFromOnnx(array->dtype());
      const size_t rank = array->shape() ? array->shape()->size() : 0;
      if (dtype == DType::kUnknown || rank > limits::kTensorRank)
        Refuse(Unsupported(name, " is not a numeric tensor, so a run cannot hold it."));
      // The verifier does not check that a list of int64 is aligned.
      Shape shape(rank);
      if (rank > 0) std::memcpy(shape.data(), array->shape()->Data(), rank * sizeof(int64_t));
      tensors.push_back({name, At(name, [&] { return Tensor::View(dtype, shape, ContentOf(*array)); })});
      total_ += static_cast<double>(tensors.back().tensor.byte_size());
      limits::Expansion(bytes_.size() + outside_.size()).Take(total_);
    }
    return tensors;
  }

  const std::filesystem::path& path_;
  Bytes bytes_;
  Bytes outside_;
  limits::Expansion names_;
  double total_ = 0;
};

}  // namespace

bool LooksLikeTrainingCheckpoint(std::string_view bytes) { return bytes.size() >= 8 && bytes.substr(4, 4) == "ODTC"; }

TrainingCheckpoint ReadTrainingCheckpoint(const std::filesystem::path& path) {
  return FlatCheckpointReader(path).Read();
}

}  // namespace onnx_resume
