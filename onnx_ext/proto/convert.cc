#include "onnx_ext/proto/convert.h"

#include <cmath>
#include <cstring>

#include "base/limits.h"
#include "base/refusal.h"

namespace onnx_resume {
namespace {

using Opsets = google::protobuf::RepeatedPtrField<onnx::OperatorSetIdProto>;

template <typename Vector, typename Field>
Vector ToVector(const Field& field) {
  return Vector(field.begin(), field.end());
}

template <typename Field, typename Vector>
void Fill(Field* field, const Vector& values) {
  field->Assign(values.begin(), values.end());
}

template <typename Message>
void Restore(Message& proto, const std::string& rest) {
  if (!proto.MergeFromString(rest)) Refuse(Corrupt("a part of the model cannot be written back"));
}

std::string DomainOf(const std::string& domain) { return domain == "ai.onnx" ? "" : domain; }

void ToProto(const std::map<std::string, int64_t>& opsets, Opsets& protos) {
  for (const auto& [domain, version] : opsets) {
    onnx::OperatorSetIdProto& proto = *protos.Add();
    proto.set_domain(domain);
    proto.set_version(version);
  }
}

std::map<std::string, int64_t> TakeOpsets(Opsets& protos) {
  std::map<std::string, int64_t> opsets;
  for (const auto& proto : protos) opsets[DomainOf(proto.domain())] = proto.version();
  protos.Clear();
  return opsets;
}

void ToProto(const Graph& graph, onnx::GraphProto& proto, const ExternalWriter& external) {
  Restore(proto, graph.rest);
  proto.set_name(graph.name);
  for (const ValueInfo& info : graph.inputs) ToProto(info, *proto.add_input());
  for (const ValueInfo& info : graph.outputs) ToProto(info, *proto.add_output());
  for (const ValueInfo& info : graph.value_info) ToProto(info, *proto.add_value_info());
  for (const Node& node : graph.nodes) ToProto(node, *proto.add_node());
  for (const auto& [name, tensor] : graph.initializers) {
    onnx::TensorProto& initializer = *proto.add_initializer();
    initializer.set_name(name);
    if (external && external(tensor, initializer)) {
      initializer.set_data_type(static_cast<int>(tensor.dtype()));
      Fill(initializer.mutable_dims(), tensor.shape());
    } else {
      ToProto(tensor, initializer);
    }
  }
}

struct AttributeWriter {
  using Proto = onnx::AttributeProto;

  Proto& As(Proto::AttributeType type) const {
    proto->set_type(type);
    return *proto;
  }
  void operator()(int64_t value) const { As(Proto::INT).set_i(value); }
  void operator()(float value) const { As(Proto::FLOAT).set_f(value); }
  void operator()(const std::string& value) const { As(Proto::STRING).set_s(value); }
  void operator()(const Ints& values) const { Fill(As(Proto::INTS).mutable_ints(), values); }
  void operator()(const std::vector<float>& values) const { Fill(As(Proto::FLOATS).mutable_floats(), values); }
  void operator()(const Strings& values) const { Fill(As(Proto::STRINGS).mutable_strings(), values); }
  void operator()(const Tensor& value) const { ToProto(value, *As(Proto::TENSOR).mutable_t()); }
  void operator()(const Subgraph& value) const { ToProto(*value, *As(Proto::GRAPH).mutable_g(), {}); }
  void operator()(const SerializedAttribute& value) const { Restore(*proto, value.bytes); }

