#include "converters/containers/pickle.h"

#include <cstring>
#include <map>

#include "optimizers/support/status.h"

namespace onnx_resume {
namespace {

// What follows an opcode, as Python's pickletools lists it.
struct Operand {
  enum class Kind : uint8_t { kFixed, kLines, kCounted, kBytes, kText };
  Kind kind;
  size_t size;  // Bytes, lines, or the width of the count.
};

std::map<char, Operand> OpcodeTable() {
  using enum Operand::Kind;
  std::map<char, Operand> table;
  const auto add = [&](std::string_view opcodes, Operand operand) {
    for (const char opcode : opcodes) table[opcode] = operand;
  };
  add("(012NQRabd}el]ost)u\x81\x85\x86\x87\x88\x89\x8f\x90\x91\x92\x93\x94\x97\x98", {kFixed, 0});
  add("Khq\x80\x82", {kFixed, 1});
  add("M\x83", {kFixed, 2});
  add("Jjr\x84", {kFixed, 4});
  add("G\x95", {kFixed, 8});
  add("FILPSVgp", {kLines, 1});
  add("ci", {kLines, 2});
  add("\x8a\x8c", {kCounted, 1});
  add("\x8b", {kCounted, 4});
  add("\x8d", {kCounted, 8});
  add("CU", {kBytes, 1});
  add("BT", {kBytes, 4});
  add("\x8e\x96", {kBytes, 8});
  add("X", {kText, 4});
  return table;
}

Bytes Latin1FromUtf8(std::string_view text) {
  std::string bytes;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto lead = static_cast<unsigned char>(text[i]);
    bytes += static_cast<char>(lead >= 0x80 && i + 1 < text.size() ? (lead << 6) | (text[++i] & 0x3f) : lead);
  }
  return Bytes(std::move(bytes));
}

}  // namespace

bool LooksLikePickle(std::string_view bytes) {
  return bytes.size() > 2 && bytes[0] == '\x80' && bytes[1] >= 2 && bytes[1] <= 5;
}

absl::StatusOr<std::vector<Bytes>> ByteStringsOfPickle(const Bytes& bytes) {
  using enum Operand::Kind;
  static const std::map<char, Operand> opcodes = OpcodeTable();
  const std::string_view view = bytes.view();
  std::vector<Bytes> found;
  for (size_t position = 0; position < view.size();) {
    const char opcode = view[position++];
    if (opcode == '.') return found;
    if (!opcodes.contains(opcode)) {
      return Corrupt("the pickle has an unknown opcode at offset ", position - 1,
                     ". It is damaged, or comes from joblib; save the model with model.save or pickle.dump.");
    }
    const auto [kind, size] = opcodes.at(opcode);
    if (kind == kLines) {
      for (size_t line = 0; line < size; ++line) position = std::min(view.find('\n', position), view.size()) + 1;
      continue;
    }
    ASSIGN_OR_RETURN(const Bytes fixed, bytes.Slice(position, size));
    position += size;
    if (kind == kFixed) continue;
    uint64_t length = 0;
    std::memcpy(&length, fixed.view().data(), size);
    ASSIGN_OR_RETURN(const Bytes content, bytes.Slice(position, length));
    position += length;
    if (kind == kBytes) found.push_back(content);
    if (kind == kText && view[1] == 2) found.push_back(Latin1FromUtf8(content.view()));
  }
  return Corrupt("the pickle is cut short. Copy or save the file again.");
}

}  // namespace onnx_resume
