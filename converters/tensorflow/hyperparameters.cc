// Learning rates, other settings and clipping, which a TensorFlow 1 graph holds as nodes.
#include <absl/strings/str_split.h>

#include <algorithm>
#include <cmath>

#include "converters/tensorflow/evaluator.h"
#include "converters/tensorflow/session.h"
#include "optimizers/formula_recorder.h"
#include "optimizers/schedules.h"

namespace onnx_resume::tf1 {
namespace {

void AskIfConstant(const std::string& question, const std::string& name, Session& s) {
  if (!s.assembly.options.schedule.is_null()) return;
  s.assembly.run.Ask({question, "schedule", {"KIND:KEY=VALUE,..."}, name + " keeps its value."});
}

// A placeholder or a variable that is not the step.
double NumberOfLeaf(int index, Session& s) {
  const TfNode& node = s.graph[index];
  if (node.IsPlaceholder()) {
    const Json& fed = s.FeedOf(node);
    if (!fed.is_number()) s.assembly.run.Ask({"What did the loop feed " + node.name + "?", "feed", {node.name + "=N"}});
    if (fed.is_number())
      AskIfConstant("Did the loop feed " + node.name + " other values during training?", node.name, s);
    return fed.is_number() ? fed.get<double>() : 0;
  }
  if (!s.saved.contains(index) || s.saved[index].count() != 1)
    Refuse(Invalid("the checkpoint lacks this variable as a single number. Save all the variables."));
  const std::vector<int> writers = s.WritersOf(index);
  const std::vector<int> in_step = s.graph.Ancestors(s.train_ops, TfGraph::Edges::kAll);
  if (std::ranges::find_first_of(writers, in_step) != writers.end())
    Refuse(Unsupported("each step changes this variable, and a schedule can only follow the global step."));
  if (!writers.empty()) AskIfConstant("Does the loop keep changing " + node.name + "?", node.name, s);
  return s.saved[index].Item();
}

// With `given` in place of that node's value.
Value FormulaAt(Port port, FormulaRecorder& formula, Session& s, std::optional<std::pair<int, double>> given = {}) {
  // Whatever comes before the given node is not needed.
  const std::vector<int> skipped = given ? s.graph.Ancestors({given->first}) : std::vector<int>();
  Evaluator evaluator(s.graph, formula, /*keeps_float64=*/true, [&](Evaluator& e, const TfNode& node, const Flows&) {
    const auto index = static_cast<int>(&node - &s.graph[0]);
    if (given && std::ranges::count(skipped, index) > 0 && (index == given->first || node.op != "Const"))
      return Flows(16, e.Scalar(given->second, DType::kFloat32));
    if (given && node.op == "Const" && !node.Get<Tensor>("value").shape().empty())
      return Flows{e.Scalar(0, DType::kFloat32)};
    if (index == s.counter) return Flows{{Cast(formula.Count(), e.Widened(node.TypeIn("dtype")))}};
    if (node.IsVariable() || node.IsPlaceholder()) return Flows{e.Scalar(NumberOfLeaf(index, s), node.TypeIn("dtype"))};
    return Flows();
  });
  const Value value = evaluator(port).value;
  if (!value) Refuse(Unsupported(s.graph[port].name, " is on a branch that is never taken."));
  return value;
}

std::optional<double> ConstantAt(Port port, Session& s) {
  FormulaRecorder formula;
  return formula.ConstantOf(FormulaAt(port, formula, s));
}

// exponential_decay keeps its name, since every framework has it.
std::optional<Scheduled> AsExponential(Port port, Session& s) {
  const TfNode& product = s.graph[s.graph.Through(port)];
  if (product.op != "Mul" || s.graph[product.Input(1)].op != "Pow") return std::nullopt;
  const TfNode& power = s.graph[product.Input(1)];
  const bool staircase = s.graph[power.Input(1)].op == "Floor";
  const TfNode& periods = s.graph[staircase ? s.graph[power.Input(1)].Input(0) : power.Input(1)];
  if (periods.op != "RealDiv" || s.graph[periods.Input(0)].op != "Cast" || !s.counter ||
      s.graph.VariableOf(s.graph[periods.Input(0)].Input(0)) != s.counter)
    return std::nullopt;
  const auto [rate, factor, steps] =
      std::tuple(ConstantAt(product.Input(0), s), ConstantAt(power.Input(0), s), ConstantAt(periods.Input(1), s));
  if (!rate || !factor || !steps) return std::nullopt;
  return Scheduled{*rate, {{"exponential", {{"steps", *steps}, {"factor", *factor}, {"staircase", staircase}}}}};
}

// tf.gradients names its nodes gradients/<the forward node>_grad/..., and adds up those of one weight.
bool IsFromGradients(const TfNode& node) {
  const std::vector<std::string_view> scopes = absl::StrSplit(node.name, '/');
  const auto first = std::ranges::find_if(scopes, [](std::string_view each) { return each.starts_with("gradients"); });
  if (first == scopes.end() || first + 1 == scopes.end()) return false;
  if (node.IsAny({"AddN", "ConcatV2"}) && scopes.end()[-2].starts_with("gradients")) return true;
  return std::any_of(first + 1, scopes.end() - 1, [](std::string_view each) { return each.ends_with("_grad"); });
}

struct Clip {
  Spec step;
  Port before;
  Port norm = {};  // Of a global norm.
};

// Whether `factor` is limit / max(norm, limit), and for which limit.
std::optional<double> LimitOfFactor(Port factor, int norm, Session& s) {
  const auto at = [&](double value) {
    FormulaRecorder formula;
    return formula.ConstantOf(FormulaAt(factor, formula, s, std::pair(norm, value))).value_or(NAN);
  };
  const double limit = static_cast<float>(at(0x1p60) * 0x1p60);
  const auto fits = [&](double share) { return std::abs(at(limit * share) - std::min(1 / share, 1.0)) < 1e-6; };
  return limit > 0 && std::ranges::all_of(std::array{1e-3, 0.9, 1.1, 30.0}, fits) ? std::optional(limit) : std::nullopt;
}

// Whether it is the root of the gradient's squares, summed over all axes. Selects keep the root's gradient finite.
bool IsOwnNorm(Port norm, Port gradient, const TfGraph& g) {
  const auto unguarded = [&](Port port) -> const TfNode& {
    return g[g[port].op.starts_with("Select") ? g[port].Input(1) : port];
  };
  if (unguarded(norm).op != "Sqrt") return false;
  const TfNode& sum = unguarded(unguarded(norm).Input(0));
  if (sum.op != "Sum" || g[sum.Input(0)].op != "Mul" || g[sum.Input(0)].in != std::vector{gradient, gradient})
    return false;
  // Axes that the user gave are named reduction_indices.
  return !g[sum.Input(1)].name.ends_with("reduction_indices");
}

std::optional<Clip> ClipAt(Port port, Session& s) {
  const TfGraph& g = s.graph;
  const TfNode& node = g[port];
  if (node.op == "ClipByValue" || (node.op == "Maximum" && g[node.Input(0)].op == "Minimum")) {
    const TfNode& upper = node.op == "Maximum" ? g[node.Input(0)] : node;
    const double limit = NumberAt(upper.in.back(), s);
    if (NumberAt(node.Input(1), s) != -limit) return std::nullopt;
    return Clip{{"clip_value", {{"limit", limit}}}, upper.Input(0)};
  }
  if (node.op == "RealDiv" && g[node.Input(0)].op == "Mul" && g[node.Input(1)].op == "Maximum") {
    const TfNode& scaled = g[node.Input(0)];
    const double limit = NumberAt(scaled.Input(1), s);
    if (NumberAt(g[node.Input(1)].Input(1), s) != limit || !IsOwnNorm(g[node.Input(1)].Input(0), scaled.Input(0), g))
      return std::nullopt;
    return Clip{{"clip_norm", {{"limit", limit}}}, scaled.Input(0)};
  }
  if (node.op != "Mul") return std::nullopt;
  const std::vector<int> behind = g.Ancestors({node.Input(1).node});
  const auto norm = std::find_if(behind.rbegin(), behind.rend(), [&](int each) { return g[each].op == "Sqrt"; });
  const auto limit = norm == behind.rend() ? std::nullopt : LimitOfFactor(node.Input(1), *norm, s);
  if (!limit) return std::nullopt;
  return Clip{{"clip_global_norm", {{"limit", *limit}}}, node.Input(0), {*norm}};
}

// Whether it is sqrt(2 * sum of L2Loss) over just those gradients.
bool IsNormOf(int norm, const std::vector<Port>& gradients, Session& s) {
  const TfGraph& g = s.graph;
  const TfNode& twice = g[g[norm].Input(0)];
  if (twice.op != "Mul" || g[twice.Input(0)].op != "Sum" || NumberAt(twice.Input(1), s) != 2) return false;
  std::multiset<Port> measured;
  for (const Port half : g[g[twice.Input(0)].Input(0)].in) {
    if (g[half].op != "L2Loss") return false;
    measured.insert(g.Through(g[half].Input(0)));
  }
  return measured == std::multiset(gradients.begin(), gradients.end());
}

}  // namespace

Scheduled ScheduledAt(Port port, Session& session) {
  if (const std::optional<Scheduled> named = AsExponential(port, session)) return *named;
  FormulaRecorder formula;
  const Value rate = FormulaAt(port, formula, session);
  const Scheduled unscaled = formula.AsScheduled(rate, 1);
  double peak = 0;
  for (int64_t count = 0; count < INT32_MAX; count += 1 + count / 4) peak = std::max(peak, ValueAt(unscaled, count));
  return formula.AsScheduled(rate, std::isfinite(peak) ? peak : 1);
}

double NumberAt(Port port, Session& session) {
  const std::optional<double> number = ConstantAt(port, session);
  if (!number) Refuse(Unsupported(session.graph[port].name, " changes with the step, and only a learning rate can."));
  return *number;
}

std::vector<Spec> ClippingOf(std::vector<Port>& gradients, Session& session) {
  const TfGraph& graph = session.graph;
  constexpr size_t kMostSteps = 4;
  std::vector<Spec> steps;
  for (Port& gradient : gradients) gradient = graph.Through(gradient);
  while (true) {
    const auto changed = std::ranges::find_if_not(gradients, [&](Port each) { return IsFromGradients(graph[each]); });
    if (changed == gradients.end()) return steps;
    const std::string name = graph[*changed].name;
    std::optional<Clip> first;
    bool is_alike = steps.size() < kMostSteps;
    for (Port& gradient : gradients) {
      const std::optional<Clip> clip = IsFromGradients(graph[gradient]) ? std::nullopt : ClipAt(gradient, session);
      if (!first) first = clip;
      is_alike = is_alike && clip && first && clip->step == first->step;
      if (!is_alike || !clip) break;
      gradient = graph.Through(clip->before);
    }
    if (!is_alike || !first ||
        (first->step.kind == "clip_global_norm" && !IsNormOf(first->norm.node, gradients, session))) {
      Refuse(Unsupported("the gradients pass through ", name, " before the update, and that is not one clipping of ",
                         "them all. To continue with another optimizer, add --fresh-optimizer --optimizer NAME."));
    }
    steps.insert(steps.begin(), first->step);
  }
}

}  // namespace onnx_resume::tf1
