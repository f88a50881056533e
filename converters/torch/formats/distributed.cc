// torch.distributed.checkpoint: `.metadata` says where the pieces are, and each piece is a file of torch.save's.
#include <algorithm>
#include <cstring>
#include <map>

#include "base/folder.h"
#include "base/refusal.h"
#include "converters/torch/formats/formats.h"

namespace onnx_resume::torch {
namespace {

using Kind = Pickled::Kind;

constexpr size_t kMaxNesting = 32;

// A torch.Size is a call on a tuple.
Ints SizeOf(const Pickled& size) { return size.is(Kind::kCall) ? size.Item(0).Integers() : size.Integers(); }

struct Piece {
  Ints offsets;
  Tensor tensor;
};

[[noreturn]] void RefuseGaps() {
  Refuse(Corrupt("its pieces do not add up to it. Copy the files of all ranks, from one save."));
}

bool Overlap(const Piece& a, const Piece& b) {
  for (size_t axis = 0; axis < a.offsets.size(); ++axis) {
    if (a.offsets[axis] >= b.offsets[axis] + b.tensor.shape()[axis] ||
        b.offsets[axis] >= a.offsets[axis] + a.tensor.shape()[axis])
      return false;
  }
  return true;
}

void CopyInto(std::string& whole, const Shape& shape, const Piece& piece) {
  const Shape& extents = piece.tensor.shape();
  const size_t width = onnx_resume::SizeOf(piece.tensor.dtype());
  std::string bytes(piece.tensor.byte_size(), '\0');
  piece.tensor.CopyTo(bytes.data());
  for (int64_t row = 0; row * extents.back() < piece.tensor.count(); ++row) {
    int64_t target = piece.offsets.back();
    int64_t stride = shape.back();
    int64_t rest = row;
    for (size_t axis = shape.size() - 1; axis-- > 0; rest /= extents[axis], stride *= shape[axis]) {
      target += (piece.offsets[axis] + rest % extents[axis]) * stride;
    }
    std::memcpy(&whole[target * width], &bytes[row * extents.back() * width], extents.back() * width);
  }
}

// The pieces are sorted by their offsets. Those that are whole rows simply follow each other.
void Stream(const Shape& shape, const std::vector<Piece>& pieces, ChunkSink sink) {
  constexpr int64_t kBandBytes = int64_t{16} << 20;
  const auto row_bytes =
      static_cast<int64_t>(ElementCount(shape) / shape[0] * onnx_resume::SizeOf(pieces[0].tensor.dtype()));
  if (std::ranges::all_of(pieces, [&](const Piece& piece) {
        return std::equal(shape.begin() + 1, shape.end(), piece.tensor.shape().begin() + 1);
      })) {
    for (const Piece& piece : pieces) piece.tensor.ForEachChunk(sink);
    return;
  }
  std::string band;
  for (int64_t first = 0, last = 0; first < shape[0]; first = last) {
    last = std::min(shape[0], first + std::max<int64_t>(kBandBytes / row_bytes, 1));
    band.resize((last - first) * row_bytes);
    for (Piece piece : pieces) {
      const int64_t begin = std::max(first, piece.offsets[0]);
      const int64_t end = std::min(last, piece.offsets[0] + piece.tensor.shape()[0]);
      if (begin >= end) continue;
      piece.tensor = piece.tensor.Rows(begin - piece.offsets[0], end - piece.offsets[0]);
      piece.offsets[0] = begin - first;
      CopyInto(band, shape, piece);
    }
    sink(band);
  }
}

Tensor Assemble(const Shape& shape, std::vector<Piece> pieces) {
  if (pieces.empty() || !IsStatic(shape)) RefuseGaps();
  const DType dtype = pieces[0].tensor.dtype();
  double missing = 1;
  for (const int64_t extent : shape) missing *= static_cast<double>(extent);
  for (const auto& [offsets, tensor] : pieces) {
    if (tensor.dtype() != dtype || tensor.shape().size() != shape.size() || offsets.size() != shape.size())
      RefuseGaps();
    for (size_t axis = 0; axis < shape.size() && tensor.count() > 0; ++axis) {
      if (offsets[axis] < 0 || offsets[axis] > shape[axis] - tensor.shape()[axis]) RefuseGaps();
    }
    missing -= static_cast<double>(tensor.count());
  }
  if (missing != 0) RefuseGaps();
  if (ElementCount(shape) == 0) return Tensor::View(dtype, shape, Bytes());
  std::erase_if(pieces, [](const Piece& piece) { return piece.tensor.count() == 0; });
  if (pieces.size() == 1) return pieces[0].tensor;
  std::ranges::sort(pieces, {}, &Piece::offsets);
  for (auto a = pieces.begin(); a != pieces.end(); ++a) {
    for (auto b = a + 1; b != pieces.end() && b->offsets[0] < a->offsets[0] + a->tensor.shape()[0]; ++b) {
      if (Overlap(*a, *b)) RefuseGaps();
    }
  }
  return Tensor::Streamed(dtype, shape, [shape, pieces](ChunkSink sink) { return Stream(shape, pieces, sink); });
}

class ShardReader {
 public:
  ShardReader(std::filesystem::path folder, PickleStore& store)
      : folder_(std::move(folder)), store_(store), root_(store.Add({.kind = Kind::kDict})) {}

