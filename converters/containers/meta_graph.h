// The .meta file of a TensorFlow 1 checkpoint.
#pragma once

#include "onnx_ext/model.h"

namespace onnx_resume {

// A node's inputs are as TensorFlow writes them. Among its attributes, a flag is an integer, a type is the number of
// our DType, a function is its name, and a shape has -1 for an unknown extent, or is absent if its rank is unknown.
struct MetaGraph {
  struct Body {
    Strings inputs;
    std::vector<Node> nodes;
    Strings results;
  };

  std::string version;
  std::vector<Node> nodes;
  std::map<std::string, Body> functions;
  std::map<std::string, Strings> collections;  // Those of nodes, such as "train_op".
};

// Whether it hands out the batches of tf.data or of a queue.
bool IsEndOfPipeline(const Node& node);

MetaGraph ReadMetaGraph(const Bytes& bytes);

}  // namespace onnx_resume
