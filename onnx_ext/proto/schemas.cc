#include "onnx_ext/proto/schemas.h"

#include <absl/container/flat_hash_map.h>
#include <absl/container/node_hash_map.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>
#include <onnx/defs/schema.h>
#include <onnx/shape_inference/attribute_binder.h>
#include <onnx/shape_inference/implementation.h>

#include <deque>

#include "base/refusal.h"
#include "onnx_ext/proto/convert.h"
#include "optimizers/program.h"

namespace onnx_resume {
namespace {

TensorType TypeFrom(onnx::TypeProto proto) {
  onnx::ValueInfoProto holder;
  *holder.mutable_type() = std::move(proto);
  ValueInfo info = FromProto(std::move(holder));
  for (size_t axis = 0; axis < info.axis_names.size(); ++axis) {
    int64_t symbol = 0;
    if (info.type.shape && absl::SimpleAtoi(info.axis_names[axis], &symbol)) (*info.type.shape)[axis] = symbol;
  }
  return info.type;
}

onnx::TypeProto ProtoOf(const TensorType& type) {
  ValueInfo info{"", type};
  for (const int64_t extent : type.shape.value_or(Shape{}))
    info.axis_names.push_back(extent < -1 ? absl::StrCat(extent) : "");
  onnx::ValueInfoProto holder;
  ToProto(info, holder);
  return std::move(*holder.mutable_type());
}

// ONNX infers no shape at all for these unless it knows their arguments' values, although the rank is certain.
std::optional<size_t> CertainRank(const Node& node, const onnx::InferenceContext& context) {
  const auto shape_of = [&](size_t input) { return TypeFrom(*context.getInputType(input)).shape; };
  if (node.op == "Range") return 1;
  const bool keeps_axes = node.op == "ReduceSum" && node.Int("keepdims", 1) != 0;
  if (keeps_axes || node.op == "Slice" || node.op == "Pad" || node.op == "Tile" || node.op == "Conv" ||
      node.op == "ConvTranspose") {
    if (const auto shape = shape_of(0)) return shape->size();
  } else if (node.op == "Reshape" || node.op == "ConstantOfShape") {
    if (const auto list = shape_of(node.inputs.size() - 1); list && list->size() == 1 && IsStatic(*list))
      return (*list)[0];
  }
  return std::nullopt;
}

// The same for a Split whose sizes are computed.
std::optional<Shape> ShapeOfPart(const Node& node, std::optional<Shape> whole) {
  if (whole) whole->at(node.Int("axis") + (node.Int("axis") < 0 ? std::ssize(*whole) : 0)) = -1;
  return whole;
}

}  // namespace

struct Schemas::State {
  struct Declared {
    TensorType type;
    std::optional<Tensor> constant;
  };

  int opset = 0;
  absl::node_hash_map<std::string, Declared> values;
  onnx::shape_inference::DataValueMap shape_values;
  // By RepeatKey. An update has the same arithmetic for each weight.
  absl::flat_hash_map<std::string, std::vector<TensorType>> inferred;

