#include "onnx_ext/run/proof_record.h"

#include <algorithm>

#include "base/refusal.h"
#include "onnx_ext/run/manifest.h"

namespace onnx_resume {
namespace {

void FixAxes(ValueInfo& input, const Shape& fixed) {
  Shape shape = input.type.shape.value_or(Shape());
  if (!std::ranges::equal(shape, fixed, [](int64_t old, int64_t extent) { return old < 0 || old == extent; }))
    Refuse(Invalid("the input '", input.name, "' is ", ShapeText(shape), ", and cannot become ", ShapeText(fixed)));
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (fixed[axis] < 0) continue;
    shape[axis] = fixed[axis];
    if (!input.axis_names.empty()) input.axis_names[axis].clear();
  }
  input.type.shape = shape;
}

}  // namespace

Model WithProof(Model model, const Json& proof) {
  Json manifest = ReadManifest(model);
  if (manifest.is_null()) Refuse(Invalid("the file has no manifest in which to record a proof."));
  manifest["proved"] = proof.at("proved").get<Strings>();
  model.metadata[kManifestKey] = DumpJson(manifest);
  for (Graph* graph : {&model.graph, &model.training.at(0).algorithm}) {
    for (ValueInfo& input : graph->inputs) {
      if (const Json& fixed = Member(Member(proof, "shapes"), input.name); !fixed.is_null())
        FixAxes(input, fixed.get<Shape>());
    }
  }
  return model;
}

}  // namespace onnx_resume
