#include "converters/torch/aten/saved_program.h"

#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include "base/refusal.h"
#include "converters/containers/archive.h"
#include "converters/torch/aten/size_guards.h"
#include "onnx_ext/run/build_model.h"

namespace onnx_resume::torch {
namespace {

constexpr int kSchemaVersion = 8;

// The numbers are those of ScalarType in torch/_export/serde/schema.py.
std::string TypeName(const Json& meta) {
  static const std::map<int, std::string> names = {{1, "uint8"}, {2, "int8"},     {3, "int16"},   {4, "int32"},
                                                   {5, "int64"}, {6, "float16"},  {7, "float32"}, {8, "float64"},
                                                   {12, "bool"}, {13, "bfloat16"}};
  const auto found = names.find(meta.at("dtype").get<int>());
  return found == names.end() ? "complex numbers or 8-bit floats" : found->second;
}

// The file's unions are objects with one key.
Json ArgumentOf(const Json& given) {
  if (given.is_array()) {
    Json list = Json::array();
    for (const Json& each : given) list.push_back(ArgumentOf(each));
    return list;
  }
  if (!given.is_object()) return given;
  if (given.empty() || given.contains("as_none") || given.contains("as_device")) return nullptr;
  const std::string& kind = given.begin().key();
  if (kind == "name" || kind == "as_name") return {{"value", given.front()}};
  if (kind == "as_float" && given.front().is_string()) return {{kFloatTag, given.front()}};
  return ArgumentOf(given.front());
}

// The tensors and symbols among them, as one list.
Strings NamesIn(const Json& arguments) {
  Strings names;
  for (const Json& argument : ArgumentOf(arguments)) {
    for (const Json& each : argument.is_array() ? argument : Json::array({argument}))
      names.push_back(TextMember(each, "value"));
  }
  return names;
}

class ProgramReader {
 public:
  explicit ProgramReader(const Bytes& bytes) {
    const auto use = [](std::string_view name, uint64_t) {
      return name.ends_with(".json") ? MemberUse::kVerified : MemberUse::kLazily;
    };
    for (auto& [name, member] : ReadZip(bytes, use)) members_[name.substr(name.find('/') + 1)] = member;
  }

  AtenProgram Read() && {
    const Json model = JsonAt("models/model.json");
    if (const Json& version = model.at("schema_version").at("major"); version != kSchemaVersion)
      Refuse(Unsupported("its schema has the version ", version.dump(),
                         ", and only 8 is supported. Export the live module."));
    const Json& graph = model.at("graph_module").at("graph");
    const Json& signature = model["graph_module"].at("signature");
    for (const Json& input : signature.at("input_specs")) AddInput(input.begin().key(), input.front(), graph);
    AddNodes(graph, /*has_gradients=*/true);
    if (has_layer_in_eval_ && !has_layer_in_training_) {
      Refuse(
          Invalid("it was exported in eval mode, without dropout or batch statistics. Call model.train() before "
                  "torch.export.export. If your loop trains in eval mode, export the live module."));
    }
    AddOutputs(signature.at("output_specs"), graph);
    AddGuards(model);
    return std::move(program_);
  }

 private:
  const Bytes& BytesAt(const std::string& name) const {
    const auto found = members_.find(name);
    if (found == members_.end())
      Refuse(Invalid("it lacks ", name, ". Give an ONNX model, or a file that torch.export.save has written."));
    return found->second;
  }

  Json JsonAt(const std::string& name) const { return ParseJson(BytesAt(name).view()); }

  // `folder` is weights or constants.
  Tensor Stored(const std::string& folder, const std::string& name) {
    Json& config = configs_[folder];
    if (config.is_null())
      config = JsonAt(absl::StrCat("data/", folder, "/model_", folder, "_config.json")).at("config");
    const Json& entry = config.at(name);
    const Json& meta = entry.at("tensor_meta");
    const DType dtype = DTypeFromName(TypeName(meta));
    if (entry.at("use_pickle") == true || dtype == DType::kUnknown)
      Refuse(Unsupported(name, " is not an ordinary tensor of real numbers. Export the model before quantization."));
    const Bytes& bytes = BytesAt(absl::StrCat("data/", folder, "/", TextMember(entry, "path_name")));
    const size_t offset = std::min(ArgumentOf(meta.at("storage_offset")).get<size_t>(), bytes.size()) * SizeOf(dtype);
    return Tensor::View(dtype, ArgumentOf(meta.at("sizes")).get<Shape>(), bytes.Slice(offset, bytes.size() - offset),
                        ArgumentOf(meta.at("strides")).get<Ints>());
  }