  // Empty unless the types of the inputs alone decide that of the result.
  std::string RepeatKey(const Node& node) const {
    const std::optional<Op> op = node.domain.empty() && node.attributes.empty() ? OpNamed(node.op) : std::nullopt;
    if (!op || !IsElementwise(*op) || node.outputs.size() != 1) return "";
    std::string key = node.op;
    for (const std::string& input : node.inputs) {
      const TensorType* type = input.empty() ? nullptr : &values.at(input).type;
      if (!type || !IsFloat(type->dtype) || !type->shape) return "";
      absl::StrAppend(&key, " ", static_cast<int>(type->dtype), ":", absl::StrJoin(*type->shape, ","));
    }
    return key;
  }
};

Schemas::Schemas(int64_t opset) : state_(std::make_unique<State>()) { state_->opset = static_cast<int>(opset); }
Schemas::~Schemas() = default;

void Schemas::Declare(const std::string& name, const TensorType& type, const Tensor* constant) {
  if (type.dtype == DType::kUnknown) return;
  State::Declared& declared = state_->values[name];
  declared.type = type;
  if (constant) declared.constant = *constant;
}

std::vector<TensorType> Schemas::Infer(const Node& node) {
  std::vector<TensorType> types(node.outputs.size());
  const onnx::OpSchema* schema = onnx::OpSchemaRegistry::Schema(node.op, state_->opset, node.domain);
  const bool inputs_typed = std::ranges::all_of(
      node.inputs, [&](const std::string& input) { return input.empty() || state_->values.contains(input); });
  if (!schema || !inputs_typed) return types;
  const std::string key = state_->RepeatKey(node);
  if (const auto found = state_->inferred.find(key); found != state_->inferred.end()) return found->second;

  std::deque<onnx::TypeProto> input_types;
  std::deque<onnx::TensorProto> constants;
  std::unordered_map<std::string, onnx::TypeProto*> type_pointers;
  std::unordered_map<std::string, const onnx::TensorProto*> constant_pointers;
  for (const std::string& input : node.inputs) {
    if (input.empty()) continue;
    const auto& [type, constant] = state_->values.at(input);
    type_pointers[input] = &input_types.emplace_back(ProtoOf(type));
    if (!constant) continue;
    ToProto(*constant, constants.emplace_back());
    constant_pointers[input] = &constants.back();
  }
  onnx::NodeProto proto;
  ToProto(node, proto);
  try {
    schema->Verify(proto);
    const onnx::ShapeInferenceOptions options(/*check_type_val=*/true, /*strict_mode_val=*/1, /*data_prop_val=*/true);
    onnx::shape_inference::InferenceContextImpl context(proto, type_pointers, constant_pointers, {}, options,
                                                        &state_->shape_values);
    if (schema->has_type_and_shape_inference_function()) schema->GetTypeAndShapeInferenceFunction()(context);
    schema->CheckInputOutputType(context);
    for (size_t i = 0; i < types.size(); ++i) types[i] = TypeFrom(*context.getOutputType(i));
    std::optional<Shape>& shape = types[0].shape;
    if (const auto rank = shape ? std::nullopt : CertainRank(node, context)) shape = Shape(*rank, -1);
    for (size_t i = 0; node.op == "Split" && i < types.size(); ++i) {
      if (!types[i].shape) types[i].shape = ShapeOfPart(node, TypeFrom(*context.getInputType(0)).shape);
    }
    if (schema->has_data_propagation_function() && types[0].dtype == DType::kInt64) {
      onnx::shape_inference::DataPropagationContextImpl values(proto, type_pointers, constant_pointers,
                                                               state_->shape_values);
      // ONNX tracks shapes as lists, and misreads anything of a higher rank.
      if (shape && shape->size() <= 1 && IsStatic(*shape)) schema->GetDataPropagationFunction()(values);
    }
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception& error) {
    Refuse(Invalid(node.Label(), " does not fit its inputs: ", error.what()));
  }
  if (!key.empty()) state_->inferred[key] = types;
  return types;
}

std::optional<Function> Schemas::Expand(const Node& node) {
  const onnx::OpSchema* schema = onnx::OpSchemaRegistry::Schema(node.op, state_->opset, node.domain);
  if (!schema) return std::nullopt;
  onnx::NodeProto proto;
  ToProto(node, proto);
  for (const auto& [name, attribute] : schema->attributes()) {
    if (!node.attributes.contains(name) && attribute.default_value.has_name())
      *proto.add_attribute() = attribute.default_value;
  }

  onnx::FunctionProto function;
  if (const onnx::FunctionProto* fixed = schema->GetFunction(state_->opset)) {
    function = *fixed;
  } else {
    std::vector<onnx::TypeProto> types;
    types.reserve(node.inputs.size());
    for (const std::string& input : node.inputs) {
      types.push_back(state_->values.contains(input) ? ProtoOf(state_->values[input].type) : onnx::TypeProto());
    }
    const std::vector<int> versions = schema->context_dependent_function_opset_versions();
    if (versions.empty() || versions[0] > state_->opset ||
        !schema->BuildContextDependentFunction(onnx::FunctionBodyBuildContextImpl(proto, types), function,
                                               state_->opset)) {
      return std::nullopt;
    }
  }
  onnx::internal::AttributeBinder::BindAttributes(proto, function);
  return FromProto(std::move(function));
}

}  // namespace onnx_resume
