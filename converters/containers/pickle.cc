#include "converters/containers/pickle.h"

#include <absl/container/flat_hash_map.h>
#include <absl/strings/numbers.h>
#include <absl/strings/strip.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/refusal.h"

namespace onnx_resume {
namespace {

using Kind = Pickled::Kind;

constexpr int kMaxJsonDepth = 16;
constexpr size_t kMaxJsonKeys = 2000;

const Pickled& None() {
  static const Pickled none;
  return none;
}

[[noreturn]] void RefusePickle(std::string_view cause) {
  Refuse(Corrupt("the pickle is ", cause, ". Copy or save the file again."));
}

std::string Latin1FromUtf8(std::string_view text) {
  std::string bytes;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto lead = static_cast<unsigned char>(text[i]);
    bytes += static_cast<char>(lead >= 0x80 && i + 1 < text.size() ? (lead << 6) | (text[++i] & 0x3f) : lead);
  }
  return bytes;
}

// The opcodes are those of Python's pickletools.
class Machine {
 public:
  Machine(PickleStore& store, std::string_view bytes, size_t& position, size_t most_objects)
      : store_(store), bytes_(bytes), position_(position), start_(position), most_objects_(most_objects) {}

  Pickled& Run() {
    for (char opcode = 0; (opcode = Take(1)[0]) != '.';) {
      if (PushValue(opcode) || FillContainer(opcode) || Record(opcode) || Shuffle(opcode)) continue;
      Refuse(Corrupt("the pickle has an unknown opcode at offset ", position_ - 1,
                     ". It is damaged, or comes from joblib; save the model with its framework's own call."));
    }
    return Pop();
  }

 private:
  std::string_view Take(uint64_t length) {
    if (length > bytes_.size() - position_) RefusePickle("cut short");
    position_ += length;
    return bytes_.substr(position_ - length, length);
  }

  uint64_t Unsigned(size_t width) {
    uint64_t number = 0;
    std::memcpy(&number, Take(width).data(), width);
    return number;
  }

  std::string_view Line() {
    return absl::StripSuffix(Take(std::min(bytes_.find('\n', position_), bytes_.size()) - position_ + 1), "\n");
  }

  // A real list, such as a sampler's order, spends several bytes on each item.
  void Limit(size_t count) const {
    const size_t most = std::max(most_objects_, std::min((position_ - start_) / 4, limits::kMostPickleObjects));
    if (count <= most) return;
    Refuse(Invalid("the pickle has more than ", most,
                   " objects, which is the limit. Save only the states of the model and the optimizer."));
  }

  Pickled* New(Pickled object) {
    Limit(++objects_);
    return &store_.Add(std::move(object));
  }

  void Push(Pickled* object) {
    Limit(stack_.size());
    Limit(++references_ / 4);
    stack_.push_back(object);
  }
  void Push(Pickled object) { Push(New(std::move(object))); }
  void PushText(Kind kind, size_t width) { Push({.kind = kind, .text = Take(Unsigned(width))}); }

  // Before protocol 2, a bool is an integer with a leading 0.
  void PushIntLine(std::string_view line) {
    if (line == "00" || line == "01") return Push({.kind = Kind::kBool, .integer = line == "01"});
    PushInt(std::strtoll(std::string(line).c_str(), nullptr, 10));
  }

  // Shapes and strides repeat a few numbers many times.
  void PushInt(int64_t number) {
    constexpr size_t kMostShared = 65'536;
    if (integers_.size() >= kMostShared && !integers_.contains(number))
      return Push({.kind = Kind::kInt, .integer = number});
    Pickled*& shared = integers_[number];
    if (!shared) shared = New({.kind = Kind::kInt, .integer = number});
    Push(shared);
  }

  // A wider number, such as a seed, keeps its low bytes.
  void PushLong(std::string_view digits) {
    int64_t number = !digits.empty() && (digits.back() & 0x80) != 0 ? -1 : 0;
    digits.copy(reinterpret_cast<char*>(&number), sizeof(number));
    PushInt(number);
  }

  Pickled& Top() {
    if (stack_.size() <= (marks_.empty() ? 0 : marks_.back())) RefusePickle("damaged");
    return *stack_.back();
  }

  Pickled& Pop() {
    Pickled& top = Top();
    stack_.pop_back();
    return top;
  }

  std::vector<const Pickled*> PopItems(size_t count) {
    std::vector<const Pickled*> items(count);
    while (count-- > 0) items[count] = &Pop();
    return items;
  }

  std::vector<const Pickled*> PopToMark() {
    if (marks_.empty()) RefusePickle("damaged");
    std::vector<const Pickled*> items = PopItems(stack_.size() - marks_.back());
    marks_.pop_back();
    return items;
  }

  void Append(const std::vector<const Pickled*>& items) {
    Top().items.insert(Top().items.end(), items.begin(), items.end());
  }

