#include <absl/strings/str_format.h>
#include <absl/strings/str_replace.h>

#include <CLI/CLI.hpp>
#include <iostream>

#include "base/limits.h"
#include "base/platform/system.h"
#include "base/text.h"
#include "converters/convert.h"
#include "plugin/command/commands.h"
#include "plugin/command/terminal.h"

namespace onnx_resume::command {
namespace {

constexpr int kRefused = 1;
constexpr int kWrongUsage = 2;
// As in diff(1).
constexpr int kDifferent = 1;
constexpr int kNotCompared = 2;
// As a shell reports a process that a signal has ended.
constexpr int kStoppedBySignal = 128;

using Action = std::function<void()>;

// The arguments of all commands. One command runs, so they may share fields.
struct Arguments {
  SourceArguments source;
  TrainArguments train;
  LowerArguments lower;
  DiffArguments diff;
  ImportArguments importing;
  std::vector<std::string> files;
  std::vector<double> weights;
  std::string file;
  std::string state;
  std::string output;
  std::string dialect;
  bool flag = false;
  bool force = false;
  int exit_status = 0;

  void RequireReplaceable(const std::string& path, OutputKind kind) const {
    if (!force) RequireSameKind(path, kind, kForce);
  }
};

// CLI11 would read "0,5" as 5 and "0100" as 64, so these hand it a number in its plainest spelling.
CLI::Validator WholeNumber(int64_t least, int64_t most = INT32_MAX) {
  const auto respell = [=](std::string& text) -> std::string {
    const std::optional<int64_t> number = ParseWholeNumber(text);
    if (!number || *number < least || *number > most)
      return absl::StrCat("'", text, "' is not a whole number from ", least, " to ", most, ".");
    text = absl::StrCat(*number);
    return "";
  };
  return {respell, least > 0 ? "POSITIVE" : "NONNEGATIVE"};
}

CLI::Validator Number(double least) {
  const auto respell = [=](std::string& text) -> std::string {
    const std::optional<double> number = ParseNumber(text);
    if (!number) return absl::StrCat("'", text, "' is not a number. Write it as in 0.5 or 1e-3.");
    if (!(*number >= least && *number <= 1e30)) return absl::StrCat("'", text, "' is not from ", least, " to 1e30.");
    text = absl::StrFormat("%.17g", *number);
    return "";
  };
  return {respell, least > 0 ? "POSITIVE" : "NONNEGATIVE"};
}

void AddDropoutFlags(CLI::App& app, std::optional<bool>& dropout) {
  CLI::Option* off =
      app.add_flag_callback("--no-dropout", [&] { dropout = false; }, "Switch off dropout and noise layers");
  app.add_flag_callback(
         "--dropout", [&] { dropout = true; }, "Switch them on again, if the run was last trained without")
      ->excludes(off);
}

// The option's value goes into `options`, under its name with underscores.
template <typename Type = std::string>
CLI::Option* AddKeyed(CLI::App& app, Json& options, const std::string& name, const std::string& purpose) {
  const auto keep = [&options, key = absl::StrReplaceAll(name.substr(2), {{"-", "_"}})](const Type& value) {
    options[key] = value;
  };
  if constexpr (std::is_same_v<Type, bool>) {
    return app.add_flag_function(name, [keep](int64_t count) { keep(count > 0); }, purpose);
  } else {
    return app.add_option_function<Type>(name, keep, purpose);
  }
}

void AddSourceOptions(CLI::App& app, Json& options) {
  const auto text = [&](const char* name, const char* type, const char* purpose) {
    AddKeyed(app, options, name, purpose)->type_name(type);
  };
  const auto repeatable = [&](const char* name, const char* type, const std::string& purpose) {
    AddKeyed<std::vector<std::string>>(app, options, name, purpose + "; may be repeated")
        ->type_name(type)
        ->allow_extra_args(false);
  };
  text("--model-config", "FILE.json", "The architecture, from model.to_json()");
  text("--graph", "FILE.onnx", "The model's exported graph; for PyTorch, also a .pt2 file");
  text("--loss", "NAME|FILE.json", "The loss, or the graph's output that is the loss");
  text("--optimizer", "NAME|FILE.json", "The optimizer, where the file lacks it; such as adamw:lr=1e-4");
  text("--param-names", "FILE", "The trained weights in the optimizer's order, one a line");
  text("--schedule", "KIND:KEY=VALUE,...", "Such as linear:warmup=5,total=40; or hold, to keep the rate");
  AddKeyed<int64_t>(app, options, "--steps-per-epoch", "The scheduler is stepped once in so many updates")
      ->transform(WholeNumber(1));
  AddKeyed<double>(app, options, "--clip-global-norm", "The limit of clip_grad_norm_; 0 for none")
      ->transform(Number(0));
  AddKeyed<double>(app, options, "--loss-factor", "What the loop multiplied the loss by")->transform(Number(1e-30));
  AddKeyed<bool>(app, options, "--plain-loop", "The loop did nothing else beyond forward, backward and step");
  AddKeyed<double>(app, options, "--learning-rate",
                   "A new learning rate for a run file, or one that a checkpoint lacks")
      ->transform(Number(0));
  AddKeyed<double>(app, options, "--average-decay", "Carries on the checkpoint's moving average with this decay")
      ->transform(Number(0));
  repeatable("--feed", "NAME=VALUE", "What a TensorFlow 1 loop feeds a placeholder, such as keep_prob=0.5");
  repeatable("--no-decay", "GLOB", "Weights that do not decay");
  repeatable("--freeze", "GLOB", "Weights and running statistics that stay as they are");
  repeatable("--train", "GLOB", "Tensors that are trained although they look constant or frozen");
  repeatable("--padding-idx", "GLOB=ROW", "An embedding's row that gets no gradient");
  repeatable("--ignore-key", "KEY", "An entry of a checkpoint to leave out");
  AddKeyed(app, options, "--class-weight", "The class_weight of Keras's fit, as in 0=1,1=5");
  AddKeyed<bool>(app, options, "--sample-weight", "Each batch of a Keras model has an array sample_weight");
  AddKeyed(app, options, "--keras-backend", "The backend that Keras 3 ran on")
      ->check(CLI::IsMember({"tensorflow", "jax", "torch"}));
  AddKeyed<bool>(app, options, "--fresh-optimizer", "Start a new optimizer, which leaves the loss curve");
  AddKeyed<bool>(app, options, "--no-graph", "Keep the weights and the optimizer, without the model's graph");
}

// Those of `train` and `eval`.
void AddDataOptions(CLI::App& app, TrainArguments& train) {
  app.add_option("run", train.run, "The run file")->required();
  app.add_option("--data", train.data, "Inputs by name (a sole one may be x), and targets y or y_<output>")
      ->type_name("FILE.npz|FILE.safetensors|FOLDER")
      ->required();
  app.add_option("--threads", train.threads, "By default, one for each core")->transform(WholeNumber(1, 1024));
  ProviderArguments& provider = train.provider;
  app.add_option("--provider", provider.name, "An execution provider of ONNX Runtime, such as cuda, webgpu or openvino")
      ->type_name("NAME");
  app.add_option("--provider-option", provider.options, "An option of the provider; may be repeated")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false);
  app.add_option("--provider-library", provider.library, "The provider's plugin; by default, that of your Python")
      ->type_name("FILE.so")
      ->needs("--provider");
  app.add_option("--runtime", provider.runtime, "The ONNX Runtime for the provider; by default, that of your Python")
      ->type_name("FILE.so");
}

void AddTrainOptions(CLI::App& app, TrainArguments& train) {
  const CLI::Validator positive = WholeNumber(1);
  const CLI::Validator non_negative = WholeNumber(0, limits::kCount);
  AddDataOptions(app, train);
  app.add_option("--batch-size", train.batch_size, "Rows in each batch")->required()->transform(positive);
  app.add_option("-o,--output", train.output, "Where to write the run; may be the input")->required();
  app.add_option("--steps", train.steps, "Stop after this many batches")->transform(non_negative);
  app.add_option("--epochs", train.epochs, "Stop after this many passes; 1 if --steps is not given")
      ->transform(positive);
  app.add_flag("--no-shuffle", train.no_shuffle, "Take the rows in order");
  app.add_option("--seed", train.seed, "For shuffling and dropout; the run keeps it")->transform(non_negative);
  AddDropoutFlags(app, train.dropout);
  app.add_flag("--hold-rate", train.hold_rate, "Keep the learning rate, where ReduceLROnPlateau would lower it");
  app.add_option("--validation-data", train.validation_data, "Held-out data, to evaluate after each epoch")
      ->type_name("FILE|FOLDER");
  app.add_option("--validate-every", train.validate_every, "Evaluate after this many steps instead")
      ->transform(positive)
      ->needs("--validation-data");
  app.add_option("--save-every", train.save_every, "Also write the output after this many steps")->transform(positive);
  app.add_option("--log", train.log, "Add step,loss,learning_rate for each step")->type_name("FILE.csv");
}

std::map<const CLI::App*, Action> AddCommands(CLI::App& app, Arguments& a) {
  std::map<const CLI::App*, Action> actions;
  const auto add = [&](const char* name, const char* purpose, Action action) -> CLI::App& {
    CLI::App* command = app.add_subcommand(name, purpose);
    actions[command] = std::move(action);
    return *command;
  };
  const auto add_writer = [&](const char* name, const char* purpose, Action action) -> CLI::App& {
    CLI::App& command = add(name, purpose, std::move(action));
    command.add_flag("--force", a.force, "Replace the output, whatever it holds");
    return command;
  };
  CLI::App& exporting = add_writer("export", "Turn a checkpoint, or any ONNX model, into a trainable ONNX file", [&] {
    a.RequireReplaceable(a.output, OutputKind::kRun);
    Export(a.source, a.output, a.force);
  });
  exporting.add_option("checkpoint", a.source.path, "A file or folder, recognised by content")->required();
  exporting.add_option("-o,--output", a.output, "The run file to write")->required();
  AddSourceOptions(exporting, a.source.options);

  CLI::App& inspect = add_writer("inspect", "Describe a run or a checkpoint", [&] {
    a.RequireReplaceable(a.output, OutputKind::kPage);
    Inspect(a.source, a.flag, a.output);
  });
  inspect.add_option("file", a.source.path, "A run file or a checkpoint")->required();
  inspect.add_flag("--json", a.flag, "Print JSON");
  inspect.add_option("--html", a.output, "Write a page with the schedule, the groups and each tensor's norm")
      ->type_name("FILE.html");
  AddSourceOptions(inspect, a.source.options);

  CLI::App& diff = add("diff", "Say how two runs or checkpoints differ; exits with 0, 1 or 2 as diff(1) does",
                       [&] { a.exit_status = Diff(a.diff, a.source.options) ? kDifferent : 0; });
  diff.add_option("a", a.diff.a, "A run file or a checkpoint")->required();
  diff.add_option("b", a.diff.b, "Another")->required();
  diff.add_option("--tolerance", a.diff.tolerance, "Pass over gaps up to this share of a tensor's largest value")
      ->transform(Number(0));
  diff.add_flag("--json", a.diff.as_json, "Print JSON");
  AddSourceOptions(diff, a.source.options);

  CLI::App& check = add("check", "Validate a run's structure, bindings and checksums", [&] { Check(a.file, a.flag); });
  check.add_option("run", a.file, "The run file")->required();
  check.add_flag("--reseal", a.flag, "Accept tensors that another program has changed");

  CLI::App& train = add_writer("train", "Resume a run on ONNX Runtime", [&] {
    a.RequireReplaceable(a.train.output, OutputKind::kRun);
    a.RequireReplaceable(a.train.log, OutputKind::kLog);
    a.train.force = a.force;
    if (const int signal = Train(a.train)) a.exit_status = kStoppedBySignal + signal;
  });
  AddTrainOptions(train, a.train);

  CLI::App& eval = add("eval", "Give a run's loss and accuracy on held-out data", [&] { Evaluate(a.train, a.flag); });
  AddDataOptions(eval, a.train);
  eval.add_option("--batch-size", a.train.batch_size, "Rows in each batch; by default 32")->transform(WholeNumber(1));
  eval.add_flag("--json", a.flag, "Print JSON");

  CLI::App& lower = add_writer("lower", "Write one training step as an ordinary ONNX model", [&] {
    a.RequireReplaceable(a.lower.output, OutputKind::kStep);
    Lower(a.lower, a.force);
  });
  lower.add_option("run", a.lower.run, "A run file, or a model with training operators")->required();
  lower.add_option("-o,--output", a.lower.output, "The model to write; the state goes beside it")->required();
  lower.add_flag("--portable", a.lower.portable, "Keep to the operators that most runtimes and GPUs have");
  lower.add_option("--shape", a.lower.shapes, "Fix the shape of an input, or the size of an axis; may be repeated")
      ->type_name("NAME=8x128")
      ->allow_extra_args(false);
  lower.add_flag("--eval", a.lower.evaluation, "Also write a model that gives the loss and accuracy on held-out data");
  AddDropoutFlags(lower, a.lower.dropout);

  CLI::App& update = add_writer("update", "Take the state back from your own loop over a lowered step", [&] {
    a.RequireReplaceable(a.output, OutputKind::kRun);
    Update(a.file, a.state, a.output);
  });
  update.add_option("run", a.file, "The run that the step was lowered from")->required();
  update.add_option("--state", a.state, "Every state tensor, by name")
      ->type_name("FILE.safetensors|FILE.npz")
      ->required();
  update.add_option("-o,--output", a.output, "Where to write the run; may be the input")->required();

  CLI::App& merge = add_writer("merge", "Average runs that went on from the same one", [&] {
    a.RequireReplaceable(a.output, OutputKind::kRun);
    MergeRuns(a.files, a.weights, a.output);
  });
  merge.add_option("runs", a.files, "The run files")->required();
  merge.add_option("--weights", a.weights, "One for each run, such as its number of rows; by default all are equal")
      ->type_name("W,W,...")
      ->delimiter(',')
      ->transform(Number(0))
      ->allow_extra_args(false);
  merge.add_option("-o,--output", a.output, "Where to write the run; may be an input")->required();

  CLI::App& importing = add_writer("import", "Write a run as a framework's own checkpoint", [&] {
    if (!a.force) RequireRoomForImport(a.importing.output, a.importing.target, kForce);
    Import(a.importing);
  });
  importing.add_option("run", a.importing.run, "The run file")->required();
  importing
      .add_option("--to", a.importing.target,
                  "The framework, the library that runs your job, or onnx for the model alone")
      ->required()
      ->check(CLI::IsMember({"keras", "torch", "trainer", "lightning", "onnx"}));
  importing.add_option("--keras-version", a.importing.keras_version, "The Keras that will load the file, such as 3.16");
  importing.add_flag("--loop-clips", a.importing.loop_clips, "Your PyTorch loop will clip gradients as the run does");
  importing
      .add_option("--steps-per-epoch", a.importing.steps_per_epoch,
                  "It will step the scheduler once in so many updates; for Lightning, an epoch's updates")
      ->transform(WholeNumber(1));
  importing
      .add_option("-o,--output", a.importing.output,
                  "The .keras, .pt, .ckpt or .onnx file to write, or the Trainer's folder")
      ->required();

  std::vector<std::string> dialects;
  for (const ConfigDialect& dialect : ConfigDialects()) dialects.emplace_back(dialect.name);
  CLI::App& convert = add("convert", "Print an optimizer config for another framework",
                          [&] { return Convert(a.file, a.dialect, a.flag); });
  convert.add_option("config", a.file, "A JSON file, or the name of a Keras optimizer")->required();
  convert.add_option("--to", a.dialect, "The target")->required()->check(CLI::IsMember(dialects));
  convert.add_flag("--approximate", a.flag, "Print the closest config, and list each difference");

  add("support", "List the formats, rules, layers and operators", Support);
  return actions;
}

}  // namespace

