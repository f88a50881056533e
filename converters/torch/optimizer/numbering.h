// Which weight each of an optimizer's numbers stands for, where the checkpoint has no names.
#pragma once

#include <functional>

#include "converters/graph/binding.h"

namespace onnx_resume::torch {

// One place in a parameter group.
struct Entrant {
  size_t group;
  std::optional<Shape> shape;  // Of the weight, as its slots show it.
  bool trained;
  std::optional<size_t> weight = {};
};

struct Candidates {
  const std::vector<NamedWeight>& weights;
  std::vector<size_t> order;  // Those that may be parameters, in the model's order.
  // If the order comes from a graph, it holds only among weights of one shape, and not for those that are doubtful.
  bool from_graph = false;
  std::vector<bool> doubtful = {};
  std::function<bool(size_t group, size_t weight)> may_belong = {};
  bool groups_follow_each_other = false;  // As where each weight has a group of its own.
  // If it is set, it is called in place of a refusal where only the order within each group is unknown.
  std::function<void()> leave_open = {};
};

// Gives each trained entrant its weight, taking each group to be in the model's order. Refuses unless that leaves
// exactly one way. Returns whether the order mattered.
bool NumberEntrants(std::vector<Entrant>& entrants, const Candidates& candidates);

}  // namespace onnx_resume::torch
