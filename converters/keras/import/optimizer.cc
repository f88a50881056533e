#include "converters/keras/import/optimizer.h"

#include <absl/strings/ascii.h>

#include <algorithm>

#include "base/refusal.h"
#include "converters/keras/import/upgrade.h"
#include "converters/keras/optimizer/classes.h"
#include "converters/keras/optimizer/convert.h"
#include "converters/keras/optimizer/variable_layout.h"
#include "onnx_ext/run/manifest.h"
#include "optimizers/update.h"

namespace onnx_resume::keras {
namespace {

using Kind = VariableRole::Kind;

constexpr const char* kOwnClass = "ExactOptimizer";

Tensor Count(int64_t count) { return Tensor::FromInts({}, Ints{count}); }

// The source's own config if Keras 3 wrote it, since that may hold more than one rule.
Json StockConfig(const Run& run, const Dialect& source) {
  if (source.keras3()) {
    Json config = run.source.optimizer_config;
    const bool is_whole = config.is_object() && config.contains("module") && !IsOwnOptimizer(config);
    if (is_whole && OnlyKeras3Has(config)) return config;
  }
  if (!HasOnePlainGroup(run)) return nullptr;
  Recipe recipe{run.optimizers[0].groups[0], run.optimizers[0].steps, run.loss_scale};
  const auto config = Attempt([&] { return WriteConfig(recipe, Generation::kKeras3); });
  return config.ok() && recipe.differences.empty() ? *config : Json();
}

Spec WhatChangesAStep(const Spec& rule) {
  Spec spec = WithDefaults(rule);
  for (const char* key : {"double_scalars", "initial_accumulator"}) spec.settings.erase(key);
  return spec;
}

// Whether reading the config gives the run's own rules, with the state that it has.
bool Repeats(const Run& run, const Run& stock) {
  const auto same_group = [](const Group& a, const Group& b) {
    return WhatChangesAStep(a.rule) == WhatChangesAStep(b.rule) && a.rate == b.rate && a.decay == b.decay &&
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

NamedTensor ValueOf(const VariableRole& role, const Run& run) {
  const Optimizer& optimizer = run.optimizers.at(role.optimizer);
  const auto slot = [&](size_t index, const std::string& name) {
    return NamedTensor{SlotName(run.parameters[index], name), run.parameters[index].slots.at(name)};
  };
  switch (role.kind) {
    case Kind::kSlot:
      if (run.parameters.at(role.parameter).slots.contains(role.slot)) return slot(role.parameter, role.slot);
      break;
    case Kind::kCount: return {CountName(optimizer), Count(optimizer.count)};
    case Kind::kStep: return {std::string(kStepName), Count(run.step)};
    case Kind::kRate:
      if (!optimizer.groups.empty())
        return {RateName(optimizer.groups[0]), Tensor::Scalar(DType::kFloat32, optimizer.groups[0].rate.base)};
      break;
    case Kind::kMomentumProduct: return slot(optimizer.groups.at(0).parameters.at(0), "momentum_product");
    case Kind::kLossScale:
      return {std::string(kLossScaleName), Tensor::Scalar(DType::kFloat32, run.loss_scale.value_or(LossScale{}).scale)};
    case Kind::kGoodSteps: return {std::string(kGoodStepsName), Count(run.loss_scale.value_or(LossScale{}).good_steps)};
    case Kind::kUnused: break;
  }
  return {"", Tensor::Filled(DType::kFloat32, role.shape, 0)};
}

// Loading a model drops the names of the models around a layer from a variable's path. Patterns must not notice.
bool RepeatsAfterLoading(const Run& run, const OptimizerSetup& setup, const Dialect& dialect,
                         std::vector<TrainedWeight> weights) {
  for (bool shortened = true; shortened;) {
    Run stock{.parameters = run.parameters};
    for (Parameter& parameter : stock.parameters) parameter.sparse_rows.reset();
    std::vector<TrainedWeight> assigned = weights;
    const absl::Status status = Attempt([&] {
      AssignGroups(setup, {}, stock, assigned);
      AddOptimizers(setup, dialect, assigned, stock);
    });
    if (!status.ok() || !Repeats(run, stock)) return false;
    shortened = false;
    for (TrainedWeight& weight : weights) {
      if (std::ranges::count(weight.path, '/') < 2) continue;
      weight.path.erase(0, weight.path.find('/') + 1);
      shortened = true;
    }
  }
  return true;
}

std::optional<WrittenOptimizer> StockOptimizer(const Run& run, std::vector<TrainedWeight> weights,
                                               const std::string& backend) {
  const Json config = StockConfig(run, SourceDialect(run));
  if (config.is_null()) return std::nullopt;
  Dialect dialect = Dialect::FromVersion(kWrittenVersion);
  dialect.backend = backend;
  const OptimizerSetup setup = ReadOptimizer(config, {dialect});
  if (!RepeatsAfterLoading(run, setup, dialect, weights)) return std::nullopt;
  Run stock{.parameters = run.parameters};
  AssignGroups(setup, {}, stock, weights);
  WrittenOptimizer written{config};
  const VariableLayout layout = NewestLayout(setup, dialect, weights, run);
  for (const VariableRole& role : layout) written.variables.push_back(ValueOf(role, run));
  if (setup.routing == OptimizerSetup::Routing::kByPath) {
    // Keras saves the parts of a MultiOptimizer a second time, keyed by class and number.
    std::map<std::string, int> seen;
    const size_t wrappers = setup.keras3_scale_wrapper ? 6 : 2;
    for (size_t part = 0, at = wrappers; part < setup.optimizers.size(); ++part) {
      const std::string type = SnakeCase(setup.optimizers[part].type->name);
      const int number = seen[type]++;
      const std::string group =
          absl::StrCat("optimizer/", setup.keras3_scale_wrapper ? "inner_optimizer/" : "", "optimizers/", type,
                       number > 0 ? absl::StrCat("_", number) : "", "/vars/");
      for (size_t i = 0; at < layout.size() && layout[at].optimizer == part; ++at)
        written.inner_variables.push_back({absl::StrCat(group, i++), written.variables[at].tensor});
    }
  }
  if (setup.keras3_scale_wrapper) {
    constexpr size_t kWrapperVariables = 4;
    for (size_t i = kWrapperVariables; i < written.variables.size(); ++i) {
      written.inner_variables.push_back(
          {absl::StrCat("optimizer/inner_optimizer/vars/", i - kWrapperVariables), written.variables[i].tensor});
    }
  }
  return written;
}

}  // namespace

std::string SnakeCase(std::string_view name) {
  std::string snake;
  for (size_t i = 0; i < name.size(); ++i) {
    const bool begins_word =
        (i + 1 < name.size() && absl::ascii_islower(name[i + 1])) || (i > 0 && absl::ascii_islower(name[i - 1]));
    if (i > 0 && absl::ascii_isupper(name[i]) && begins_word) snake += '_';
    snake += absl::ascii_tolower(name[i]);
  }
  return snake;
}

Dialect SourceDialect(const Run& run) {
  const Source& source = run.source;
  Dialect dialect = Dialect::FromVersion(source.framework == "keras" ? source.version : "");
  if (dialect.major == 0 && !source.model_config.is_null())
    dialect = {.major = DumpJson(source.model_config).find("\"batch_shape\"") == std::string::npos ? 2 : 3,
               .minor = 15};
  dialect.backend = source.backend;
  return dialect;
}

WrittenOptimizer OptimizerFor(const Run& run, std::vector<TrainedWeight> weights, const std::string& backend,
                              bool may_be_stock) {
  // A file does not name its backend, so one from JAX may well be opened on TensorFlow, which is Keras's default.
  may_be_stock = may_be_stock && (!backend.empty() || StockOptimizer(run, weights, ""));
  const std::string chosen = backend.empty() ? SourceDialect(run).backend : backend;
  if (auto stock = may_be_stock ? StockOptimizer(run, weights, chosen) : std::nullopt) return *std::move(stock);
  Ints order;
  for (const TrainedWeight& weight : weights) order.push_back(static_cast<int64_t>(weight.parameter));
  // As text, since Keras would take parts of it for its own.
  const Json config = {{"name", "exact_optimizer"}, {"outline", DumpJson(OutlineOf(run))}, {"order", order}};
  WrittenOptimizer written{{{"module", "onnx_resume.keras"},
                            {"class_name", kOwnClass},
                            {"config", config},
                            {"registered_name", absl::StrCat(kOwnPackage, kOwnClass)}}};
  written.variables = {{"", Count(run.step)},
                       {"", Tensor::Scalar(DType::kFloat32, run.optimizers.at(0).groups.at(0).rate.base)}};
  std::ranges::copy(OptimizerState(run), std::back_inserter(written.variables));
  return written;
}

bool IsOwnOptimizer(const Json& config) {
  return TextMember(config, "class_name").ends_with(kOwnClass) && Member(config, "config").contains("outline");
}

void RestoreOwnOptimizer(const Json& config, const std::vector<Tensor>& variables, const std::vector<size_t>& trained,
                         Run& run) {
  const Json& settings = Member(config, "config");
  const Json outline = ParseJson(TextMember(settings, "outline"));
  if (!Member(settings, "links").is_null()) {
    Refuse(
        Unsupported("this optimizer keeps its state in the layout of the run that it resumed. Export the very model "
                    "that to_keras returned, with onnx_resume.export."));
  }
  const auto order = settings.at("order").get<Ints>();
  std::map<std::string, Tensor> state;
  const std::vector<NamedTensor> expected = OptimizerState(RunFromOutline(outline));
  if (variables.size() != expected.size() + 2 || order.size() != trained.size())
    Refuse(Corrupt("the optimizer's variables do not fit its config. Save the model again."));
  for (size_t i = 0; i < expected.size(); ++i)
    state[expected[i].name] = variables[i + 2].Cast(expected[i].tensor.dtype());
  const Run saved = RunFromOutline(outline, state);
  std::map<size_t, size_t> moved;
  for (size_t i = 0; i < order.size(); ++i) {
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