int Main(int argc, char** argv, const std::function<void(const std::string&)>& load_plugin) {
  CLI::App app("Stop training in one runtime, and carry on in another on the same loss curve.", "onnx-resume");
  app.set_version_flag("--version", ONNX_RESUME_VERSION);
  app.require_subcommand(1);
  Arguments arguments;
  const std::map<const CLI::App*, Action> actions = AddCommands(app, arguments);
  std::vector<std::string> plugins;
  for (CLI::App* command : app.get_subcommands({})) {
    command->add_option("--plugin", plugins, "A shared library with rules or gradients; may be repeated")
        ->type_name("FILE.so")
        ->allow_extra_args(false);
  }
  app.failure_message([](const CLI::App*, const CLI::Error& error) {
    return Printable(error.what()) + "\nRun with --help for more information.\n";
  });
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kWrongUsage;
  }
  platform::SurviveFileSizeLimit();
  absl::Status status = Catching([&] {
    for (const std::string& plugin : plugins) load_plugin(plugin);
    actions.at(app.get_subcommands()[0])();
  });
  if (!std::cout.flush()) status.Update(Invalid("cannot write to standard output"));
  if (status.ok()) return arguments.exit_status;
  std::cerr << "onnx-resume: " << PrintableMessage(status.message()) << '\n';
  return app.got_subcommand("diff") ? kNotCompared : kRefused;
}

}  // namespace onnx_resume::command
