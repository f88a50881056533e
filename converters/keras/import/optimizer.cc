#include "converters/keras/import/optimizer.h"

#include <algorithm>

#include "converters/keras/optimizer/convert.h"
#include "converters/keras/optimizer/variable_layout.h"
#include "onnx_ext/run/manifest.h"
#include "optimizers/support/refusal.h"
#include "optimizers/update.h"

namespace onnx_resume::keras {
namespace {

using Kind = VariableRole::Kind;

constexpr const char* kOwnClass = "ExactOptimizer";

Tensor Count(int64_t count) { return Tensor::FromInts({}, Ints{count}); }

// The source's own config if Keras 3 wrote it, since that may hold more than one rule.
Json StockConfig(const Run& run, const Dialect& source) {
  if (source.keras3() && run.source.contains("optimizer_config")) {
    Json config = OrRefuse(ParseJson(run.source.at("optimizer_config")));
    const bool is_whole = config.is_object() && config.contains("module") && !IsOwnOptimizer(config);
    if (is_whole && OnlyKeras3Has(config)) return config;
  }
  if (run.optimizers.size() != 1 || run.optimizers[0].groups.size() != 1) return nullptr;
  const Group& group = run.optimizers[0].groups[0];
  if (group.maximize || !group.scheduled_settings.empty() || (group.clock != Clock{} && !group.rate.schedules.empty()))
    return nullptr;
  Recipe recipe{group, run.optimizers[0].steps, run.loss_scale};
  const auto config = Catching([&] { return WriteConfig(recipe, Generation::kKeras3); });
  return config.ok() && recipe.differences.empty() ? *config : Json();
}

// Leaves out what does not change a step.
Spec Plain(Spec spec) {
  for (const char* key : {"double_scalars", "initial_accumulator"}) spec.settings.erase(key);
  if (spec.kind == "nadam" || spec.kind == "lamb") spec.settings.erase("epsilon_at");
  std::erase_if(spec.settings, [](const auto& setting) { return setting.second == Setting(false); });
  return spec;
}

// Whether reading the config gives the run's own rules, with the state that it has.
bool Repeats(const Run& run, const Run& stock) {
  const auto same_group = [](const Group& a, const Group& b) {
    return Plain(a.rule) == Plain(b.rule) && a.rate == b.rate && a.decay == b.decay &&
           std::ranges::is_permutation(a.parameters, b.parameters);
  };
  const auto same_optimizer = [&](const Optimizer& a, const Optimizer& b) {
    return a.steps == b.steps && std::ranges::equal(a.groups, b.groups, same_group);
  };
  const auto same_rows = [](const Parameter& a, const Parameter& b) {
    return a.sparse_rows == b.sparse_rows && a.missed_updates == 0 && !a.constraint;
  };
  return std::ranges::equal(run.optimizers, stock.optimizers, same_optimizer) &&
         std::ranges::equal(run.parameters, stock.parameters, same_rows);
}

Tensor ValueOf(const VariableRole& role, const Run& run) {
  const Optimizer& optimizer = run.optimizers.at(role.optimizer);
  const auto& slots = run.parameters.at(role.parameter).slots;
  switch (role.kind) {
    case Kind::kSlot:
      if (slots.contains(role.slot)) return slots.at(role.slot);
      break;
    case Kind::kCount: return Count(optimizer.count);
    case Kind::kStep: return Count(run.step);
    case Kind::kRate:
      return Tensor::Scalar(DType::kFloat32, optimizer.groups.empty() ? 0 : optimizer.groups[0].rate.base);
    case Kind::kMomentumProduct:
      return run.parameters[optimizer.groups.at(0).parameters.at(0)].slots.at("momentum_product");
    case Kind::kLossScale: return Tensor::Scalar(DType::kFloat32, run.loss_scale.value_or(LossScale{}).scale);
    case Kind::kGoodSteps: return Count(run.loss_scale.value_or(LossScale{}).good_steps);
    case Kind::kUnused: break;
  }
  return Tensor::Filled(DType::kFloat32, role.shape, 0);
}

std::optional<WrittenOptimizer> StockOptimizer(const Run& run, std::vector<TrainedWeight> weights,
                                               const std::string& backend) {
  const Json config = StockConfig(run, SourceDialect(run));
  if (config.is_null()) return std::nullopt;
  Dialect dialect = Dialect::FromVersion(kWrittenVersion);
  dialect.backend = backend;
  const OptimizerSetup setup = ReadOptimizer(config, {dialect});
  Run stock{.parameters = run.parameters};
  for (Parameter& parameter : stock.parameters) parameter.sparse_rows.reset();
  AssignGroups(setup, {}, stock, weights);
  AddOptimizers(setup, dialect, weights, stock);
  if (!Repeats(run, stock)) return std::nullopt;
  WrittenOptimizer written{config};
  for (const VariableRole& role : NewestLayout(setup, dialect, weights, run))
    written.variables.push_back(ValueOf(role, run));
  if (setup.keras3_scale_wrapper) {
    constexpr size_t kWrapperVariables = 4;
    for (size_t i = kWrapperVariables; i < written.variables.size(); ++i) {
      written.inner_variables.push_back(
          {absl::StrCat("optimizer/inner_optimizer/vars/", i - kWrapperVariables), written.variables[i]});
    }
  }
  return written;
}

}  // namespace

Dialect SourceDialect(const Run& run) {
  const auto entry = [&](const char* key) { return run.source.contains(key) ? run.source.at(key) : ""; };
  Dialect dialect = Dialect::FromVersion(entry("framework") == "keras" ? entry("version") : "");
  if (dialect.major == 0 && run.source.contains("model_config"))
    dialect = {.major = entry("model_config").find("\"batch_shape\"") == std::string::npos ? 2 : 3, .minor = 15};
  dialect.backend = entry("backend");
  return dialect;
}

WrittenOptimizer OptimizerFor(const Run& run, std::vector<TrainedWeight> weights, const std::string& backend) {
  if (auto stock = StockOptimizer(run, weights, backend)) return *std::move(stock);
  Ints order;
  for (const TrainedWeight& weight : weights) order.push_back(static_cast<int64_t>(weight.parameter));
  // As text, since Keras would take parts of it for its own.
  const Json config = {{"name", "exact_optimizer"}, {"outline", DumpJson(OutlineOf(run))}, {"order", order}};
  WrittenOptimizer written{{{"module", "onnx_resume.keras"},
                            {"class_name", kOwnClass},
                            {"config", config},
                            {"registered_name", absl::StrCat(kOwnPackage, kOwnClass)}}};
  written.variables = {Count(run.step), Tensor::Scalar(DType::kFloat32, run.optimizers.at(0).groups.at(0).rate.base)};
  for (const NamedTensor& state : OptimizerState(run)) written.variables.push_back(state.tensor);
  return written;
}

bool IsOwnOptimizer(const Json& config) {
  return TextMember(config, "class_name").ends_with(kOwnClass) && Member(config, "config").contains("outline");
}

void RestoreOwnOptimizer(const Json& config, const std::vector<Tensor>& variables, const std::vector<size_t>& trained,
                         Run& run) {
  const Json& settings = Member(config, "config");
  const Json outline = OrRefuse(ParseJson(TextMember(settings, "outline")));
  const auto order = settings.at("order").get<Ints>();
  std::map<std::string, Tensor> state;
  const std::vector<NamedTensor> expected = OptimizerState(OrRefuse(RunFromOutline(outline)));
  if (variables.size() != expected.size() + 2 || order.size() != trained.size())
    Refuse(Corrupt("the optimizer's variables do not fit its config. Save the model again."));
  for (size_t i = 0; i < expected.size(); ++i)
    state[expected[i].name] = variables[i + 2].Cast(expected[i].tensor.dtype());
  const Run saved = OrRefuse(RunFromOutline(outline, state));
  if (settings.contains("layouts"))
    Refuse(
        Unsupported("this optimizer keeps its state in the layout of another framework's weights, so it cannot be "
                    "exported from Keras."));
  std::map<size_t, size_t> moved;
  for (size_t i = 0; i < order.size(); ++i) {
    if (order[i] < 0) continue;
    const Parameter& from = saved.parameters.at(order[i]);
    Parameter& to = run.parameters[moved[order[i]] = trained[i]];
    to.slots = from.slots;
    to.sparse_rows = from.sparse_rows;
    to.missed_updates = from.missed_updates;
  }
  run.step = saved.step;
  run.loss_scale = saved.loss_scale;
  run.optimizers = saved.optimizers;
  const double first_rate = saved.optimizers.at(0).groups.at(0).rate.base;
  const double factor = static_cast<float>(first_rate) == variables[1].Item() ? 1 : variables[1].Item() / first_rate;
  for (Optimizer& optimizer : run.optimizers) {
    for (Group& group : optimizer.groups) {
      group.rate.base *= factor;
      for (size_t& parameter : group.parameters) parameter = moved.at(parameter);
    }
  }
}

}  // namespace onnx_resume::keras
