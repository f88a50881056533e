// Pickles as data. Nothing is imported or called: a call becomes a record of its name and its arguments.
#pragma once

#include <deque>
#include <memory>
#include <memory_resource>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "base/limits.h"
#include "base/platform/system.h"
#include "base/tensor.h"

namespace onnx_resume {

// Objects may refer to each other in cycles.
struct Pickled {
  enum class Kind : uint8_t {
    kNone,
    kBool,
    kInt,
    kFloat,
    kText,
    kBytes,
    kList,
    kDict,
    kGlobal,
    kCall,
    kPersistentId,
    kTensor
  };

  Kind kind = Kind::kNone;
  int64_t integer = 0;
  double number = 0;
  std::string_view text = {};              // Also bytes, and the "module.name" of a global or of what a call names.
  std::vector<const Pickled*> items = {};  // Of a list, a tuple or a set; or a call's arguments.
  std::vector<std::pair<const Pickled*, const Pickled*>> entries = {};
  const Pickled* state = nullptr;
  std::shared_ptr<const Tensor> tensor = {};  // Set by a reader that knows the record.

  // The entry of a dict or the attribute of an object; None if there is no such thing.
  const Pickled& operator[](std::string_view key) const;
  // Refuses an index out of range.
  const Pickled& Item(size_t index) const;
  // A shape or strides.
  Ints Integers() const;
  // A key, whether it is text or a number.
  std::string KeyText() const;
  bool is(Kind other) const { return kind == other; }
};

// Owns objects, and the bytes that their texts lie in.
class PickleStore {
 public:
  // Reads the pickle at `position`, and moves that past it. `revise` may rewrite each record, after those inside it.
  Pickled& Read(
      const Bytes& bytes, size_t& position, absl::FunctionRef<void(Pickled&)> revise = [](Pickled&) {},
      size_t most_objects = limits::kPickleObjects);

  Pickled& Add(Pickled object) { return objects_.emplace_back(std::move(object)); }
  Pickled& AddText(std::string text) { return Add({.kind = Pickled::Kind::kText, .text = Keep(std::move(text))}); }
  Pickled& AddTensor(const Tensor& tensor) {
    return Add({.kind = Pickled::Kind::kTensor, .tensor = std::make_shared<Tensor>(tensor)});
  }
  std::string_view Keep(std::string text) { return texts_.emplace_back(std::move(text)); }

 private:
  std::pmr::monotonic_buffer_resource arena_{platform::AlignedMemory()};
  std::pmr::deque<Pickled> objects_{&arena_};
  std::deque<std::string> texts_;
  std::vector<Bytes> sources_;
};

// From protocol 2 on.
bool LooksLikePickle(std::string_view bytes);

// Every byte string in the pickle, in order.
std::vector<Bytes> ByteStringsOfPickle(const Bytes& bytes);

// Plain data as it is, an object as its attributes, an enum as its value, a tensor of one element as its number,
// and anything else as null.
Json ToJson(const Pickled& object);

// A pickle can name one object many times, so whoever copies from it counts the copies.
class CopyBudget {
 public:
  void Take(std::string_view text);
  Json ToJson(const Pickled& object) { return Copy(object, 0); }

 private:
  Json Copy(const Pickled& object, int depth);

  size_t values_ = 0;
};

}  // namespace onnx_resume
