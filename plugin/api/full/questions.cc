#include "plugin/api/full/questions.h"

#include <algorithm>

#include "base/refusal.h"
#include "base/registry.h"
#include "converters/config/config.h"
#include "converters/jaxpr/program.h"
#include "converters/keras/import/import.h"
#include "converters/keras/import/optimizer.h"
#include "converters/keras/import/upgrade.h"
#include "converters/match.h"
#include "converters/optax/state.h"
#include "converters/torch/aten/program.h"
#include "converters/torch/hooked.h"
#include "converters/torch/import.h"
#include "converters/torch/stock_layout.h"
#include "onnx_ext/lower/host_programs.h"
#include "onnx_ext/lower/inference_model.h"
#include "onnx_ext/lower/lower.h"
#include "onnx_ext/proto/model_file.h"
#include "onnx_ext/run/adopt.h"
#include "onnx_ext/run/manifest.h"
#include "onnx_ext/run/open_order.h"
#include "onnx_ext/run/run_file.h"
#include "onnx_ext/run/state.h"
#include "optimizers/schedules.h"
#include "optimizers/update.h"
#include "plugin/api/description.h"
#include "plugin/api/parts.h"
#include "plugin/outputs/replacing.h"
#include "plugin/report/describe.h"
#include "plugin/trainer/dataset.h"
#include "plugin/trainer/failed_check.h"
#include "plugin/trainer/initialization.h"
#include "plugin/trainer/made_up_data.h"
#include "plugin/trainer/trainer.h"

