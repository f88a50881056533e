#include "converters/containers/msgpack.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_join.h>
#include <absl/strings/strip.h>

#include <msgpack.hpp>

#include "base/limits.h"
#include "converters/containers/computed.h"

namespace onnx_resume {
namespace {

constexpr size_t kDeepestTree = 64;
constexpr size_t kLongestKey = 256;
constexpr char kArrayExtension = 1;
constexpr char kScalarExtension = 3;

template <typename Visitor>
void ParseWhole(std::string_view bytes, Visitor& visitor) {
  size_t offset = 0;
  if (!msgpack::parse(bytes.data(), bytes.size(), offset, visitor) || offset != bytes.size())
    Refuse(Corrupt("it is cut short or damaged. Copy or save the checkpoint again."));
}

// NOLINTBEGIN(readability-identifier-naming,bugprone-derived-method-shadowing-base-method): the library calls these.

// An array is a list of its shape, the name of its type and its bytes.
struct ArrayVisitor : msgpack::null_visitor {
  bool start_array(uint32_t /*size*/) { return ++lists <= 2; }
  static bool start_map(uint32_t /*size*/) { return false; }
  static bool visit_negative_integer(int64_t /*extent*/) { return false; }
  bool visit_positive_integer(uint64_t extent) {
    shape.push_back(static_cast<int64_t>(extent));
    return shape.size() <= limits::kTensorRank;
  }
  bool visit_str(const char* text, uint32_t size) {
    type = {text, size};
    return true;
  }
  bool visit_bin(const char* data, uint32_t size) {
    content = {data, size};
    return true;
  }

  int lists = 0;
  Shape shape;
  std::string_view type;
  std::string_view content;
};

class TreeVisitor : public msgpack::null_visitor {
 public:
  explicit TreeVisitor(const Bytes& bytes) : bytes_(bytes), expansion_(bytes.size()) {}

  std::vector<TreeLeaf> leaves;

  bool start_map(uint32_t size) {
    if (is_key_) return false;
    if (size == 0) Add({});
    keys_.emplace_back();
    if (keys_.size() > kDeepestTree)
      Refuse(Invalid("it is nested more than ", kDeepestTree, " deep, which is the limit."));
    return true;
  }
  bool end_map() {
    keys_.pop_back();
    return true;
  }
  bool start_map_key() {
    is_key_ = true;
    return true;
  }
  bool end_map_key() {
    is_key_ = false;
    return true;
  }
  bool start_array(uint32_t size) {
    positions_.push_back(0);
    return start_map(size);
  }
  bool start_array_item() {
    keys_.back() = absl::StrCat(positions_.back()++);
    return true;
  }
  bool end_array() {
    positions_.pop_back();
    return end_map();
  }

  bool visit_str(const char* text, uint32_t size) {
    if (!is_key_) return Add({});
    keys_.back().assign(text, std::min<size_t>(size, kLongestKey));
    return size <= kLongestKey;
  }
  bool visit_positive_integer(uint64_t number) { return visit_negative_integer(static_cast<int64_t>(number)); }
  bool visit_negative_integer(int64_t number) {
    if (is_key_) keys_.back() = absl::StrCat(number);
    return is_key_ || Add(Tensor::FromInts({}, {&number, 1}));
  }
  bool visit_float32(float number) { return visit_float64(number); }
  bool visit_float64(double number) { return Add(Tensor::Scalar(DType::kFloat64, number)); }
  bool visit_nil() { return Add({}); }
  bool visit_boolean(bool /*flag*/) { return Add({}); }
  bool visit_bin(const char* /*data*/, uint32_t /*size*/) { return Add({}); }

  bool visit_ext(const char* data, uint32_t size) {
    if (size == 0 || (data[0] != kArrayExtension && data[0] != kScalarExtension)) return Add({});
    ArrayVisitor array;
    ParseWhole({data + 1, size - 1}, array);
    const std::string path = absl::StrJoin(keys_, "/");
    const DType dtype = DTypeFromName(array.type);
    if (dtype == DType::kUnknown)
      Refuse(Unsupported(path, " is of the type ", array.type.substr(0, 20), ", which a run cannot hold."));
    const Bytes content = array.content.empty()
                              ? Bytes()
                              : bytes_.Slice(array.content.data() - bytes_.view().data(), array.content.size());
    const Tensor tensor = At(path, [&] { return Tensor::View(dtype, array.shape, content); });
    return tensor.byte_size() == content.size() && Add(tensor);
  }

 private:
  bool Add(std::optional<Tensor> value) {
    if (leaves.size() == limits::kEntries)
      Refuse(Invalid("it has more than ", limits::kEntries, " entries, which is the limit."));
    leaves.push_back({absl::StrJoin(keys_, "/"), std::move(value)});
    // Each leaf repeats the keys above it.
    expansion_.Take(static_cast<double>(leaves.back().path.size()) * 16);
    return !is_key_;
  }

  const Bytes& bytes_;
  limits::Expansion expansion_;
  std::vector<std::string> keys_;
  std::vector<size_t> positions_;
  bool is_key_ = false;
};

// NOLINTEND(readability-identifier-naming,bugprone-derived-method-shadowing-base-method)

// An array of more than 1 GiB is a dict of a mark, its shape and its chunks.
std::vector<TreeLeaf> WithChunksJoined(const std::vector<TreeLeaf>& leaves) {
  std::vector<TreeLeaf> joined;
  for (auto leaf = leaves.begin(); leaf != leaves.end();) {
    std::string_view path = leaf->path;
    if (!absl::ConsumeSuffix(&path, "/__msgpack_chunked_array__")) {
      joined.push_back(*leaf++);
      continue;
    }
    Shape shape;
    std::vector<Tensor> chunks;
    for (++leaf; leaf != leaves.end() && leaf->value && leaf->path.starts_with(absl::StrCat(path, "/")); ++leaf) {
      const Tensor value = leaf->value.value_or(Tensor());
      const bool is_extent = leaf->path.starts_with(absl::StrCat(path, "/shape/")) && value.count() == 1;
      is_extent ? shape.push_back(value.ToInts()[0]) : chunks.push_back(value);
    }
    joined.push_back({std::string(path), At(path, [&] { return Joined(shape, chunks); })});
  }
  return joined;
}

}  // namespace

bool LooksLikeMsgpack(std::string_view bytes) {
  // A map, whose first key is a short word.
  const auto byte = [&](size_t at) { return at < bytes.size() ? static_cast<uint8_t>(bytes[at]) : uint8_t{0}; };
  const size_t key = byte(0) == 0xde ? 3 : 1;
  return (key == 3 || (byte(0) > 0x80 && byte(0) <= 0x8f)) && byte(key) > 0xa0 && byte(key) <= 0xbf &&
         absl::ascii_isgraph(byte(key + 1));
}

std::vector<TreeLeaf> ReadMsgpack(const Bytes& bytes) {
  TreeVisitor tree(bytes);
  ParseWhole(bytes.view(), tree);
  return WithChunksJoined(tree.leaves);
}

}  // namespace onnx_resume
