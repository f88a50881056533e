#include "onnx_ext/proto/hollow.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>
#include <onnx/onnx_pb.h>

#include <algorithm>
#include <array>
#include <climits>

#include "base/limits.h"
#include "base/refusal.h"

namespace onnx_resume {
namespace {

using google::protobuf::internal::WireFormatLite;
using google::protobuf::io::CodedInputStream;
using google::protobuf::io::CodedOutputStream;

constexpr size_t kLargestInline = 4096;
// Memory that is never written to costs nothing, and growing a string copies it.
constexpr size_t kMostReserved = size_t{16} << 20;

enum class Message : uint8_t { kModel, kTraining, kGraph, kTensor, kData };

struct Edge {
  Message from;
  int field;
  Message to;
};
constexpr std::array kWaysToData = {
    Edge{Message::kModel, onnx::ModelProto::kGraphFieldNumber, Message::kGraph},
    Edge{Message::kModel, onnx::ModelProto::kTrainingInfoFieldNumber, Message::kTraining},
    Edge{Message::kTraining, onnx::TrainingInfoProto::kAlgorithmFieldNumber, Message::kGraph},
    Edge{Message::kGraph, onnx::GraphProto::kInitializerFieldNumber, Message::kTensor},
    Edge{Message::kTensor, onnx::TensorProto::kRawDataFieldNumber, Message::kData},
};

void AppendVarint(uint32_t number, std::string& out) {
  std::array<uint8_t, 5> bytes{};
  out.append(bytes.data(), CodedOutputStream::WriteVarint32ToArray(number, bytes.data()));
}

[[noreturn]] void RefuseDamaged() {
  Refuse(Corrupt("the ONNX file is cut short or damaged. Copy or export it again."));
}

class Hollower {
 public:
  explicit Hollower(std::string_view file) : file_(file) {}

  std::string Rewrite(std::string_view bytes, Message message) {
    CodedInputStream input(reinterpret_cast<const uint8_t*>(bytes.data()), static_cast<int>(bytes.size()));
    std::string out;
    out.reserve(std::min(bytes.size(), kMostReserved));
    for (size_t start = 0; start < bytes.size(); start = input.CurrentPosition()) {
      const uint32_t tag = input.ReadTag();
      CodedInputStream field(reinterpret_cast<const uint8_t*>(bytes.data()) + input.CurrentPosition(),
                             static_cast<int>(bytes.size()) - input.CurrentPosition());
      if (tag == 0 || !WireFormatLite::SkipField(&input, tag)) RefuseDamaged();
      if (message != Message::kTensor && ++entries_ > limits::kGraphEntries)
        Refuse(Invalid("the model has more than ", limits::kGraphEntries, " nodes and tensors, which is the limit."));
      const std::string_view whole = bytes.substr(start, input.CurrentPosition() - start);
      const auto* edge = std::ranges::find_if(kWaysToData, [&](const Edge& each) {
        return each.from == message &&
               tag == WireFormatLite::MakeTag(each.field, WireFormatLite::WIRETYPE_LENGTH_DELIMITED);
      });
      uint32_t length = 0;
      if (edge == kWaysToData.end() || !field.ReadVarint32(&length) || length <= kLargestInline) {
        out += whole;
      } else if (const std::string_view content = whole.substr(whole.size() - length); edge->to == Message::kData) {
        out += Reference(content);
      } else {
        const std::string inner = Rewrite(content, edge->to);
        AppendVarint(tag, out);
        AppendVarint(inner.size(), out);
        out += inner;
      }
    }
    return out;
  }

 private:
  // Fields that follow each other in a message merge.
  std::string Reference(std::string_view data) const {
    onnx::TensorProto tensor;
    tensor.set_data_location(onnx::TensorProto::EXTERNAL);
    for (const auto& [key, value] : {std::pair{"location", std::string(kOwnFile)},
                                     {"offset", absl::StrCat(data.data() - file_.data())},
                                     {"length", absl::StrCat(data.size())}}) {
      onnx::StringStringEntryProto& entry = *tensor.add_external_data();
      entry.set_key(key);
      entry.set_value(value);
    }
    return tensor.SerializeAsString();
  }

  std::string_view file_;
  size_t entries_ = 0;
};

}  // namespace

std::string Hollowed(std::string_view model) {
  if (model.size() > INT_MAX) RefuseDamaged();
  return Hollower(model).Rewrite(model, Message::kModel);
}

}  // namespace onnx_resume
