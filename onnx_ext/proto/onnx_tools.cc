#include "onnx_ext/proto/onnx_tools.h"

#include <onnx/checker.h>
#include <onnx/defs/parser.h>
#include <onnx/inliner/inliner.h>

#include <set>

#include "base/refusal.h"
#include "onnx_ext/proto/convert.h"
#include "onnx_ext/proto/old_opsets.h"

// Its header defines every adapter inline, which takes half a minute to compile.
namespace onnx::version_conversion {
ModelProto ConvertVersion(const ModelProto& model, int target_version);
}  // namespace onnx::version_conversion

namespace onnx_resume {
namespace {

// The tools need the values of shapes and axes, but not of weights. Those become inputs.
void ToProtoWithoutWeights(Model model, onnx::ModelProto& proto) {
  constexpr int64_t kLargestShapeTensor = 64;
  std::set<std::string> inputs;
  for (const ValueInfo& input : model.graph.inputs) inputs.insert(input.name);
  std::erase_if(model.graph.initializers, [&](const NamedTensor& initializer) {
    const auto& [name, tensor] = initializer;
    if (tensor.count() <= kLargestShapeTensor) return false;
    if (!inputs.contains(name)) model.graph.inputs.push_back({name, {tensor.dtype(), tensor.shape()}});
    return true;
  });
  // Writers stamp today's version on any model. What a later one adds, such as a type, is refused where it is met.
  model.ir_version = std::min<int64_t>(model.ir_version, onnx::IR_VERSION);
  ToProto(model, proto);
}

// The checker skips the operators that ONNX once had on trial, but names them on standard output, which is not ours to
// write to. In an unknown domain they are skipped in silence.
constexpr const char* kTrialDomain = "onnx_resume.trial";

void HideTrialOperators(google::protobuf::RepeatedPtrField<onnx::NodeProto>& nodes) {
  for (onnx::NodeProto& node : nodes) {
    if (onnx::checker::check_is_experimental_op(node)) node.set_domain(kTrialDomain);
    for (onnx::AttributeProto& attribute : *node.mutable_attribute()) {
      if (attribute.has_g()) HideTrialOperators(*attribute.mutable_g()->mutable_node());
    }
  }
}

template <typename Work>
void WithOnnx(std::string_view failure, Work work) {
  try {
    work();
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception& error) {
    Refuse(Invalid(failure, ": ", error.what()));
  }
}

}  // namespace

void RunChecker(Model model) {
  ArenaModel arena;
  onnx::ModelProto& proto = arena.proto();
  ToProtoWithoutWeights(std::move(model), proto);
  proto.add_opset_import()->set_domain(kTrialDomain);
  HideTrialOperators(*proto.mutable_graph()->mutable_node());
  for (onnx::FunctionProto& function : *proto.mutable_functions()) {
    function.add_opset_import()->set_domain(kTrialDomain);
    HideTrialOperators(*function.mutable_node());
  }
  WithOnnx("ONNX's checker rejects the model", [&] { onnx::checker::check_model(proto); });
}

std::string MetadataOf(const Node& node, std::string_view key) {
  onnx::NodeProto proto;
  if (!proto.ParseFromString(node.rest)) return "";
  for (const onnx::StringStringEntryProto& entry : proto.metadata_props()) {
    if (entry.key() == key) return entry.value();
  }
  return "";
}

std::optional<Initialization> InitializationOf(const Training& training) {
  onnx::TrainingInfoProto proto;
  if (!proto.ParseFromString(training.rest) || proto.initialization_binding().empty()) return std::nullopt;
  onnx::ModelProto holder;
  *holder.mutable_graph() = proto.initialization();
  Initialization initialization{FromProto(std::move(holder)).graph};
  for (const auto& entry : proto.initialization_binding())
    initialization.binding.emplace_back(entry.key(), entry.value());
  return initialization;
}

Function ParseFunctionText(const std::string& text) {
  onnx::FunctionProto proto;
  const auto status = onnx::OnnxParser::Parse(proto, text.c_str());
  if (!status.IsOK()) Refuse(Invalid(status.ErrorMessage()));
  return FromProto(std::move(proto));
}

std::string SerializeModel(const Model& model) {
  uint64_t total = 0;
  for (const auto& [name, tensor] : InitializersOf(model)) total += tensor->byte_size();
  std::string bytes;
  ArenaModel arena;
  if (total <= INT_MAX) ToProto(model, arena.proto());
  if (total > INT_MAX || !arena.proto().SerializeToString(&bytes))
    Refuse(Unsupported("it exceeds ONNX's limit of 2 GB in one piece. Save it to a file instead."));
  return bytes;
}

Model ParseModel(std::string_view bytes) {
  onnx::ModelProto proto;
  if (bytes.size() > INT_MAX || !proto.ParseFromString(bytes) || !proto.has_graph())
    Refuse(Corrupt("the bytes are not a whole ONNX model."));
  return FromProto(std::move(proto));
}

Model Normalize(const Model& model) {
  const int64_t opset = model.opsets.contains("") ? model.opsets.at("") : kBaseOpset;
  if (opset > kNewestOpset) {
    Refuse(Unsupported("the model has opset ", opset, ", and the newest that is supported is ", kNewestOpset,
                       ". Export it at an older one."));
  }
  Model result = model;
  if (opset < 21 && opset != kBaseOpset) RespellBeforeConversion(result.graph, opset);
  result.opsets[""] = std::max(opset, kBaseOpset);
  std::erase_if(result.functions, [](const Function& function) { return IsGradientMarker(function.signature); });
  if (result.functions.empty() && opset >= kBaseOpset) return result;

  Model before = result;
  before.opsets[""] = opset;
  onnx::ModelProto proto;
  ToProtoWithoutWeights(std::move(before), proto);
  WithOnnx("the model's functions cannot be inlined",
           [&] { onnx::inliner::InlineLocalFunctions(proto, /*convert_version=*/true); });
  if (opset < kBaseOpset) {
    WithOnnx(absl::StrCat("the model cannot be converted from opset ", opset, "; export it at opset ", kBaseOpset,
                          " or later"),
             [&] { proto = onnx::version_conversion::ConvertVersion(proto, kBaseOpset); });
  }
  Graph converted = FromProto(std::move(proto)).graph;
  result.functions.clear();
  result.graph.nodes = std::move(converted.nodes);
  const auto known = InitializersOf(model);
  for (NamedTensor& initializer : converted.initializers) {
    if (!known.contains(initializer.name)) result.graph.initializers.push_back(std::move(initializer));
  }
  RestoreMeaningAfterConversion(result.graph, opset);
  return result;
}

}  // namespace onnx_resume