  void SetItems(const std::vector<const Pickled*>& items) {
    for (size_t i = 0; i + 1 < items.size(); i += 2) Top().entries.emplace_back(items[i], items[i + 1]);
  }

  void PushGlobal(std::string_view module, std::string_view name) {
    constexpr size_t kLongestName = 256;
    objects_ += (std::min(module.size(), kLongestName) + std::min(name.size(), kLongestName)) / 32;
    Push({.kind = Kind::kGlobal,
          .text = store_.Keep(absl::StrCat(module.substr(0, kLongestName), ".", name.substr(0, kLongestName)))});
  }

  void PushCall() {
    constexpr size_t kMostArguments = 32;
    const std::vector<const Pickled*> parts = PopItems(2);
    std::vector<const Pickled*> arguments = parts[1]->items.size() <= kMostArguments ? parts[1]->items : None().items;
    objects_ += arguments.size() / 8;
    Push({.kind = Kind::kCall, .text = parts[0]->text, .items = std::move(arguments)});
  }

  void Recall(uint64_t key) {
    if (key >= memo_.size() || !memo_[key]) RefusePickle("damaged");
    Push(memo_[key]);
  }

  // Python numbers them in order.
  void Remember(uint64_t key) {
    Limit(key);
    if (key >= memo_.size()) memo_.resize(key + 1);
    memo_[key] = &Top();
  }

  // clang-format off
  bool PushValue(char opcode) {
    switch (opcode) {
      case 'N': Push(Pickled{}); break;
      case '\x88': case '\x89': Push({.kind = Kind::kBool, .integer = opcode == '\x88'}); break;
      case 'K': PushInt(static_cast<int64_t>(Unsigned(1))); break;
      case 'M': PushInt(static_cast<int64_t>(Unsigned(2))); break;
      case 'J': PushLong(Take(4)); break;
      case '\x8a': PushLong(Take(Unsigned(1))); break;
      case '\x8b': PushLong(Take(Unsigned(4))); break;
      case 'I': PushIntLine(Line()); break;
      case 'G': Push({.kind = Kind::kFloat, .number = std::bit_cast<double>(__builtin_bswap64(Unsigned(8)))}); break;
      case '\x8c': case 'U': PushText(Kind::kText, 1); break;
      case 'X': case 'T': PushText(Kind::kText, 4); break;
      case '\x8d': PushText(Kind::kText, 8); break;
      case 'C': PushText(Kind::kBytes, 1); break;
      case 'B': PushText(Kind::kBytes, 4); break;
      case '\x8e': case '\x96': PushText(Kind::kBytes, 8); break;
      default: return false;
    }
    return true;
  }

  bool FillContainer(char opcode) {
    switch (opcode) {
      case ']': case ')': case '\x8f': Push({.kind = Kind::kList}); break;
      case '}': Push({.kind = Kind::kDict}); break;
      case '\x85': case '\x86': case '\x87': Push({.kind = Kind::kList, .items = PopItems(opcode - '\x84')}); break;
      case 't': case 'l': case '\x91': Push({.kind = Kind::kList, .items = PopToMark()}); break;
      case 'a': Append(PopItems(1)); break;
      case 'e': case '\x90': Append(PopToMark()); break;
      case 's': SetItems(PopItems(2)); break;
      case 'u': SetItems(PopToMark()); break;
      default: return false;
    }
    return true;
  }

  bool Record(char opcode) {
    switch (opcode) {
      case 'c': { const std::string_view module = Line(); PushGlobal(module, Line()); break; }
      case '\x93': { const auto parts = PopItems(2); PushGlobal(parts[0]->text, parts[1]->text); break; }
      case '\x92': Pop(); PushCall(); break;
      case 'R': case '\x81': PushCall(); break;
      case 'b': { const Pickled& state = Pop(); Top().state = &state; break; }
      case 'Q': Push({.kind = Kind::kPersistentId, .items = PopItems(1)}); break;
      default: return false;
    }
    return true;
  }

  bool Shuffle(char opcode) {
    switch (opcode) {
      case '\x80': Take(1); break;
      case '\x95': Take(8); break;
      case '\x98': break;
      case '(': Limit(marks_.size()); marks_.push_back(stack_.size()); break;
      case '0': Pop(); break;
      case '1': PopToMark(); break;
      case '2': Push(&Top()); break;
      case 'q': Remember(Unsigned(1)); break;
      case 'r': Remember(Unsigned(4)); break;
      case '\x94': Remember(memo_.size()); break;
      case 'h': Recall(Unsigned(1)); break;
      case 'j': Recall(Unsigned(4)); break;
      default: return false;
    }
    return true;
  }
  // clang-format on