namespace onnx_resume {
namespace {

using Q = const Question&;

const Run& Described(Q q) {
  if (q.model.training.empty()) Refuse(Invalid("this question needs a run"));
  RequireRulesSayAll(q.model, q.run);
  return q.run;
}

Json Names(const std::vector<ValueInfo>& infos) {
  Json names = Json::array();
  for (const ValueInfo& info : infos) names.push_back(info.name);
  return names;
}

Json Describe(Q q) {
  if (q.model.training.empty()) Refuse(Invalid("this question needs a run"));
  Json json = report::DescribeAsJson(q.run);
  const bool has_graph = !q.model.graph.outputs.empty();
  json["has_keras_config"] = !q.run.source.model_config.is_null();
  json["has_manifest"] = q.model.metadata.contains(kManifestKey);
  json.update({{"inputs", Names(DataInputs(q.model, q.model.graph))},
               {"outputs", Names(q.model.graph.outputs)},
               {"targets", has_graph ? Names(DataInputs(q.model, q.model.training[0].algorithm)) : Json::array()}});
  for (const Graph* graph : {&q.model.graph, &q.model.training[0].algorithm}) {
    for (const ValueInfo& input : has_graph ? DataInputs(q.model, *graph) : std::vector<ValueInfo>()) {
      json["shapes"][input.name] = input.type.shape ? Json(*input.type.shape) : Json();
      json["axes"][input.name] = input.axis_names;
      json["dtypes"][input.name] = NameOf(input.type.dtype);
    }
  }
  return json;
}

Json State(Q q) {
  RequireSettledOrder(q.run);
  for (const auto& [name, tensor] : InitializersOf(q.model)) q.returned.push_back({name, tensor->Owned()});
  return nullptr;
}

Json Parts(Q q) {
  if (q.model.training.empty()) Refuse(Invalid("this question needs a run"));
  q.returned = PartsOf(q.model);
  return nullptr;
}

Json Infer(Q q) {
  const std::vector<ValueInfo> inputs = DataInputs(q.model, q.model.graph);
  const std::vector<Tensor> given = q.given.empty() ? std::vector<Tensor>() : InOrder(q.given, inputs, inputs.size());
  if (!given.empty()) RequireValidInputs(q.model, q.run, given);
  const auto [used, outputs] = Predict(q.model, given);
  for (size_t i = 0; i < used.size() && q.given.empty(); ++i) q.returned.push_back({inputs[i].name, used[i]});
  for (size_t i = 0; i < outputs.size(); ++i) q.returned.push_back({q.model.graph.outputs[i].name, outputs[i]});
  return nullptr;
}

// Each group's rate and scheduled settings, at the counters `step` and `counts`.
Json Schedule(Q q) {
  Json groups = Json::array();
  const Run moment{.step = q.arguments.at("step")};
  for (size_t i = 0; const Optimizer& optimizer : Described(q).optimizers) {
    const Optimizer counted{.count = q.arguments.at("counts").at(i++)};
    for (const Group& group : optimizer.groups) {
      const int64_t position = ScheduleCount(moment, counted, group);
      Json& values = groups.emplace_back(
          Json{{"lr", group.rate.schedules.empty() ? Json() : Json(ValueAt(group.rate, position))}});
      values["clock"] = {{"position", position},
                         {"period", group.clock.period},
                         {"known_before", group.rate.known_before.value_or(INT64_MAX)}};
      if (position >= group.rate.known_before.value_or(INT64_MAX)) values["refusal"] = kScheduleHasEnded;
      for (const auto& [key, scheduled] : group.scheduled_settings) values[key] = ValueAt(scheduled, position);
    }
  }
  return groups;
}

// Each group's rate and scheduled settings at each of the `positions` of its clock.
Json Rates(Q q) {
  const Ints positions = q.arguments.at("positions");
  const auto table = [&](const std::string& name, const Scheduled& scheduled) {
    std::vector<double> values(positions.size());
    std::ranges::transform(positions, values.begin(), [&](int64_t position) { return ValueAt(scheduled, position); });
    q.returned.push_back({name, Tensor::FromDoubles(DType::kFloat64, {std::ssize(values)}, values)});
  };
  for (size_t index = 0; const Optimizer& optimizer : Described(q).optimizers) {
    for (const Group& group : optimizer.groups) {
      table(absl::StrCat(index, "/lr"), group.rate);
      for (const auto& [key, scheduled] : group.scheduled_settings) table(absl::StrCat(index, "/", key), scheduled);
      ++index;
    }
  }
  return nullptr;
}

// Several short trials of a run without a graph, on one trainer. Each starts from the run's state, with the next row of
// each given state tensor, and takes its number of `steps`, with the next rows of the gradients.
Json TryUpdates(Q q) {
  const auto trainer = Trainer::Create(q.model, {.takes_gradients = true});
  const auto row = [](const Tensor& rows, int64_t at) {
    return rows.Rows(at, at + 1).Reshaped({rows.shape().begin() + 1, rows.shape().end()});
  };
  const Ints lengths = q.arguments.at("steps");
  std::vector<std::vector<double>> reached(Described(q).parameters.size());
  for (int64_t trial = 0, step = 0; trial < std::ssize(lengths); ++trial) {
    std::vector<NamedTensor> start;
    for (const auto& [name, rows] : q.given) {
      if (!name.starts_with("gradient/")) start.push_back({name, row(rows, trial)});
    }
    trainer->Restore(WithState(q.model, start));
    for (const int64_t end = step + lengths[trial]; step < end; ++step) {
      std::vector<NamedTensor> gradients;
      for (const auto& [name, rows] : q.given) {
        if (name.starts_with("gradient/")) gradients.push_back({name, row(rows, step)});
      }
      OrRefuse(trainer->Step(InOrder(gradients, trainer->data_inputs(), 0)).refusal);
    }
    for (size_t i = 0; i < reached.size(); ++i)
      std::ranges::copy(trainer->model().graph.initializers[i].tensor.ToDoubles(), std::back_inserter(reached[i]));
  }
  for (size_t i = 0; i < reached.size(); ++i) {
    const auto& [name, weight] = q.model.graph.initializers[i];
    Shape shape = weight.shape();
    shape.insert(shape.begin(), std::ssize(lengths));
    q.returned.push_back({name, Tensor::FromDoubles(DType::kFloat64, shape, reached[i])});
  }
  return nullptr;
}

// Of the run, or of the outline that stands in for it.
Json OfOptimizer(Q q, absl::FunctionRef<Json(const Run&)> answer) {
  const Json& outline = Member(q.arguments, "outline");
  if (!outline.is_string()) return answer(Described(q));
  return answer(RunFromOutline(ParseJson(outline.get<std::string>())));
}

Json UpdateProgramOf(Q q) {
  const bool rates_are_given = Member(q.arguments, "rates_are_given") == true;
  return OfOptimizer(q, [&](const Run& run) { return UpdateProgram(run, rates_are_given, q.returned); });
}

Json KerasOptimizer(Q q) {
  const Run& run = Described(q);
  std::map<std::string, size_t> index_of;
  for (size_t i = 0; i < run.parameters.size(); ++i) index_of[run.parameters[i].name] = i;
  std::vector<keras::TrainedWeight> weights;
  for (const Json& weight : q.arguments.at("weights")) {
    weights.push_back({.parameter = index_of.at(weight.at("parameter")),
                       .path = weight.at("path"),
                       .use = weight.at("looked_up") == true ? Use::kLookupOnly : Use::kDense});
  }
  const keras::WrittenOptimizer written =
      keras::OptimizerFor(run, weights, q.arguments.at("backend"), q.arguments.at("stock") == true);
  q.returned = written.variables;
  return {{"optimizer", written.config}, {"objective", keras::ObjectiveFor(run)}};
}

Json Import(Q q) {
  Config arguments(q.arguments);
  const std::string target = arguments.Choice("to", {"", "torch", "trainer", "lightning", "keras", "onnx"});
  const std::string path = arguments.Text("path");
  if (!arguments.Has("to") || path.empty() || q.model.training.empty())
    Refuse(Invalid("it needs a run, `to` and `path`."));
  if (!arguments.Flag("force")) RequireRoomForImport(path, target, "add \"force\": true");
  if (target == "onnx") {
    Model model = q.model;
    InitializeIfNew(model);
    WriteModel(InferenceModel(std::move(model), q.run.step), path, {.inline_limit = kLargestSingleFile});
    return Json::array();
  }
  const Model model = Adopted(q.model);
  const Run run = DescribeRun(model);
  RequireRulesSayAll(model, run);
  if (target != "keras") {
    torch::Loop loop{.clips = arguments.Flag("loop_clips")};
    if (arguments.Has("steps_per_epoch")) loop.steps_per_epoch = arguments.Count("steps_per_epoch");
    return torch::Import(run, target, path, loop);
  }
  const auto confirm = [&](const Model& rebuilt, std::string_view name) {
    return RequireSameLoss(model, rebuilt, name);
  };
  return keras::Import(run, path, {arguments.Text("version"), arguments.Text("backend")}, confirm);
}

struct Entry {
  std::string_view name;
  Json (*answer)(Q);
};

}  // namespace

Json Ask(std::string_view name, const Question& question) {
  static const std::vector<Entry> entries = {
      {"describe", Describe},
      {"state", State},
      {"parts", Parts},
      {"infer", Infer},
      {"import", Import},
      {"schedule", Schedule},
      {"rates", Rates},
      {"try_updates", TryUpdates},
      {"outline", [](Q q) { return Json(DumpJson(OutlineOf(Described(q)))); }},
      {"update_program", UpdateProgramOf},
      {"forward_program",
       [](Q q) {
         return ForwardProgram(q.model, Described(q), q.arguments.at("operators").get<Strings>(), q.returned);
       }},
      {"evaluation_program", [](Q q) { return EvaluationProgram(q.model, q.arguments.at("operators"), q.returned); }},
      {"match", [](Q q) { return MatchToModel(q.model, Described(q), q.arguments); }},
      {"keras_optimizer", KerasOptimizer},
      {"optax_optimizer", [](Q q) { return optax::StockPlan(Described(q)); }},
      {"torch_optimizer", [](Q q) { return torch::HookedPlan(Described(q)); }},
      {"aten_operators", [](Q) { return Json(torch::AtenOperators()); }},
      {"jax_primitives", [](Q) { return Json(jaxpr::Primitives()); }},
      {"plateau", [](Q q) { return torch::PlateauState(q.run); }},
      {"torch_hook",
       [](Q q) { return OfOptimizer(q, [&](const Run& run) { return torch::BeforeStep(run, q.arguments); }); }},
  };
  const Entry* entry = FindEntry(entries, name);
  if (!entry) Refuse(Invalid("the question '", name, "' is not one of ", EntryNames(entries), "."));
  const absl::StatusOr<Json> answer = Catching([&] { return entry->answer(question); });
  if (IsMalformed(answer.status()))
    Refuse(Invalid("an argument of the question '", name,
                   "' is missing or of another type. docs/c-interface.md lists them."));
  return OrRefuse(answer);
}

}  // namespace onnx_resume
