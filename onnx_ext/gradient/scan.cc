// Backpropagation through time: a Scan in the other direction, whose body is the gradient of the forward body.
#include "onnx_ext/gradient/differentiate.h"
#include "onnx_ext/gradient/rules.h"

namespace onnx_resume {
namespace {

Values Part(const Values& values, size_t begin, size_t end) {
  return {values.begin() + static_cast<int64_t>(begin), values.begin() + static_cast<int64_t>(end)};
}

void Append(Values& to, const Values& more) { to.insert(to.end(), more.begin(), more.end()); }

// For each step, the states that entered it.
Values StateHistory(GraphBuilder& builder, const BuiltNode& node, const ScanBody& body) {
  const size_t states = body.state_count;
  const Values results = builder.Scan(
      Part(node.in, 0, states), Part(node.in, states, body.inputs.size()),
      [&](const Values& inputs) {
        Values outputs = Part(builder.ReplayBody(body, inputs), 0, states);
        Append(outputs, Part(inputs, 0, states));
        return outputs;
      },
      body.reverse);
  return Part(results, states, 2 * states);
}

Value ScanGradient(const Backward& b) {
  GraphBuilder& builder = b.builder();
  const ScanBody& body = b.node.body.value();  // NOLINT(bugprone-unchecked-optional-access)
  const size_t states = body.state_count;
  const size_t explicit_inputs = body.inputs.size();

  // The inputs to differentiate, in the order of the backward Scan's results. The gradients of states are carried,
  // those of outer values are summed as they are carried, and those of sequences are stacked.
  std::vector<size_t> sought;
  Values carried;
  for (size_t i = 0; i < b.node.in.size(); ++i) {
    if (i < states ? !IsFloat(b.node.in[i].dtype()) : i < explicit_inputs || !b.asked[i]) continue;
    sought.push_back(i);
    carried.push_back(i < states && b.gradients[i] ? b.gradients[i] : FullLike(b.node.in[i], 0));
  }
  for (size_t i = states; i < explicit_inputs; ++i) {
    if (b.asked[i]) sought.push_back(i);
  }

  Values sequences = states > 0 ? StateHistory(builder, b.node, body) : Values();
  Append(sequences, Part(b.node.in, states, explicit_inputs));
  std::vector<size_t> seeded_outputs;
  for (size_t i = states; i < b.gradients.size(); ++i) {
    if (!b.gradients[i]) continue;
    seeded_outputs.push_back(i);
    sequences.push_back(b.gradients[i]);
  }

  const auto backward_step = [&](const Values& items) {
    Values inputs = Part(items, carried.size(), carried.size() + explicit_inputs);
    const Values results = builder.ReplayBody(body, inputs);
    Append(inputs, Part(b.node.in, explicit_inputs, b.node.in.size()));
    Values outputs;
    Values variables;
    Values seeds;
    for (size_t k = 0; k < sought.size(); ++k) {
      variables.push_back(inputs[sought[k]]);
      if (sought[k] >= states) continue;
      outputs.push_back(results[sought[k]]);
      seeds.push_back(items[k]);
    }
    for (const size_t i : seeded_outputs) outputs.push_back(results[i]);
    Append(seeds, Part(items, carried.size() + explicit_inputs, items.size()));

    Values gradients = Differentiate(outputs, seeds, variables, inputs);
    for (size_t k = 0; k < sought.size(); ++k) {
      if (!gradients[k]) gradients[k] = FullLike(variables[k], 0);
      if (sought[k] >= explicit_inputs) gradients[k] = items[k] + gradients[k];
    }
    return gradients;
  };
  const Values gradients = builder.Scan(carried, sequences, backward_step, !body.reverse);
  return gradients.at(std::ranges::find(sought, b.input) - sought.begin());
}

}  // namespace

std::vector<GradientRule> ScanGradients() { return {{"Scan", ScanGradient}}; }

}  // namespace onnx_resume