  PickleStore& store_;
  std::string_view bytes_;
  size_t& position_;
  size_t start_;
  size_t most_objects_;
  size_t objects_ = 0;  // A large one counts as several.
  size_t references_ = 0;
  std::vector<Pickled*> stack_;
  std::vector<size_t> marks_;
  std::vector<Pickled*> memo_;
  absl::flat_hash_map<int64_t, Pickled*> integers_;
};

// The standard library's own ways of writing bytes and dicts. They copy their argument, which a real pickle uses once.
void ReviseStandard(Pickled& object, PickleStore& store, size_t& may_copy) {
  if (!object.is(Kind::kCall)) return;
  if (!object.items.empty() && (object.text == "_codecs.encode" || object.text.starts_with("collections."))) {
    const Pickled& argument = *object.items[0];
    const size_t size = argument.text.size() + argument.items.size() + argument.entries.size();
    if (size > may_copy) RefusePickle("damaged");
    may_copy -= size;
  }
  if (object.text == "_codecs.encode" && !object.items.empty()) {
    object = {.kind = Kind::kBytes, .text = store.Keep(Latin1FromUtf8(object.items[0]->text))};
  } else if (object.text.starts_with("collections.") && object.text != "collections.deque") {
    object.kind = Kind::kDict;
    if (object.items.empty()) return;
    if (object.entries.empty()) object.entries = object.items[0]->entries;
    for (const Pickled* pair : object.items[0]->items) object.entries.emplace_back(&pair->Item(0), &pair->Item(1));
  }
}

}  // namespace

const Pickled& Pickled::operator[](std::string_view key) const {
  for (const auto& [name, value] : kind == Kind::kCall && state ? state->entries : entries) {
    if (name->is(Kind::kText) && name->text == key) return *value;
  }
  return None();
}

const Pickled& Pickled::Item(size_t index) const {
  if (index >= items.size()) RefusePickle("damaged");
  return *items[index];
}

Ints Pickled::Integers() const {
  if (items.size() > limits::kTensorRank)
    Refuse(Corrupt("a tensor has ", items.size(), " axes, and the limit is ", limits::kTensorRank,
                   "; the file is damaged"));
  Ints integers;
  for (const Pickled* item : items) integers.push_back(item->integer);
  return integers;
}

std::string Pickled::KeyText() const {
  return is(Kind::kInt) ? absl::StrCat(integer) : is(Kind::kFloat) ? DumpJson(number) : std::string(text);
}

Pickled& PickleStore::Read(const Bytes& bytes, size_t& position, absl::FunctionRef<void(Pickled&)> revise,
                           size_t most_objects) {
  const size_t start = position;
  const size_t first = objects_.size();
  Pickled& root = Machine(*this, sources_.emplace_back(bytes).view(), position, most_objects).Run();
  size_t may_copy = 2 * (position - start);
  for (size_t i = first, end = objects_.size(); i < end; ++i) {
    ReviseStandard(objects_[i], *this, may_copy);
    revise(objects_[i]);
  }
  return root;
}

bool LooksLikePickle(std::string_view bytes) {
  return bytes.size() > 2 && bytes[0] == '\x80' && bytes[1] >= 2 && bytes[1] <= 5;
}

std::vector<Bytes> ByteStringsOfPickle(const Bytes& bytes) {
  std::vector<Bytes> found;
  size_t position = 0;
  PickleStore().Read(bytes, position, [&](const Pickled& object) {
    if (!object.is(Kind::kBytes)) return;
    const auto offset =
        reinterpret_cast<uintptr_t>(object.text.data()) - reinterpret_cast<uintptr_t>(bytes.view().data());
    found.push_back(offset < bytes.size() ? bytes.Slice(offset, object.text.size()) : Bytes(std::string(object.text)));
  });
  return found;
}

void CopyBudget::Take(std::string_view text) {
  if ((values_ += 1 + text.size() / 64) > limits::kPickleObjects)
    Refuse(Invalid("the pickle repeats its parts into more than ", limits::kPickleObjects,
                   " objects, which is the limit."));
}

Json CopyBudget::Copy(const Pickled& object, int depth) {
  Take(object.text);
  if (depth > kMaxJsonDepth) return nullptr;
  Json json;
  switch (object.kind) {
    case Kind::kBool: return object.integer != 0;
    case Kind::kInt: return object.integer;
    case Kind::kFloat: return object.number;
    case Kind::kText: return object.text;
    case Kind::kTensor: return object.tensor->count() == 1 ? Json(object.tensor->Item()) : Json();
    case Kind::kList:
      json = Json::array();
      for (const Pickled* item : object.items) json.push_back(Copy(*item, depth + 1));
      return json;
    case Kind::kDict:
      if (object.entries.size() > kMaxJsonKeys) return nullptr;
      json = Json::object();
      for (const auto& [key, value] : object.entries) {
        Take(key->text);
        json[key->KeyText()] = Copy(*value, depth + 1);
      }
      return json;
    case Kind::kCall:
      if (object.state) return Copy(*object.state, depth + 4);
      return !object.items.empty() && object.items.back()->is(Kind::kText) ? Copy(*object.items.back(), depth) : Json();
    default: return nullptr;
  }
}

Json ToJson(const Pickled& object) { return CopyBudget().ToJson(object); }

}  // namespace onnx_resume