  static Json TypeOf(const std::string& name, const Json& graph) {
    Json type = {{"name", name}, {"shape", Json::array()}};
    for (const char* kind : {"int", "float", "bool"}) {
      if (Member(graph, absl::StrCat("sym_", kind, "_values")).contains(name)) type["dtype"] = kind;
    }
    if (type.contains("dtype")) return type;
    const Json& meta = graph.at("tensor_values").at(name);
    type["dtype"] = TypeName(meta);
    for (const Json& size : meta.at("sizes"))
      type["shape"].push_back(size.contains("as_int") ? size["as_int"] : size.at("as_expr").at("expr_str"));
    return type;
  }

  void AddInput(const std::string& kind, const Json& spec, const Json& graph) {
    if (kind == "constant_input") return;
    const std::string name = TextMember(ArgumentOf(spec.at("arg")), "value");
    if (kind == "user_input") return name.empty() ? void() : AddArray(TypeOf(name, graph));
    if (kind != "parameter" && kind != "buffer" && kind != "tensor_constant")
      Refuse(Unsupported("it has an input of the kind ", kind, ". Export the live module."));
    const std::string own = spec.at(kind + "_name");
    const bool is_state = kind == "parameter" || Member(spec, "persistent") == true;
    program_.tensors[name] = Stored(is_state ? "weights" : "constants", own);
    if (is_state) json_["state"][name] = {{"name", own}, {"is_trained", kind == "parameter"}};
  }

  void AddArray(Json input) {
    const std::string name = input["name"];
    for (size_t axis = 0; axis < input["shape"].size(); ++axis) {
      Json& extent = input["shape"][axis];
      if (!extent.is_string()) continue;
      const std::string expression = extent;
      const std::string own = sizes_.empty() && axis == 0 ? "batch" : absl::StrCat(name, "_", axis);
      extent =
          sizes_.try_emplace(expression, own, absl::StrCat("L['", name, "'].size()[", axis, "]")).first->second.first;
    }
    json_["inputs"].push_back(std::move(input));
  }

  Json Renamed(Json argument) const {
    if (argument.is_array()) {
      for (Json& each : argument) each = Renamed(each);
    } else if (const auto found = renamed_.find(TextMember(argument, "value")); found != renamed_.end()) {
      argument["value"] = found->second;
    }
    return argument;
  }

  // no_grad and autocast are nodes that hold a graph, after their settings and before its inputs.
  void Inline(const Json& node, bool has_gradients) {
    const Json& inputs = node.at("inputs");
    const auto body =
        std::ranges::find_if(inputs, [](const Json& each) { return each.at("arg").contains("as_graph"); });
    if (body == inputs.end()) RefuseMalformed("a block has no graph");
    const Json& graph = (*body)["arg"]["as_graph"].at("graph");
    for (auto given = body + 1; const std::string& name : NamesIn(graph.at("inputs"))) {
      if (given == inputs.end()) RefuseMalformed("a block lacks an input");
      renamed_[name] = TextMember(Renamed(ArgumentOf((given++)->at("arg"))), "value");
    }
    AddNodes(graph,
             TextMember(node, "target").ends_with("autocast") ? has_gradients : ArgumentOf(inputs[0]["arg"]) == true);
    const Strings results = NamesIn(graph.at("outputs"));
    for (size_t i = 0; const std::string& name : NamesIn(node.at("outputs"))) {
      if (i == results.size()) RefuseMalformed("a block lacks an output");
      renamed_[name] = TextMember(Renamed({{"value", results[i++]}}), "value");
    }
  }

