// Between the mirror in model.h and ONNX's messages. Only this folder includes protobuf.
#pragma once

#include <google/protobuf/arena.h>
#include <onnx/onnx_pb.h>

#include <functional>

#include "onnx_ext/model.h"

namespace onnx_resume {

// Fills in where an initializer's bytes are, and returns true; or returns false to have them inside the message.
using ExternalWriter = std::function<bool(const Tensor&, onnx::TensorProto&)>;
using ExternalReader = std::function<Bytes(const onnx::TensorProto&, uint64_t byte_size)>;

// A model whose many small parts are freed at once.
class ArenaModel {
 public:
  onnx::ModelProto& proto() { return *proto_; }

 private:
  google::protobuf::Arena arena_;
  onnx::ModelProto* proto_ = google::protobuf::Arena::Create<onnx::ModelProto>(&arena_);
};

void ToProto(const Tensor& tensor, onnx::TensorProto& proto);
void ToProto(const Node& node, onnx::NodeProto& proto);
void ToProto(const ValueInfo& info, onnx::ValueInfoProto& proto);
void ToProto(const Model& model, onnx::ModelProto& proto, const ExternalWriter& external = {});

ValueInfo FromProto(onnx::ValueInfoProto&& proto);
Function FromProto(onnx::FunctionProto&& proto, const ExternalReader& external = {});
Model FromProto(onnx::ModelProto&& proto, const ExternalReader& external = {});

}  // namespace onnx_resume
