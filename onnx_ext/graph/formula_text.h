#pragma once

#include <map>

#include "onnx_ext/graph/builder.h"

namespace onnx_resume {

// Writes the nodes behind some values in ONNX's text syntax. The same formula gives the same text.
class FormulaWriter {
 public:
  // Refuses, since a formula cannot hold that node.
  using Reject = void (*)(const Node&);

  // `names` has the formula's inputs, by their ids.
  FormulaWriter(const GraphBuilder& builder, std::map<int, std::string> names, Reject reject)
      : builder_(builder), names_(std::move(names)), reject_(reject) {}

  // Writes whatever the roots need, and returns their names.
  Strings NamesOf(const Values& roots);
  const std::string& text() const { return text_; }

 private:
  void Write(const BuiltNode& node);
  std::string TextOf(const Node& node, const Attribute& attribute) const;

  const GraphBuilder& builder_;
  std::map<int, std::string> names_;
  Reject reject_;
  std::string text_;
  int written_ = 0;
};

// A traced optimizer's function. `inputs` are leaves, and it casts what it is given to their types.
std::string UpdateFunctionText(const Values& inputs, const Strings& output_names, const Values& outputs);

}  // namespace onnx_resume
