// A checkpoint's weights in Keras's own order, which is the order of the optimizer's slots.
#pragma once

#include <string>
#include <vector>

#include "converters/keras/formats/checkpoint.h"
#include "converters/keras/model/tracer.h"

namespace onnx_resume::keras {

struct StoredWeight {
  StoredVariable variable;
  std::string name;  // Unique. It names the parameter if the run has no forward graph.
  bool seems_trainable = true;
};

// The weights of one sublayer, whose order is certain.
struct WeightUnit {
  std::string attribute;  // The path to it from its block, such as "forward_layer/cell".
  std::string name;
  std::vector<StoredWeight> weights;
};

// The weights of one outermost layer.
struct WeightBlock {
  std::string name;
  std::vector<WeightUnit> units;
  bool order_is_known = true;
};

// `model` describes the checkpoint's own structure. It may be null, or hold custom layers.
std::vector<WeightBlock> ListWeights(const Checkpoint& checkpoint, const Json& model);

std::vector<StoredWeight> AllWeights(const std::vector<WeightBlock>& blocks);

// HDF5 stores a layer that nested models share once for each of them. If there are more than `wanted` weights,
// this drops those with the name and the bytes of an earlier one.
void DropRepeats(std::vector<WeightBlock>& blocks, size_t wanted);

// For each of `wanted`, the stored weight that it is, as a position in the concatenated blocks.
std::vector<size_t> MatchWeights(const std::vector<WeightBlock>& blocks, const std::vector<WeightSpec>& wanted,
                                 Checkpoint::Layout layout);

// Orders the units of custom layers by where their shapes appear among the optimizer's variables.
// Returns the names of the blocks for which that does not settle it.
std::vector<std::string> OrderBySlots(std::vector<WeightBlock>& blocks, const std::vector<StoredVariable>& variables);

}  // namespace onnx_resume::keras
