#include "converters/containers/meta_graph.h"

#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

#include "base/limits.h"
#include "converters/containers/bundle.h"
#include "tensorflow.pb.h"

namespace onnx_resume {
namespace {

[[noreturn]] void RefuseDamagedGraph() { Refuse(Corrupt("it is cut short or damaged. Copy or save it again.")); }

// Two bytes make a message of a hundred, so the messages are counted first, as deep as attributes lie.
void CountMessages(std::string_view bytes, int depth, size_t& count) {
  using Wire = google::protobuf::internal::WireFormatLite;
  google::protobuf::io::CodedInputStream stream(reinterpret_cast<const uint8_t*>(bytes.data()),
                                                static_cast<int>(bytes.size()));
  for (uint32_t tag = stream.ReadTag(), size = 0; tag != 0; tag = stream.ReadTag()) {
    if (Wire::GetTagWireType(tag) != Wire::WIRETYPE_LENGTH_DELIMITED) {
      if (!Wire::SkipField(&stream, tag)) return;
      continue;
    }
    if (!stream.ReadVarint32(&size) || size > bytes.size() - stream.CurrentPosition()) return;
    if (++count > 2 * limits::kGraphEntries)
      Refuse(Invalid("its graph has more than ", 2 * limits::kGraphEntries, " entries, which is the limit."));
    if (depth > 0) CountMessages(bytes.substr(stream.CurrentPosition(), size), depth - 1, count);
    if (!stream.Skip(static_cast<int>(size))) return;
  }
}

Shape ShapeOfProto(const tensorflow::BundleEntry::Shape& stored) {
  Shape shape;
  for (const auto& dimension : stored.dimensions()) shape.push_back(std::max<int64_t>(dimension.size(), -1));
  if (shape.size() > limits::kTensorRank) RefuseDamagedGraph();
  return shape;
}

// A list of values that is too short goes on with its last one, or with 0.
std::optional<Tensor> TensorOfProto(const tensorflow::StoredTensor& stored, limits::Expansion& expansion) {
  const DType dtype = DTypeFromTensorFlow(stored.dtype());
  const Shape shape = ShapeOfProto(stored.shape());
  if (dtype == DType::kUnknown || !IsStatic(shape) || (SizeOf(dtype) == 2 && stored.content().empty()))
    return std::nullopt;
  if (!stored.content().empty()) return Tensor::View(dtype, shape, Bytes(stored.content()));
  std::vector<double> values(stored.floats().begin(), stored.floats().end());
  values.insert(values.end(), stored.doubles().begin(), stored.doubles().end());
  values.insert(values.end(), stored.ints().begin(), stored.ints().end());
  values.insert(values.end(), stored.longs().begin(), stored.longs().end());
  values.insert(values.end(), stored.flags().begin(), stored.flags().end());
  const double last = values.empty() ? 0 : values.back();
  const Tensor uniform = Tensor::View(dtype, shape, Tensor::Scalar(dtype, last).Contiguous(), Ints(shape.size()));
  if (values.size() <= 1) return uniform;
  expansion.Take(static_cast<double>(uniform.count()) * 64);
  values.resize(uniform.count(), last);
  return Tensor::FromDoubles(dtype, shape, values);
}

// An input pipeline gives its arrays the attributes dtype_<n> and shape_<n>.
void TakeOutputTypes(const std::string& name, const tensorflow::GraphNode::Attribute::List& list, Node& node) {
  constexpr int kMostOutputs = 1000;
  if (list.dtypes_size() > kMostOutputs || list.shapes_size() > kMostOutputs) RefuseDamagedGraph();
  for (int i = 0; i < list.dtypes_size(); ++i)
    node.attributes[absl::StrCat("dtype_", i)] = static_cast<int64_t>(DTypeFromTensorFlow(list.dtypes(i)));
  for (int i = 0; name == "_output_shapes" && i < list.shapes_size(); ++i) {
    tensorflow::BundleEntry::Shape shape;
    if (list.shapes(i).size() > 1000 || !shape.ParseFromString(list.shapes(i))) RefuseDamagedGraph();
    node.attributes[absl::StrCat("shape_", i)] = ShapeOfProto(shape);
  }
}

Node NodeOfProto(const tensorflow::GraphNode& stored, limits::Expansion& expansion) {
  Node node{.op = stored.op(), .inputs = {stored.inputs().begin(), stored.inputs().end()}, .name = stored.name()};
  for (const auto& attribute : stored.attributes()) {
    const tensorflow::GraphNode::Attribute& value = attribute.value();
    const auto set = [&](Attribute converted) { node.attributes[attribute.name()] = std::move(converted); };
    if (value.has_list()) set(Ints(value.list().integers().begin(), value.list().integers().end()));
    if (IsEndOfPipeline(node)) TakeOutputTypes(attribute.name(), value.list(), node);
    if (value.has_text()) set(value.text());
    if (value.has_integer()) set(value.integer());
    if (value.has_number()) set(value.number());
    if (value.has_flag()) set(int64_t{value.flag()});
    if (value.has_dtype()) set(static_cast<int64_t>(DTypeFromTensorFlow(value.dtype())));
    if (value.has_function()) set(value.function().name());
    if (value.has_shape() && !value.shape().has_unknown_rank()) set(ShapeOfProto(value.shape()));
    if (const auto tensor = value.has_tensor() ? TensorOfProto(value.tensor(), expansion) : std::nullopt) set(*tensor);
  }
  return node;
}

}  // namespace

bool IsEndOfPipeline(const Node& node) {
  return node.op == "IteratorGetNext" || node.op == "IteratorGetNextSync" || node.op.starts_with("QueueDequeue");
}

MetaGraph ReadMetaGraph(const Bytes& bytes) {
  if (bytes.size() > INT_MAX) RefuseDamagedGraph();
  size_t count = 0;
  CountMessages(bytes.view(), /*depth=*/4, count);
  tensorflow::MetaGraph stored;
  if (!stored.ParseFromString(bytes.view()) || stored.graph().nodes().empty()) RefuseDamagedGraph();
  limits::Expansion expansion(bytes.size());
  MetaGraph meta;
  meta.version = stored.info().version();
  for (const auto& node : stored.graph().nodes()) meta.nodes.push_back(NodeOfProto(node, expansion));
  for (const auto& function : stored.graph().library().functions()) {
    MetaGraph::Body& body = meta.functions[function.signature().name()];
    for (const auto& input : function.signature().inputs()) body.inputs.push_back(input.name());
    for (const auto& node : function.nodes()) body.nodes.push_back(NodeOfProto(node, expansion));
    std::map<std::string, std::string> results;
    for (const auto& result : function.results()) results[result.name()] = result.value();
    for (const auto& output : function.signature().outputs()) body.results.push_back(results[output.name()]);
  }
  for (const auto& collection : stored.collections()) {
    const auto& names = collection.value().nodes().names();
    meta.collections[collection.name()] = {names.begin(), names.end()};
  }
  return meta;
}

}  // namespace onnx_resume