  void NoteMode(const Json& arguments) {
    const Json& trains = Member(arguments, arguments.contains("running_mean") ? "training" : "train");
    if (trains.is_boolean() && Member(arguments, "p") != 0 && Member(arguments, "dropout") != 0)
      (trains == true ? has_layer_in_training_ : has_layer_in_eval_) = true;
  }

  void AddNodes(const Json& graph, bool has_gradients) {
    for (const Json& node : graph.at("nodes")) {
      // Such as torch.ops.aten.add.Tensor, or _operator.add.
      const Strings path = absl::StrSplit(TextMember(node, "target"), '.');
      if (path.back().starts_with("wrap_with_")) {
        Inline(node, has_gradients);
        continue;
      }
      const bool is_python = path.size() < 4;
      Json arguments = Json::object();
      for (const Json& input : node.at("inputs")) {
        const std::string key = !is_python ? TextMember(input, "name") : arguments.empty() ? "self" : "other";
        if (Json argument = Renamed(ArgumentOf(input.at("arg"))); !argument.is_null()) arguments[key] = argument;
      }
      NoteMode(arguments);
      Json outputs = Json::array();
      for (const std::string& name : NamesIn(node.at("outputs"))) {
        if (name.empty()) continue;
        // A block may use a name again.
        outputs.emplace_back(TypeOf(name, graph))["name"] = renamed_[name] =
            absl::StrCat("%", json_["nodes"].size(), name);
      }
      json_["nodes"].push_back({{"op", is_python ? "python." + path.back() : path[2] + "." + path[3]},
                                {"arguments", arguments},
                                {"outputs", outputs},
                                {"has_gradients", has_gradients}});
    }
  }

  // The first scalar is the loss.
  void AddOutputs(const Json& specs, const Json& graph) {
    std::vector<Json> served;
    for (const Json& spec : specs) {
      if (!spec.contains("user_output"))
        Refuse(Unsupported("it has been decomposed, which loses detach(). Save what torch.export.export returns."));
      const Json output = ArgumentOf(spec["user_output"].at("arg"));
      if (!output.contains("value")) continue;
      if (TypeOf(output["value"], graph)["shape"].empty() && !json_["outputs"].contains(kLossName)) {
        json_["outputs"][kLossName] = Renamed(output);
      } else {
        served.push_back(Renamed(output));
      }
    }
    if (served.empty() && json_["outputs"].contains(kLossName)) served.push_back(json_["outputs"][kLossName]);
    for (size_t i = 0; i < served.size(); ++i)
      json_["outputs"][served.size() == 1 ? "output" : absl::StrCat("output_", i)] = served[i];
  }

  void AddGuards(const Json& model) {
    Strings guards = model.value("guards_code", Strings());
    for (const auto& [symbol, range] : Member(model, "range_constraints").items()) {
      for (const auto& [expression, size] : sizes_) {
        if (!expression.starts_with("Symbol('" + symbol + "'")) continue;
        // PyTorch writes 2 for any size, and then takes 1 too.
        if (Member(range, "min_val") > 2) guards.push_back(size.second + " >= " + range["min_val"].dump());
        if (Member(range, "max_val").is_number()) guards.push_back(size.second + " <= " + range["max_val"].dump());
      }
    }
    for (size_t i = 0; i < guards.size(); ++i) {
      const std::string name = absl::StrCat(kCheckPrefix, kSizeCheck, "guard_", i);
      json_["outputs"][name] = AddGuardNodes(guards[i], json_["nodes"]);
      json_["messages"][name] = "the program was exported for batches with " + guards[i] + ". Give such batches.";
    }
  }

  Members members_;
  std::map<std::string, Json> configs_;
  AtenProgram program_{
      {{"inputs", Json::array()}, {"state", Json::object()}, {"nodes", Json::array()}, {"outputs", Json::object()}}};
  Json& json_ = program_.graph;
  std::map<std::string, std::string> renamed_;
  // From an extent's expression to its axis's name, and to the Python for it.
  std::map<std::string, std::pair<std::string, std::string>> sizes_;
  bool has_layer_in_training_ = false;
  bool has_layer_in_eval_ = false;
};

}  // namespace

AtenProgram ReadSavedProgram(const Bytes& bytes) { return ProgramReader(bytes).Read(); }

}  // namespace onnx_resume::torch
