#include "onnx_ext/lower/fixed_shapes.h"

#include <absl/strings/str_join.h>

#include <algorithm>

#include "base/refusal.h"

namespace onnx_resume {
namespace {

std::string AxisName(const ValueInfo& info, size_t axis) {
  return axis < info.axis_names.size() && info.type.shape.value_or(Shape{}).at(axis) < 0 ? info.axis_names[axis] : "";
}

std::string Declared(const ValueInfo& info) {
  Strings extents;
  for (const int64_t extent : info.type.shape.value_or(Shape{})) {
    const std::string name = AxisName(info, extents.size());
    extents.push_back(extent >= 0 ? absl::StrCat(extent) : name.empty() ? "any" : name);
  }
  return absl::StrCat(info.name, " [", absl::StrJoin(extents, ", "), "]");
}

class ShapeFixer {
 public:
  explicit ShapeFixer(Model& model) : graphs_({&model.graph}) {
    for (Training& training : model.training) graphs_.push_back(&training.algorithm);
    const std::set<std::string> optional = InputsWithDefaults(model);
    for (Graph* graph : graphs_) {
      for (ValueInfo& input : graph->inputs) {
        if (!optional.contains(input.name)) inputs_.push_back(&input);
      }
      if (graph == graphs_[0]) model_input_count_ = inputs_.size();
    }
  }

  void Fix(const std::string& name, const Shape& shape) {
    if (shape.empty() || std::ranges::min(shape) < 1 || std::ranges::max(shape) > INT32_MAX)
      Refuse(Invalid("each size in the shape of '", name, "' must be from 1 to ", INT32_MAX, "."));
    if (ValueInfo* input = InputCalled(name)) return FixInput(*input, shape);
    const auto has_axis = [&](const ValueInfo* input) { return std::ranges::count(input->axis_names, name) > 0; };
    if (shape.size() == 1 && !name.empty() && std::ranges::any_of(inputs_, has_axis)) return FixAxis(name, shape[0]);
    const auto describe = [](std::string* text, const ValueInfo* input) { *text += Declared(*input); };
    Refuse(Invalid("'", name, "' is neither an input nor an axis with one size. The inputs are ",
                   absl::StrJoin(inputs_, ", ", describe), "."));
  }

  void Spread() {
    for (Graph* graph : graphs_) {
      for (auto* infos : {&graph->inputs, &graph->outputs, &graph->value_info}) {
        for (ValueInfo& info : *infos) SpreadTo(info);
      }
    }
  }

 private:
  ValueInfo* InputCalled(const std::string& name) const {
    if (const auto own = std::ranges::find(inputs_, name, &ValueInfo::name); own != inputs_.end()) return *own;
    for (size_t i = 0; i < inputs_.size() && !name.empty(); ++i) {
      if (AliasOf(i, inputs_.size(), model_input_count_) == name) return inputs_[i];
    }
    return nullptr;
  }

  void FixInput(ValueInfo& input, const Shape& shape) {
    const auto fits = [](int64_t declared, int64_t given) { return declared < 0 || declared == given; };
    if (input.type.shape && !std::ranges::equal(*input.type.shape, shape, fits))
      Refuse(Invalid("the shape ", ShapeText(shape), " does not fit the input ", Declared(input),
                     ". Give one size for each axis."));
    for (size_t axis = 0; input.type.shape && axis < shape.size(); ++axis) {
      if (const std::string name = AxisName(input, axis); !name.empty()) FixAxis(name, shape[axis]);
    }
    given_[&input] = shape;
  }

  void FixAxis(const std::string& name, int64_t size) {
    if (const int64_t first = sizes_.try_emplace(name, size).first->second; first != size)
      Refuse(Invalid("the axis '", name, "' would be both ", first, " and ", size, ". Give it one size."));
  }

  void SpreadTo(ValueInfo& info) {
    if (given_.contains(&info)) info.type.shape = given_[&info];
    for (size_t axis = 0; info.type.shape && axis < info.axis_names.size(); ++axis) {
      if (const auto size = sizes_.find(info.axis_names[axis]); size != sizes_.end())
        (*info.type.shape)[axis] = size->second;
      if ((*info.type.shape)[axis] >= 0) info.axis_names[axis].clear();
    }
  }

  std::vector<Graph*> graphs_;
  std::vector<ValueInfo*> inputs_;
  size_t model_input_count_ = 0;
  std::map<std::string, int64_t> sizes_;
  std::map<const ValueInfo*, Shape> given_;
};

}  // namespace

Model WithShapes(Model model, const FixedShapes& shapes) {
  if (shapes.empty()) return model;
  ShapeFixer fixer(model);
  for (const auto& [name, shape] : shapes) fixer.Fix(name, shape);
  fixer.Spread();
  return model;
}

std::string AliasOf(size_t position, size_t input_count, size_t model_input_count) {
  if (position < model_input_count) return model_input_count == 1 ? "x" : "";
  return input_count - model_input_count == 1 ? "y" : "";
}

}  // namespace onnx_resume
