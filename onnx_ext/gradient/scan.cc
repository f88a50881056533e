// Backpropagation through time: a Scan in the other direction, whose body is the gradient of the forward body.
#include <algorithm>
#include <ranges>

#include "onnx_ext/gradient/differentiate.h"
#include "onnx_ext/gradient/lstm_shortcut.h"
#include "onnx_ext/gradient/rules.h"

namespace onnx_resume {
namespace {

// A step's products with outer matrices are its heavy part. The forward Scan keeps their results, and a matrix gets its
// gradient from one product over all steps.
class BackwardScan {
 public:
  explicit BackwardScan(const Backward& b)
      : b_(b),
        builder_(b.builder()),
        body_(b.node.body.value()),  // NOLINT(bugprone-unchecked-optional-access)
        states_(body_.state_count),
        explicit_inputs_(body_.inputs.size()) {
    SortNodes();
    for (size_t i = 0; i < b.node.in.size(); ++i) {
      const Value input = b.node.in[i];
      if (i < states_ ? !IsFloat(input.dtype()) : i < explicit_inputs_ || !b.asked[i] || !is_read_.contains(input.id()))
        continue;
      sought_.push_back(i);
      carried_.push_back(i < states_ && b.gradients[i] ? b.gradients[i] : FullLike(input, 0));
    }
    for (size_t i = states_; i < explicit_inputs_; ++i) {
      if (b.asked[i]) sought_.push_back(i);
    }
    for (size_t i = states_; i < b.gradients.size(); ++i) {
      if (b.gradients[i]) seeded_outputs_.push_back(i);
    }
  }

  Value Gradient() {
    Values sequences;
    for (size_t i = 0; i < explicit_inputs_; ++i)
      sequences.push_back(i < states_ ? builder_.History(b_.node, body_.inputs[i]) : b_.node.in[i]);
    for (const BuiltNode* product : products_) sequences.push_back(builder_.History(b_.node, product->out[0]));
    for (const size_t i : seeded_outputs_) sequences.push_back(b_.gradients[i]);
    const Values results =
        builder_.Scan(carried_, sequences, std::bind_front(&BackwardScan::Step, this), !body_.reverse);
    SetShortcuts(results);

    const auto place = std::ranges::find(sought_, b_.input);
    Value total = place == sought_.end() ? Value() : results.at(place - sought_.begin());
    for (size_t k = 0; k < products_.size() && b_.input >= explicit_inputs_; ++k) {
      if (!products_[k]->in[1].Is(b_.x)) continue;
      const Value rows = builder_.History(b_.node, products_[k]->in[0]);
      const Value gradient = Differentiate({MatMul(rows, b_.x)}, {results.at(sought_.size() + k)}, {b_.x}, {rows})[0];
      total = total ? total + gradient : gradient;
    }
    return total;
  }

 private:
  void SortNodes() {
    const auto is_outer = [&](Value value) {
      return std::ranges::any_of(b_.node.in | std::views::drop(explicit_inputs_),
                                 [&](Value each) { return each.Is(value); });
    };
    const auto rank_of = [&](Value value) { return builder_.TypeOf(value).shape.value_or(Shape()).size(); };
    for (const int index : body_.nodes) {
      const BuiltNode& node = builder_.node(index);
      if (node.Is("", "MatMul") && IsFloat(node.out[0].dtype()) && is_outer(node.in[1]) && rank_of(node.in[1]) == 2 &&
          rank_of(node.in[0]) > 0) {
        products_.push_back(&node);
        continue;
      }
      light_nodes_.push_back(index);
      for (const Value input : node.in) is_read_.insert(input.id());
    }
  }

  void SetShortcuts(const Values& results) {
    const std::optional<LstmShortcut> lstm = products_.size() == 1 ? LstmShortcutOf(b_) : std::nullopt;
    if (!lstm) return;
    for (size_t k = 0; k < sought_.size(); ++k) {
      if (lstm->of_input.contains(sought_[k])) builder_.SetShortcut(results[k], lstm->of_input.at(sought_[k]));
    }
    builder_.SetShortcut(results.back(), lstm->of_product);
  }

  // Takes the carried gradients, the forward step's inputs and products, and the gradients of its stacked outputs.
  // Gives the gradients of the `sought_` and then those of the products.
  Values Step(const Values& items) {
    auto item = items.begin() + std::ssize(carried_);
    absl::flat_hash_map<int, Value> replaced;
    Values inputs = b_.node.in;
    for (size_t i = 0; i < explicit_inputs_; ++i) replaced[body_.inputs[i].id()] = inputs[i] = *item++;
    Values variables;
    for (const size_t i : sought_) variables.push_back(inputs[i]);
    for (const BuiltNode* product : products_) variables.push_back(replaced[product->out[0].id()] = *item++);
    builder_.Replay(light_nodes_, replaced);
    const auto now = [&](Value value) { return replaced.contains(value.id()) ? replaced[value.id()] : value; };
    const auto result = [&](size_t i) { return now(builder_.node(builder_.ProducerOf(body_.outputs[i])).in[0]); };

    Values outputs;
    Values seeds;
    for (size_t k = 0; k < sought_.size() && sought_[k] < states_; ++k) {
      outputs.push_back(result(sought_[k]));
      seeds.push_back(items[k]);
    }
    for (const size_t i : seeded_outputs_) {
      outputs.push_back(result(i));
      seeds.push_back(*item++);
    }
    Values gradients = Differentiate(outputs, seeds, variables, inputs);
    for (size_t k = products_.size(); k-- > 0;) {
      const Value own = gradients[sought_.size() + k];
      if (!own) continue;
      const Value back = MatMul(own, Transpose(products_[k]->in[1], {1, 0}));
      const Values more = Differentiate({now(products_[k]->in[0])}, {back}, variables, inputs);
      for (size_t i = 0; i < more.size(); ++i) {
        if (more[i]) gradients[i] = gradients[i] ? gradients[i] + more[i] : more[i];
      }
    }
    for (size_t k = 0; k < gradients.size(); ++k) {
      if (!gradients[k]) gradients[k] = FullLike(variables[k], 0);
      if (k < sought_.size() && sought_[k] >= explicit_inputs_) gradients[k] = items[k] + gradients[k];
    }
    return gradients;
  }

  const Backward& b_;
  GraphBuilder& builder_;
  const ScanBody& body_;
  size_t states_;
  size_t explicit_inputs_;
  std::vector<const BuiltNode*> products_;
  std::vector<int> light_nodes_;
  absl::flat_hash_set<int> is_read_;  // By a light node.
  // The inputs to differentiate, in the order of the results. The gradients of states are carried, those of outer
  // values are summed as they are carried, and those of sequences are stacked.
  std::vector<size_t> sought_;
  Values carried_;
  std::vector<size_t> seeded_outputs_;
};

}  // namespace

std::vector<GradientRule> ScanGradients() {
  return {{"Scan", [](const Backward& b) { return BackwardScan(b).Gradient(); }}};
}

}  // namespace onnx_resume
