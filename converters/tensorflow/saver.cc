#include "converters/tensorflow/saver.h"

#include <absl/strings/strip.h>

#include "base/folder.h"
#include "converters/containers/bundle.h"
#include "converters/tensorflow/session.h"

namespace onnx_resume::tf1 {
namespace {

namespace fs = std::filesystem;

// Loops often write the graph only with their first checkpoint, as model-0.meta beside model-500.index.
std::optional<fs::path> MetaGraphBeside(const fs::path& prefix) {
  if (IsFile(prefix.string() + ".meta")) return prefix.string() + ".meta";
  const auto stem = [](const std::string& name) { return name.substr(0, name.find_last_not_of("-0123456789") + 1); };
  std::set<fs::path> found;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(fs::absolute(prefix).parent_path(), ignored)) {
    if (entry.path().extension() == ".meta" && stem(entry.path().stem()) == stem(prefix.filename()))
      found.insert(entry);
  }
  return found.size() == 1 ? std::optional(*found.begin()) : std::nullopt;
}

void TakeNetwork(Session& session) {
  auto network = Attempt([&] { return BuildNetwork(session); });
  if (absl::IsUnimplemented(network.status())) {
    Refuse(Unsupported(absl::StripSuffix(network.status().message(), "."),
                       ". Give the model as an ONNX file from tf2onnx with --graph and --loss, or keep only the "
                       "optimizer's state with --no-graph."));
  }
  session.assembly.network = OrRefuse(std::move(network));
}

void Read(const TfGraph& graph, const std::vector<NamedTensor>& variables, Assembly& assembly) {
  ExportOptions& options = assembly.options;
  if (!options.optimizer.is_null() && !options.fresh_optimizer)
    Refuse(Invalid("the graph has the optimizer. For another one, add --fresh-optimizer."));
  assembly.run.source.version = graph.version();
  Session session{graph, assembly};
  for (const auto& [name, tensor] : variables) {
    if (const auto node = graph.Find(name); node && graph[*node].IsVariable()) session.saved[*node] = tensor;
  }
  ReadTraining(session);
  if (TextMember(options.schedule, "name") == "hold") options.schedule = nullptr;
  if (options.replaces_optimizer()) {
    for (const auto& [variable, index] : session.parameter_of) {
      if (!session.trained.contains(variable)) options.freeze.push_back(assembly.run.parameters[index].name);
    }
  }
  if (options.no_graph) return;
  if (!options.graph.empty()) {
    assembly.run.Ask(
        {"Does the model have dropout, batch normalization or a penalty on its weights that the ONNX "
         "file lacks?",
         "",
         {},
         "The model trains as its ONNX graph and --loss compute."});
    return;
  }
  if (!options.loss.is_null()) Refuse(Invalid("the graph has the loss. --loss goes with --graph."));
  TakeNetwork(session);
  for (const auto& [name, value] : options.feeds.items()) {
    if (!session.used_feeds.contains(name)) Refuse(Invalid("--feed '", name, "' is no placeholder that a step reads."));
  }
}

}  // namespace

const Json& Session::FeedOf(const TfNode& placeholder) {
  const Json& feeds = assembly.options.feeds;
  const std::string name = feeds.contains(placeholder.name + ":0") ? placeholder.name + ":0" : placeholder.name;
  used_feeds.insert(name);
  return Member(feeds, name);
}

std::vector<int> Session::WritersOf(int variable) const {
  std::vector<int> writers;
  for (int index = 0; index < graph.size(); ++index) {
    const TfNode& node = graph[index];
    if (!node.Writes() || node.in.size() < 2 || graph.VariableOf(node.in[0]) != variable) continue;
    const bool restores = graph[graph.Through(node.in[1])].op.starts_with("Restore");
    if (!restores && node.name != graph[variable].name + "/Assign") writers.push_back(index);
  }
  return writers;
}

bool IsSaver(const Input& input) {
  const std::optional<fs::path> prefix = BundlePrefix(input.path);
  if (!prefix) return false;
  // A damaged index is the same fault for either reader.
  return !Attempt([&] { return HasObjectGraph(MapIfFile(prefix->string() + ".index")); }).value_or(true);
}

Reader OpenSaver(const Input& input, const ExportOptions& /*options*/) {
  const fs::path prefix = BundlePrefix(input.path).value_or("");
  const auto variables =
      ReadVariables([&](const std::string& suffix) { return Bytes::MapFile(prefix.string() + suffix); });
  std::shared_ptr<const TfGraph> graph;
  if (const std::optional<fs::path> meta = MetaGraphBeside(prefix)) {
    graph =
        At(meta->filename().string(), [&] { return std::make_shared<TfGraph>(ReadMetaGraph(Bytes::MapFile(*meta))); });
  }
  return [variables, graph](Assembly& assembly) {
    assembly.run.source = {.framework = "tensorflow"};
    if (assembly.options.weights_only) {
      for (const auto& [name, tensor] : variables)
        assembly.run.parameters.push_back({name == kStepName ? name + "_" : name, tensor});
    } else if (graph) {
      Read(*graph, variables, assembly);
    } else {
      Refuse(
          Invalid("its .meta file is missing, and only that has the model and the optimizer's settings. Put it in the "
                  "checkpoint's folder, or write it again with tf.train.export_meta_graph."));
    }
  };
}

}  // namespace onnx_resume::tf1
