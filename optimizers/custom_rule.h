// What can be known of a rule that is ONNX functions without reading those: the tensors that it declares.
#pragma once

#include "optimizers/rules.h"

namespace onnx_resume {

inline constexpr const char* kCustomRule = "custom";
// One function updates all the weights of the groups that have its `name`. Only the first of those holds it.
inline constexpr const char* kTracedRule = "traced";
// Settings of a rule with state of the whole optimizer. No function can have a hyperparameter with a dot in its name.
inline constexpr const char* kSharedState = "shared.state";
inline constexpr const char* kSharedMeasure = "shared.measure";
inline constexpr const char* kSharedAdvance = "shared.advance";

// A traced rule with this flag keeps the weights finite when a gradient is not, so such a step is taken.
inline constexpr const char* kTakesNaN = "takes_nan";
// Whether the run has such a rule, or a dynamic loss scale.
bool TakesNaN(const Run& run);

// As the setting `slots` holds them. Each is "name", or has more of "name: type[extents] = start".
std::string JoinDeclarations(std::vector<std::string> declarations);
// Those of these tensors, which belong to a weight of that shape or else to the optimizer.
std::string DeclarationsOf(const StateTensors& tensors, const std::optional<Shape>& weight);
// An extent is a number, "w0" and so on for an axis of the weight, or "?" for any.
std::vector<SlotSpec> DeclaredTensors(std::string_view declarations, const Shape& weight);

// A traced rule's `slots` are such declarations for each shape of a weight, as in "[2, 3] m,v;[3] m".
std::vector<SlotSpec> TracedSlots(const Spec& rule, const Shape& weight);

// The state of the whole optimizer that its rules declare.
std::vector<SlotSpec> SharedStateOf(const Optimizer& optimizer);

}  // namespace onnx_resume
