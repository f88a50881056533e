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
      app.add_flag_callback("--no-dropout", [&] { dropout = false; }, "Turn off dropout and noise layers");
  app.add_flag_callback(
         "--dropout", [&] { dropout = true; }, "Turn dropout back on, if the run was last trained without it")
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
  text("--model-config", "FILE.json", "A Keras architecture, from model.to_json()");
  text("--graph", "FILE.onnx", "The model as an ONNX file; for PyTorch, also a .pt2 file");
  text("--loss", "NAME|FILE.json",
       "The loss function, such as cross_entropy; or the output of the graph that is the loss");
  text("--optimizer", "NAME|FILE.json", "The optimizer, if the checkpoint does not record it; such as adamw:lr=1e-4");
  text("--param-names", "FILE", "The trained weights in the optimizer's order, one per line");
  text("--schedule", "KIND:KEY=VALUE,...",
       "The learning rate schedule, such as linear:warmup=5,total=40; or hold, to keep the current learning rate");
  AddKeyed<int64_t>(app, options, "--steps-per-epoch", "The scheduler steps once per epoch of this many updates")
      ->transform(WholeNumber(1));
  AddKeyed<double>(app, options, "--clip-global-norm", "The max_norm of clip_grad_norm_; 0 for no gradient clipping")
      ->transform(Number(0));
  AddKeyed<double>(app, options, "--loss-factor", "The factor that the training loop multiplied the loss by")
      ->transform(Number(1e-30));
  AddKeyed<bool>(app, options, "--plain-loop",
                 "Answer no to the remaining questions: the training loop only ran forward, backward and step");
  AddKeyed<double>(app, options, "--learning-rate",
                   "A new learning rate for a run file, or one that a checkpoint lacks")
      ->transform(Number(0));
  AddKeyed<double>(app, options, "--average-decay",
                   "Keep updating the checkpoint's moving average of the weights (EMA), with this decay")
      ->transform(Number(0));
  repeatable("--feed", "NAME=VALUE", "The value of a TensorFlow 1 placeholder, such as keep_prob=0.5");
  repeatable("--no-decay", "GLOB", "Weights to exclude from weight decay");
  repeatable("--freeze", "GLOB", "Weights and running statistics to freeze");
  repeatable("--train", "GLOB", "Tensors to train although they look constant or frozen");
  repeatable("--padding-idx", "GLOB=ROW", "The padding_idx of an embedding");
  repeatable("--ignore-key", "KEY", "A key of the checkpoint to ignore");
  AddKeyed(app, options, "--class-weight", "The class_weight of Keras's fit, as in 0=1,1=5");
  AddKeyed<bool>(app, options, "--sample-weight", "Each batch of a Keras model has an array sample_weight");
  AddKeyed(app, options, "--keras-backend", "The backend that Keras 3 ran on")
      ->check(CLI::IsMember({"tensorflow", "jax", "torch"}));
  AddKeyed<bool>(app, options, "--fresh-optimizer",
                 "Discard the optimizer state; the run then does not follow its old loss curve");
  AddKeyed<bool>(app, options, "--no-graph",
                 "Keep only the weights and the optimizer state, without the model's graph");
}

// Those of `train` and `eval`.
void AddDataOptions(CLI::App& app, TrainArguments& train) {
  app.add_option("run", train.run, "The run file")->required();
  app.add_option("--data", train.data,
                 "The model's inputs by name (a single input may be x), and the targets as y or y_<output>")
      ->type_name("FILE.npz|FILE.safetensors|FOLDER")
      ->required();
  app.add_option("--threads", train.threads, "The number of threads; by default, one per core")
      ->transform(WholeNumber(1, 1024));
  ProviderArguments& provider = train.provider;
  app.add_option("--provider", provider.name, "An execution provider of ONNX Runtime, such as cuda, webgpu or openvino")
      ->type_name("NAME");
  app.add_option("--provider-option", provider.options, "An option of the provider; may be repeated")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false);
  app.add_option("--provider-library", provider.library,
                 "The provider's plugin; by default, the one installed in your Python")
      ->type_name("FILE.so")
      ->needs("--provider");
  app.add_option("--runtime", provider.runtime,
                 "The ONNX Runtime for the provider; by default, the one installed in your Python")
      ->type_name("FILE.so");
}