  Proto* proto;
};

// The typed fields hold narrow types in the low bytes of wider numbers.
template <typename Field>
std::string PackLowBytes(const Field& field, size_t size) {
  std::string bytes;
  for (const auto number : field) bytes.append(reinterpret_cast<const char*>(&number), std::min(size, sizeof(number)));
  return bytes;
}

Tensor TakeTensor(onnx::TensorProto& proto, const ExternalReader& external) {
  return At("the tensor '" + proto.name() + "'", [&] {
    const DType dtype = DTypeFromOnnx(proto.data_type());
    const size_t size = SizeOf(dtype);
    const auto shape = ToVector<Shape>(proto.dims());
    Bytes bytes;
    if (proto.data_location() == onnx::TensorProto::EXTERNAL) {
      if (!external) Refuse(Invalid("its data is external, and there is no folder to look in"));
      bytes = external(proto, ElementCount(shape) * size);
    } else if (proto.has_raw_data()) {
      bytes = Bytes(std::move(*proto.mutable_raw_data()));
    } else {
      bytes = Bytes(PackLowBytes(proto.float_data(), size) + PackLowBytes(proto.double_data(), size) +
                    PackLowBytes(proto.int32_data(), size) + PackLowBytes(proto.int64_data(), size) +
                    PackLowBytes(proto.uint64_data(), size));
    }
    return Tensor::View(dtype, shape, bytes);
  });
}

// Its indices are either positions in row-major order, or a row of coordinates for each value.
Tensor TakeSparse(onnx::SparseTensorProto& proto, const ExternalReader& external) {
  const Tensor values = TakeTensor(*proto.mutable_values(), external);
  const Ints indices = TakeTensor(*proto.mutable_indices(), external).ToInts();
  const auto shape = ToVector<Shape>(proto.dims());
  const size_t size = SizeOf(values.dtype());
  auto dense_size = static_cast<double>(size);
  for (const int64_t extent : shape) dense_size *= extent < 0 ? INFINITY : static_cast<double>(extent);
  limits::Expansion(values.byte_size()).Take(dense_size);
  const Ints strides = std::ssize(indices) == values.count() ? Ints{1} : RowMajorStrides(shape);
  const Shape bounds = std::ssize(indices) == values.count() ? Shape{ElementCount(shape)} : shape;
  const absl::Status misfit = Corrupt("the indices of the sparse tensor '", proto.values().name(), "' do not fit it.");
  if (std::ssize(indices) != values.count() * std::ssize(strides)) Refuse(misfit);
  std::string dense(ElementCount(shape) * size, '\0');
  const Bytes stored = values.Contiguous();
  for (size_t i = 0, next = 0; i < static_cast<size_t>(values.count()); ++i) {
    int64_t place = 0;
    for (size_t axis = 0; axis < strides.size(); ++axis, ++next) {
      if (indices[next] < 0 || indices[next] >= bounds[axis]) Refuse(misfit);
      place += indices[next] * strides[axis];
    }
    stored.view().copy(&dense[place * size], size, i * size);
  }
  return Tensor::View(values.dtype(), shape, Bytes(std::move(dense)));
}

Graph TakeGraph(onnx::GraphProto& proto, const ExternalReader& external);

Attribute TakeAttribute(onnx::AttributeProto& proto, const ExternalReader& external) {
  using Proto = onnx::AttributeProto;
  switch (proto.ref_attr_name().empty() ? proto.type() : Proto::UNDEFINED) {
    case Proto::INT: return proto.i();
    case Proto::FLOAT: return proto.f();
    case Proto::STRING: return proto.s();
    case Proto::INTS: return ToVector<Ints>(proto.ints());
    case Proto::FLOATS: return ToVector<std::vector<float>>(proto.floats());
    case Proto::STRINGS: return ToVector<Strings>(proto.strings());
    case Proto::TENSOR: return TakeTensor(*proto.mutable_t(), external);
    case Proto::GRAPH: return std::make_shared<const Graph>(TakeGraph(*proto.mutable_g(), external));
    default: return SerializedAttribute{proto.SerializeAsString()};
  }
}

std::vector<Node> TakeNodes(google::protobuf::RepeatedPtrField<onnx::NodeProto>& protos,
                            const ExternalReader& external) {
  std::vector<Node> nodes;
  for (onnx::NodeProto& proto : protos) {
    Node& node = nodes.emplace_back(proto.op_type(), DomainOf(proto.domain()), ToVector<Strings>(proto.input()),
                                    ToVector<Strings>(proto.output()), Attributes{}, proto.name());
    for (auto& attribute : *proto.mutable_attribute())
      node.attributes[attribute.name()] = TakeAttribute(attribute, external);
    proto.clear_op_type();
    proto.clear_domain();
    proto.clear_input();
    proto.clear_output();
    proto.clear_attribute();
    proto.clear_name();
    node.rest = proto.SerializeAsString();
  }
  protos.Clear();
  return nodes;
}

std::vector<ValueInfo> TakeInfos(google::protobuf::RepeatedPtrField<onnx::ValueInfoProto>& protos) {
  std::vector<ValueInfo> infos;
  for (onnx::ValueInfoProto& proto : protos) infos.push_back(FromProto(std::move(proto)));
  protos.Clear();
  return infos;
}

Graph TakeGraph(onnx::GraphProto& proto, const ExternalReader& external) {
  Graph graph{.name = proto.name(),
              .inputs = TakeInfos(*proto.mutable_input()),
              .outputs = TakeInfos(*proto.mutable_output()),
              .value_info = TakeInfos(*proto.mutable_value_info()),
              .nodes = TakeNodes(*proto.mutable_node(), external)};
  for (auto& tensor : *proto.mutable_initializer())
    graph.initializers.push_back({tensor.name(), TakeTensor(tensor, external)});
  for (auto& sparse : *proto.mutable_sparse_initializer())
    graph.initializers.push_back({sparse.values().name(), TakeSparse(sparse, external)});
  proto.clear_initializer();
  proto.clear_sparse_initializer();
  proto.clear_name();
  graph.rest = proto.SerializeAsString();
  return graph;
}

}  // namespace

void ToProto(const Tensor& tensor, onnx::TensorProto& proto) {
  proto.set_data_type(static_cast<int>(tensor.dtype()));
  Fill(proto.mutable_dims(), tensor.shape());
  proto.mutable_raw_data()->resize(tensor.byte_size());
  tensor.CopyTo(proto.mutable_raw_data()->data());
}

void ToProto(const Node& node, onnx::NodeProto& proto) {
  Restore(proto, node.rest);
  proto.set_op_type(node.op);
  if (!node.domain.empty()) proto.set_domain(node.domain);
  if (!node.name.empty()) proto.set_name(node.name);
  Fill(proto.mutable_input(), node.inputs);
  Fill(proto.mutable_output(), node.outputs);
  for (const auto& [name, value] : node.attributes) {
    onnx::AttributeProto* attribute = proto.add_attribute();
    attribute->set_name(name);
    std::visit(AttributeWriter{attribute}, value);
  }
}

void ToProto(const ValueInfo& info, onnx::ValueInfoProto& proto) {
  Restore(proto, info.rest);
  proto.set_name(info.name);
  if (info.type.dtype == DType::kUnknown) return;
  onnx::TypeProto::Tensor& type = *proto.mutable_type()->mutable_tensor_type();
  type.set_elem_type(static_cast<int>(info.type.dtype));
  if (!info.type.shape) return;
  onnx::TensorShapeProto& shape = *type.mutable_shape();
  for (size_t axis = 0; const int64_t extent : *info.type.shape) {
    onnx::TensorShapeProto::Dimension& dimension = *shape.add_dim();
    if (extent >= 0) dimension.set_dim_value(extent);
    if (extent < 0 && axis < info.axis_names.size() && !info.axis_names[axis].empty())
      dimension.set_dim_param(info.axis_names[axis]);
    ++axis;
  }
}

void ToProto(const Model& model, onnx::ModelProto& proto, const ExternalWriter& external) {
  Restore(proto, model.rest);
  proto.set_ir_version(model.ir_version);
  proto.set_producer_name(model.producer);
  ToProto(model.opsets, *proto.mutable_opset_import());
  ToProto(model.graph, *proto.mutable_graph(), external);
  for (const Training& training : model.training) {
    onnx::TrainingInfoProto& info = *proto.add_training_info();
    Restore(info, training.rest);
    ToProto(training.algorithm, *info.mutable_algorithm(), external);
    for (const auto& [key, value] : training.update_binding) {
      onnx::StringStringEntryProto& binding = *info.add_update_binding();
      binding.set_key(key);
      binding.set_value(value);
    }
  }
  for (const Function& function : model.functions) {
    onnx::FunctionProto& written = *proto.add_functions();
    Restore(written, function.rest);
    written.set_name(function.signature.op);
    written.set_domain(function.signature.domain);
    Fill(written.mutable_input(), function.signature.inputs);
    Fill(written.mutable_output(), function.signature.outputs);
    ToProto(function.opsets, *written.mutable_opset_import());
    for (const Node& node : function.nodes) ToProto(node, *written.add_node());
  }
  for (const auto& [key, value] : model.metadata) {
    onnx::StringStringEntryProto& entry = *proto.add_metadata_props();
    entry.set_key(key);
    entry.set_value(value);
  }
}

ValueInfo FromProto(onnx::ValueInfoProto&& proto) {
  const onnx::TypeProto::Tensor& type = proto.type().tensor_type();
  ValueInfo info{proto.name(), {DTypeFromOnnx(type.elem_type())}};
  if (info.type.dtype != DType::kUnknown) {
    if (type.has_shape()) {
      Shape& shape = info.type.shape.emplace();
      for (const auto& dimension : type.shape().dim()) {
        shape.push_back(dimension.has_dim_value() ? std::max<int64_t>(dimension.dim_value(), -1) : -1);
        info.axis_names.push_back(dimension.dim_param());
      }
    }
    proto.clear_type();
  }
  proto.clear_name();
  info.rest = proto.SerializeAsString();
  return info;
}

Function FromProto(onnx::FunctionProto&& proto, const ExternalReader& external) {
  Function function{{proto.name(), proto.domain(), ToVector<Strings>(proto.input()), ToVector<Strings>(proto.output())},
                    TakeNodes(*proto.mutable_node(), external),
                    TakeOpsets(*proto.mutable_opset_import())};
  proto.clear_input();
  proto.clear_output();
  function.rest = proto.SerializeAsString();
  return function;
}

Model FromProto(onnx::ModelProto&& proto, const ExternalReader& external) {
  Model model{.ir_version = proto.ir_version(),
              .opsets = TakeOpsets(*proto.mutable_opset_import()),
              .graph = TakeGraph(*proto.mutable_graph(), external),
              .producer = proto.producer_name()};
  for (onnx::TrainingInfoProto& info : *proto.mutable_training_info()) {
    Training& training = model.training.emplace_back(TakeGraph(*info.mutable_algorithm(), external));
    for (const auto& binding : info.update_binding())
      training.update_binding.emplace_back(binding.key(), binding.value());
    info.clear_algorithm();
    info.clear_update_binding();
    training.rest = info.SerializeAsString();
  }
  for (auto& function : *proto.mutable_functions()) model.functions.push_back(FromProto(std::move(function), external));
  for (const auto& entry : proto.metadata_props()) model.metadata[entry.key()] = entry.value();
  proto.clear_graph();
  proto.clear_training_info();
  proto.clear_functions();
  proto.clear_metadata_props();
  model.rest = proto.SerializeAsString();
  return model;
}

}  // namespace onnx_resume