  const Pickled& Read() {
    size_t position = 0;
    const Pickled& metadata =
        store_.Read(Bytes::MapFile(folder_ / ".metadata"), position, [](Pickled&) {}, limits::kShardMetadataObjects);
    for (const auto& [index, place] : metadata["storage_data"].entries)
      places_[{(*index)["fqn"].text, SizeOf((*index)["offset"])}] = place;
    std::map<std::string_view, const Pickled*> described;
    for (const auto& [key, description] : metadata["state_dict_metadata"].entries) described[key->text] = description;
    // The nesting also has the order of the state dict, which the descriptions of several ranks do not.
    for (const auto& [key, path] : metadata["planner_data"].entries) {
      if (const auto entry = described.extract(key->text)) Put(path->items, Value(key->text, *entry.mapped()));
    }
    for (const auto& [key, description] : metadata["state_dict_metadata"].entries) {
      if (described.contains(key->text)) Put({key}, Value(key->text, *description));
    }
    return root_;
  }

 private:
  const Pickled& Load(std::string_view key, const Ints& offsets) {
    const auto found = places_.find({key, offsets});
    if (found == places_.end()) RefuseGaps();
    const Pickled& place = *found->second;
    if (!place["transform_descriptors"].items.empty())
      Refuse(Unsupported("it is compressed by an extension. Save it without one."));
    const std::string name(place["relative_path"].text);
    if (!files_.contains(name)) files_[name] = MapBeside(folder_ / ".metadata", name);
    return ReadTorchSave(files_[name].Slice(place["offset"].integer, place["length"].integer), store_);
  }

  const Pickled* Value(std::string_view key, const Pickled& description) {
    return At(key, [&]() -> const Pickled* {
      if (!description.text.ends_with("TensorStorageMetadata")) return &Load(key, {});
      std::vector<Piece> pieces;
      for (const Pickled* chunk : description["chunks"].items) {
        const Ints offsets = SizeOf((*chunk)["offsets"]);
        const Pickled& piece = Load(key, offsets);
        if (!piece.tensor) return &piece;
        pieces.push_back({offsets, *piece.tensor});
      }
      return &store_.AddTensor(Assemble(SizeOf(description["size"]), pieces));
    });
  }

  // A number on the path is a position in a list.
  void Put(const std::vector<const Pickled*>& path, const Pickled* value) {
    if (path.size() > kMaxNesting) Refuse(Invalid("the state is nested more than ", kMaxNesting, " deep"));
    Pickled* parent = &root_;
    for (size_t i = 0; i < path.size(); ++i) {
      const bool last = i + 1 == path.size();
      Pickled*& child = children_[{parent, path[i]->KeyText()}];
      if (!child) {
        child = &store_.Add(last ? *value : Pickled{.kind = path[i + 1]->is(Kind::kInt) ? Kind::kList : Kind::kDict});
        if (parent->is(Kind::kList)) parent->items.push_back(child);
        if (parent->is(Kind::kDict)) parent->entries.emplace_back(path[i], child);
      }
      parent = child;
    }
  }

  std::filesystem::path folder_;
  PickleStore& store_;
  Pickled& root_;
  std::map<std::pair<std::string_view, Ints>, const Pickled*> places_;
  std::map<std::string, Bytes> files_;
  std::map<std::pair<const Pickled*, std::string>, Pickled*> children_;
};

}  // namespace

const Pickled& ReadDistributed(const std::filesystem::path& path, PickleStore& store) {
  return ShardReader(IsFile(path) ? path.parent_path() : path, store).Read();
}

}  // namespace onnx_resume::torch