void AddTrainOptions(CLI::App& app, TrainArguments& train) {
  const CLI::Validator positive = WholeNumber(1);
  const CLI::Validator non_negative = WholeNumber(0, limits::kCount);
  AddDataOptions(app, train);
  app.add_option("--batch-size", train.batch_size, "Samples per batch")->required()->transform(positive);
  app.add_option("-o,--output", train.output, "Where to write the run; may be the input")->required();
  app.add_option("--steps", train.steps, "Stop after this many batches")->transform(non_negative);
  app.add_option("--epochs", train.epochs, "Stop after this many epochs; 1 if --steps is not given")
      ->transform(positive);
  app.add_flag("--no-shuffle", train.no_shuffle, "Do not shuffle the data");
  app.add_option("--seed", train.seed, "The seed for shuffling and dropout; it is saved in the run")
      ->transform(non_negative);
  AddDropoutFlags(app, train.dropout);
  app.add_flag("--hold-rate", train.hold_rate, "Keep the learning rate constant, for a run with ReduceLROnPlateau");
  app.add_option("--validation-data", train.validation_data, "Validation data, evaluated after each epoch")
      ->type_name("FILE|FOLDER");
  app.add_option("--validate-every", train.validate_every, "Validate every this many steps instead")
      ->transform(positive)
      ->needs("--validation-data");
  app.add_option("--save-every", train.save_every, "Also save the output every this many steps")->transform(positive);
  app.add_option("--log", train.log, "Log the step, the loss and the learning rate to a CSV file")
      ->type_name("FILE.csv");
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
    command.add_flag("--force", a.force, "Overwrite the output, whatever it holds");
    return command;
  };
  CLI::App& exporting = add_writer(
      "export", "Convert a checkpoint, or any ONNX model, to a run file: an ONNX model with its optimizer state", [&] {
        a.RequireReplaceable(a.output, OutputKind::kRun);
        Export(a.source, a.output, a.force);
      });
  exporting.add_option("checkpoint", a.source.path, "A file or folder; its format is detected")->required();
  exporting.add_option("-o,--output", a.output, "The run file to write")->required();
  AddSourceOptions(exporting, a.source.options);

  CLI::App& inspect = add_writer(
      "inspect", "Show the step, the optimizer, the learning rate and the weights of a run file or a checkpoint", [&] {
        a.RequireReplaceable(a.output, OutputKind::kPage);
        Inspect(a.source, a.flag, a.output);
      });
  inspect.add_option("file", a.source.path, "A run file or a checkpoint")->required();
  inspect.add_flag("--json", a.flag, "Print JSON");
  inspect
      .add_option("--html", a.output,
                  "Write a report with the learning rate schedule, the parameter groups and each tensor's norm")
      ->type_name("FILE.html");
  AddSourceOptions(inspect, a.source.options);

  CLI::App& diff =
      add("diff", "Compare two run files or checkpoints; exits with 0 if they are equal, 1 if not, and 2 on an error",
          [&] { a.exit_status = Diff(a.diff, a.source.options) ? kDifferent : 0; });
  diff.add_option("a", a.diff.a, "A run file or a checkpoint")->required();
  diff.add_option("b", a.diff.b, "The one to compare it with")->required();
  diff.add_option("--tolerance", a.diff.tolerance, "Ignore differences up to this fraction of a tensor's largest value")
      ->transform(Number(0));
  diff.add_flag("--json", a.diff.as_json, "Print JSON");
  AddSourceOptions(diff, a.source.options);

  CLI::App& check = add("check", "Validate a run file and verify its checksums", [&] { Check(a.file, a.flag); });
  check.add_option("run", a.file, "The run file")->required();
  check.add_flag("--reseal", a.flag, "Accept the changes that another program has made, and update the checksums");

  CLI::App& train = add_writer("train", "Resume training a run file on ONNX Runtime", [&] {
    a.RequireReplaceable(a.train.output, OutputKind::kRun);
    a.RequireReplaceable(a.train.log, OutputKind::kLog);
    a.train.force = a.force;
    if (const int signal = Train(a.train)) a.exit_status = kStoppedBySignal + signal;
  });
  AddTrainOptions(train, a.train);

  CLI::App& eval =
      add("eval", "Compute a run's loss and accuracy on validation data", [&] { Evaluate(a.train, a.flag); });
  AddDataOptions(eval, a.train);
  eval.add_option("--batch-size", a.train.batch_size, "Samples per batch; by default 32")->transform(WholeNumber(1));
  eval.add_flag("--json", a.flag, "Print JSON");

  CLI::App& lower = add_writer("lower", "Write one training step as an ordinary ONNX model", [&] {
    a.RequireReplaceable(a.lower.output, OutputKind::kStep);
    Lower(a.lower, a.force);
  });
  lower.add_option("run", a.lower.run, "A run file, or a model with training operators")->required();
  lower
      .add_option("-o,--output", a.lower.output,
                  "The model to write; the weights and the optimizer state are written next to it")
      ->required();
  lower.add_flag("--portable", a.lower.portable, "Use only the operators that most runtimes and GPUs have");
  lower.add_option("--shape", a.lower.shapes, "Fix the shape of an input, or the size of an axis; may be repeated")
      ->type_name("NAME=8x128")
      ->allow_extra_args(false);
  lower.add_flag("--eval", a.lower.evaluation, "Also write a model that computes the validation loss and accuracy");
  AddDropoutFlags(lower, a.lower.dropout);

  CLI::App& update =
      add_writer("update", "Write the state that your loop over a lowered step has trained back to the run file", [&] {
        a.RequireReplaceable(a.output, OutputKind::kRun);
        Update(a.file, a.state, a.output);
      });
  update.add_option("run", a.file, "The run that the step was lowered from")->required();
  update.add_option("--state", a.state, "The trained weights, optimizer state and counters, by name")
      ->type_name("FILE.safetensors|FILE.npz")
      ->required();
  update.add_option("-o,--output", a.output, "Where to write the run; may be the input")->required();

  CLI::App& merge =
      add_writer("merge", "Average the weights and optimizer state of runs that were resumed from the same run", [&] {
        a.RequireReplaceable(a.output, OutputKind::kRun);
        MergeRuns(a.files, a.weights, a.output);
      });
  merge.add_option("runs", a.files, "The run files")->required();
  merge
      .add_option("--weights", a.weights,
                  "The weight of each run, such as its number of samples; by default, all are equal")
      ->type_name("W,W,...")
      ->delimiter(',')
      ->transform(Number(0))
      ->allow_extra_args(false);
  merge.add_option("-o,--output", a.output, "Where to write the run; may be an input")->required();

  CLI::App& importing =
      add_writer("import", "Convert a run file to a checkpoint of PyTorch, Keras, the Trainer or Lightning", [&] {
        if (!a.force) RequireRoomForImport(a.importing.output, a.importing.target, kForce);
        Import(a.importing);
      });
  importing.add_option("run", a.importing.run, "The run file")->required();
  importing.add_option("--to", a.importing.target, "The format to write; onnx is the inference model alone")
      ->required()
      ->check(CLI::IsMember({"keras", "torch", "trainer", "lightning", "onnx"}));
  importing.add_option("--keras-version", a.importing.keras_version, "The Keras that will load the file, such as 3.16");
  importing.add_flag("--loop-clips", a.importing.loop_clips,
                     "Confirm that your PyTorch loop clips gradients as the run does");
  importing
      .add_option(
          "--steps-per-epoch", a.importing.steps_per_epoch,
          "Confirm that your loop steps the scheduler once per this many updates; for Lightning, the updates per epoch")
      ->transform(WholeNumber(1));
  importing
      .add_option("-o,--output", a.importing.output,
                  "The .keras, .pt, .ckpt or .onnx file to write, or the Trainer's folder")
      ->required();

  std::vector<std::string> dialects;
  for (const ConfigDialect& dialect : ConfigDialects()) dialects.emplace_back(dialect.name);
  CLI::App& convert = add("convert", "Convert an optimizer config to another framework",
                          [&] { return Convert(a.file, a.dialect, a.flag); });
  convert.add_option("config", a.file, "A JSON file, or the name of a Keras optimizer")->required();
  convert.add_option("--to", a.dialect, "The framework to convert to")->required()->check(CLI::IsMember(dialects));
  convert.add_flag("--approximate", a.flag, "If no config is exact, print the closest one and list the differences");

  add("support", "List the supported formats, optimizers, schedules, layers and operators", Support);
  return actions;
}

}  // namespace

int Main(int argc, char** argv, const std::function<void(const std::string&)>& load_plugin) {
  CLI::App app("Stop training in one framework and resume in another, on the same loss curve.", "onnx-resume");
  app.set_version_flag("--version", ONNX_RESUME_VERSION);
  app.require_subcommand(1);
  Arguments arguments;
  const std::map<const CLI::App*, Action> actions = AddCommands(app, arguments);
  std::vector<std::string> plugins;
  for (CLI::App* command : app.get_subcommands({})) {
    command->add_option("--plugin", plugins, "A shared library with custom optimizers or gradients; may be repeated")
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
  platform::TuneProcess();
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
