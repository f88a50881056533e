// Walks an ATen graph. Here are the things that ONNX lacks: changes in place, views, no_grad and written derivatives.
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include "converters/graph/source_graph.h"
#include "converters/torch/aten/call.h"
#include "converters/torch/aten/program.h"
#include "onnx_ext/gradient/differentiate.h"
#include "onnx_ext/graph/formula_text.h"
#include "onnx_ext/run/build_model.h"

namespace onnx_resume::torch {
namespace aten {
namespace {

// The first with max and min in ScatterElements, and with antialiasing in Resize.
constexpr int64_t kOpset = 18;

// See onnx_resume/torch/_capture/own_operators.py. ONNX has no place for a derivative, but a backward function is
// linear in its cotangents. So its transpose, applied to zeros that have the inputs' gradients, is a zero with that
// derivative.
Results WithGradients(Call& c) {
  Values values = c.Tensors("values");
  const Values inputs = c.Tensors("inputs");
  const Values cotangents = c.Tensors("cotangents");
  const Values gradients = c.Tensors("gradients");
  if (inputs.size() == 1 && values.size() == 1 && gradients.at(0).Is(cotangents.at(0)) &&
      values[0].Is(StopGradient(inputs[0])))
    return inputs;
  Values zeros;
  for (size_t i = 0; i < inputs.size(); ++i)
    zeros.push_back(ExpandTo(OnlyGradient(inputs[i]), DimsOf(gradients.at(i))));
  const Values tangents = Differentiate(gradients, zeros, cotangents, {});
  for (size_t i = 0; i < values.size(); ++i) values[i] = tangents.at(i) ? values[i] + tangents[i] : values[i];
  return values;
}

Results Cotangents(Call& c) {
  Values ones = c.Tensors("values");
  for (Value& each : ones) each = c.builder.Distinct(FullLike(each, 1));
  return ones;
}

Results Assertion(Call& c) {
  c.Assert(c.x(), "the batch breaks a condition that held for the example: " + c.Text("assert_msg") + ".");
  return Values();
}

Operators GraphOperators() {
  return {
      {"cotangents", Cotangents},
      {"with_gradients", WithGradients},
      {"_assert_scalar _assert_async", Assertion},
      {"_assert_tensor_metadata sym_constrain_range sym_constrain_range_for_size",
       [](C c) {
         c.Ignore({"a", "size", "stride", "min", "max"});
         return Values();
       }},
  };
}

const std::map<std::string, Operator>& OperatorsByName() {
  static const auto all = [] {
    std::map<std::string, Operator> found;
    for (const auto table :
         {GraphOperators, ActivationOperators, ArithmeticOperators, CreationOperators, IndexingOperators,
          LayoutOperators, LossOperators, NormalizationOperators, ProductOperators, RandomOperators, ReductionOperators,
          ResamplingOperators, SequenceOperators, WindowOperators}) {
      for (const Operator& row : table()) {
        for (const std::string& name : Strings(absl::StrSplit(row.names, ' ')))
          found.emplace(name.find('.') == std::string::npos ? "aten." + name : name, row);
      }
    }
    return found;
  }();
  return all;
}

// Which gradient a value carries.
enum class Flow : uint8_t { kNone, kOfWeights, kOfCotangents };

struct Storage {
  Value value;
  Flow flow = Flow::kNone;
  int version = 0;
  std::string state_name = {};
  bool is_trained = false;
  // Others that may be the same memory, where a file does not say.
  std::vector<std::weak_ptr<Storage>> perhaps_shared = {};
};

struct Entry {
  std::shared_ptr<Storage> storage;
  Value value;  // As of that version of the storage.
  int version = 0;
  std::function<Value(Value)> view = std::identity();  // From the storage's value to this one.
  bool is_whole = true;                                // The view only reshapes.
  bool is_detached = false;

  Flow flow() const { return is_detached && storage->flow == Flow::kOfWeights ? Flow::kNone : storage->flow; }
};

void CollectNames(const Json& argument, Strings& names) {
  if (argument.contains("value")) return names.push_back(argument["value"]);
  if (!argument.is_structured()) return;
  for (const Json& part : argument) CollectNames(part, names);
}

class Translator {
 public:
  // With `rounds`, each result of 16 bits is rounded to those. Otherwise it stays float32.
  Translator(GraphBuilder& builder, Checks& checks, bool rounds = false)
      : builder_(builder), checks_(checks), rounds_(rounds) {}

  Storage& Define(const std::string& name, Value value, Flow flow = Flow::kNone) {
    return *(entries_[name] = {std::make_shared<Storage>(value, flow), value}).storage;
  }

  void Run(const Json& nodes) {
    for (const Json& node : nodes) {
      const std::string place = TextMember(node, "place");
      At(TextMember(node, "op") + (place.empty() ? "" : " at " + place), [&] { Translate(node); });
    }
  }

  Value Read(const std::string& name) {
    Entry& entry = EntryOf(name);
    if (!entry.storage->value) {
      Refuse(Unsupported(entry.storage->version == 0
                             ? "it reads a result that is not supported, such as a pool's indices."
                             : "it reads a tensor that a change in place may or may not have reached. Clone that."));
    }
    if (std::exchange(entry.version, entry.storage->version) != entry.storage->version)
      entry.value = entry.view(entry.storage->value);
    return entry.flow() == entry.storage->flow ? entry.value : Constants(entry.value);
  }

  std::map<std::string, Value> ChangedState() const {
    std::map<std::string, Value> changed;
    for (const auto& [name, entry] : entries_) {
      if (!entry.storage->state_name.empty() && entry.storage->version > 0)
        changed[entry.storage->state_name] = entry.storage->value;
    }
    return changed;
  }

 private:
  Entry& EntryOf(const std::string& name) {
    const auto found = entries_.find(name);
    if (found == entries_.end()) Refuse(Invalid("nothing gives '", name, "'."));
    return found->second;
  }

  Values Apply(const Operator& row, const Json& node, Flow flow, Value first = {}) {
    // A backward function is differentiated by its cotangents alone.
    const auto find = [&](const std::string& name) {
      return flow == Flow::kOfCotangents && EntryOf(name).flow() == Flow::kOfWeights ? Constants(Read(name))
                                                                                     : Read(name);
    };
    Call call(builder_, node, find, checks_, flow != Flow::kNone, first);
    Values values = row.translate(call).values;
    call.Finish();
    values.resize(call.output_count());
    return values;
  }

  // With the type and the extents that PyTorch has found.
  Value Typed(Value value, const Json& output) {
    const DType dtype = ComputedType(output.at("dtype"));
    if (const DType narrow = DTypeFromName(TextMember(output, "dtype"));
        narrow == DType::kUint8 || (rounds_ && (narrow == DType::kBFloat16 || narrow == DType::kFloat16)))
      value = Cast(value, narrow);
    value = Cast(value, dtype);
    const Json& extents = output.at("shape");
    Shape shape = builder_.TypeOf(value).shape.value_or(Shape(extents.size(), -1));
    for (size_t axis = 0; axis < std::min(shape.size(), extents.size()); ++axis) {
      if (shape[axis] < 0 || extents[axis].is_number())
        shape[axis] = extents[axis].is_number() ? extents[axis].get<int64_t>() : SymbolFor(extents[axis]);
    }
    if (shape.size() != extents.size())
      Refuse(Unsupported("this form of it is not supported. Rewrite it with other operations."));
    if (builder_.TypeOf(value).shape != shape) builder_.SetType(value, {dtype, shape});
    return value;
  }

  int64_t SymbolFor(const std::string& expression) {
    int64_t& symbol = symbols_[expression];
    return symbol = symbol != 0 ? symbol : builder_.NewSymbol();
  }

  void Translate(const Json& node) {
    const std::string op = TextMember(node, "op");
    const bool is_in_place = op.starts_with("aten.") && op.ends_with('_') && !op.ends_with("__");
    const auto found = OperatorsByName().find(is_in_place ? op.substr(0, op.size() - 1) : op);
    if (found == OperatorsByName().end()) {
      Refuse(Unsupported("it is not supported. Export the live module, so that PyTorch can decompose it."));
    }
    const Operator& row = found->second;
    Strings read;
    for (const Json& argument : node.at("arguments")) CollectNames(argument, read);
    Flow flow = Flow::kNone;
    for (const std::string& name : read) flow = std::max(flow, EntryOf(name).flow());
    if (op == "aten.with_gradients") flow = Flow::kOfWeights;
    if (op == "aten.cotangents") flow = Flow::kOfCotangents;
    const bool stops = Member(node, "has_gradients") == false || op.starts_with("aten.detach");

    builder_.SetPrefix(op.substr(op.find('.') + 1) + "/");
    const Values values = Apply(row, node, flow);
    for (size_t i = 0; i < values.size(); ++i) {
      const Json& output = node["outputs"][i];
      const std::string name = output.at("name");
      if (!values[i]) {
        Define(name, {});
        continue;
      }
      const Value value = Typed(values[i], output);
      const bool is_view = row.sharing != Sharing::kNever && !read.empty() &&
                           node.value("is_view", is_in_place || row.sharing == Sharing::kAlways);
      const bool is_cut = stops && flow == Flow::kOfWeights;
      if (is_view) {
        entries_[name] = ViewOf(EntryOf(read[0]), row, node, i, value, stops);
        if (is_in_place) entries_[read[0]] = entries_[name];
      } else if (const Json& out = Member(node["arguments"], "out"); (is_in_place && i == 0) || !out.is_null()) {
        const std::string target = out.is_null() ? read.at(0) : out.at("value").get<std::string>();
        Write(EntryOf(target), is_cut ? Constants(value) : value, is_cut ? Flow::kNone : flow, stops);
        entries_[name] = EntryOf(target);
      } else {
        Define(name, is_cut ? Constants(value) : value, is_cut || !IsFloat(value.dtype()) ? Flow::kNone : flow);
        if (row.sharing == Sharing::kReshaped && !node.contains("is_view")) MayShare(read.at(0), name);
      }
    }
  }

  Entry ViewOf(const Entry& of, const Operator& row, const Json& node, size_t output, Value value, bool stops) {
    const auto view = [this, &row, &node, output, parent = of.view](Value base) {
      return Apply(row, node, Flow::kNone, parent(base)).at(output);
    };
    return {of.storage,
            value,
            of.storage->version,
            view,
            of.is_whole && row.sharing == Sharing::kReshaped,
            of.is_detached || stops};
  }

  void MayShare(const std::string& first, const std::string& second) {
    EntryOf(first).storage->perhaps_shared.push_back(EntryOf(second).storage);
    EntryOf(second).storage->perhaps_shared.push_back(EntryOf(first).storage);
  }

  static void ForgetOthers(Storage& storage, const Storage& written) {
    for (const auto& link : std::exchange(storage.perhaps_shared, {})) {
      const std::shared_ptr<Storage> other = link.lock();
      if (!other || other.get() == &written) continue;
      other->value = {};
      ++other->version;
      ForgetOthers(*other, written);
    }
  }

  // The storage's value once a part of it has been written.
  static Value WithPart(const Entry& target, Value part) {
    const Value old = target.storage->value;
    GraphBuilder& builder = BuilderOf(old);
    const Value whole = builder.Distinct(old);
    const Value viewed = target.view(whole);
    const auto only_moves = [&](int index) {
      const std::string& op = builder.node(index).op;
      return op == "Transpose" || op == "Reshape" || op == "Constant";
    };
    // The gradient of a permutation is its inverse.
    if (IsFloat(old.dtype()) && std::ranges::all_of(builder.Ancestors({viewed}, {whole}), only_moves))
      return Differentiate({viewed}, {part}, {whole}, {}).at(0);
    // The same view of the elements' places tells where each belongs.
    return Placed(old, target.view(PlacesOf(old)), part);
  }

  static void Write(Entry& target, Value value, Flow flow, bool stops) {
    Storage& storage = *target.storage;
    if (storage.is_trained) {
      Refuse(Unsupported("the forward pass changes ", storage.state_name, ", which the optimizer trains too. Use a ",
                         "parametrization from torch.nn.utils.parametrize, or export with graph=False."));
    }
    const Value old = storage.value;
    Value next = !target.is_whole               ? WithPart(target, value)
                 : value.shape() == old.shape() ? value
                                                : ReshapeTo(value, DimsOf(old));
    // Autograd has not seen the change, so the gradient goes on as if there were none.
    if (storage.flow == Flow::kOfWeights && (stops || target.is_detached)) next = Constants(next) + OnlyGradient(old);
    BuilderOf(old).SetType(next, BuilderOf(old).TypeOf(old));
    storage.value = next;
    storage.flow = IsFloat(next.dtype()) ? std::max(storage.flow, flow) : Flow::kNone;
    ++storage.version;
    ForgetOthers(storage, storage);
  }

  GraphBuilder& builder_;
  Checks& checks_;
  bool rounds_;
  std::map<std::string, Entry> entries_;
  std::map<std::string, int64_t> symbols_;
};

ValueInfo InfoOfInput(const Json& input) {
  const std::string type = input.at("dtype");
  ValueInfo info{input.at("name"), {IsFloat(ComputedType(type)) ? DType::kFloat32 : DTypeFromName(type), Shape()}};
  Shape shape;
  for (const Json& extent : input.at("shape")) {
    shape.push_back(extent.is_number() ? extent.get<int64_t>() : -1);
    info.axis_names.push_back(extent.is_number() ? "" : extent.get<std::string>());
  }
  info.type.shape = shape;
  return info;
}

Value Computed(Value x) { return Cast(x, ComputedType(std::string(NameOf(x.dtype())))); }

class ModelWriter {
 public:
  explicit ModelWriter(const AtenProgram& program) : program_(program), json_(program.graph) {}

  Model Write() && {
    for (const Json& input : json_.at("inputs")) {
      graph_.inputs.push_back(InfoOfInput(input));
      leaves_[input["name"]] = Computed(checks_.arrays.emplace_back(builder_.Leaf(graph_.inputs.back())));
    }
    // An optimizer numbers its weights in the model's order, which only the initializers may show.
    for (const auto& [name, state] : json_.at("state").items()) DeclareTensor(name, program_.tensors.at(name));
    for (const auto& [name, tensor] : program_.tensors) {
      if (!leaves_.contains(name)) DeclareTensor(name, tensor);
    }
    for (const auto& [name, value] : json_.at("outputs").items()) builder_.Reserve(name);

    Checks unused;
    Translator training(builder_, checks_);
    Translator serving(builder_, unused);
    Run(json_, training);
    if (json_.contains("serving")) Run(json_["serving"], serving);
    for (const auto& [name, value] : json_["outputs"].items()) {
      const bool differs = Member(Member(json_, "serving"), "outputs").contains(name);
      if (differs) AddOutput(name, serving.Read(json_["serving"]["outputs"][name].at("value")));
      AddOutput((differs ? kPredictionPrefix : "") + name, training.Read(value.at("value")));
    }
    for (const auto& [name, value] : training.ChangedState()) AddOutput(kNextPrefix + name, value);
    for (const auto& [name, message] : Member(json_, "messages").items()) model_.metadata[name] = message;
    for (const auto& [kind, holds, message] : checks_.entries) {
      const std::string name = absl::StrCat(kCheckPrefix, kind, outputs_.size());
      AddOutput(name, holds);
      model_.metadata[name] = message;
    }
    graph_.nodes = builder_.Export(builder_.Ancestors(outputs_));
    model_.graph = std::move(graph_);
    model_.producer = kCaptureProducer;
    return std::move(model_);
  }

 private:
  void DeclareTensor(const std::string& name, const Tensor& tensor) {
    const DType dtype = IsFloat(tensor.dtype()) ? DType::kFloat32 : tensor.dtype();
    const Json& state = Member(json_.at("state"), name);
    if (state.is_null()) {
      leaves_[name] = builder_.Constant(tensor.Cast(ComputedType(std::string(NameOf(dtype)))).Owned());
      return;
    }
    // Binding passes over this prefix, which keeps a weight's name apart from the inputs' and the outputs'.
    const std::string own = state.at("name");
    graph_.initializers.push_back({own.find('.') == std::string::npos ? "module." + own : own, tensor});
    leaves_[name] = Computed(builder_.Leaf({graph_.initializers.back().name, {dtype, tensor.shape()}}));
    initializers_[name] = graph_.initializers.back().name;
    if (state.at("is_trained") != true) absl::StrAppend(&model_.metadata[kUntrainedKey], initializers_[name], "\n");
  }

  void Run(const Json& part, Translator& translator) {
    for (const auto& [name, value] : leaves_) {
      const bool is_trained = Member(Member(json_["state"], name), "is_trained") == true;
      Storage& storage = translator.Define(name, value, is_trained ? Flow::kOfWeights : Flow::kNone);
      storage.is_trained = is_trained;
      storage.state_name = initializers_[name];
    }
    translator.Run(part.at("nodes"));
  }

  void AddOutput(const std::string& name, Value value) {
    graph_.outputs.push_back(builder_.InfoOf(outputs_.emplace_back(builder_.Distinct(value, name))));
  }

  const AtenProgram& program_;
  const Json& json_;
  GraphBuilder builder_{kOpset};
  Model model_ = NewModel(kOpset);
  Graph graph_{.name = "captured"};
  std::map<std::string, Value> leaves_;
  std::map<std::string, std::string> initializers_;
  Checks checks_;
  Values outputs_;
};

}  // namespace
}  // namespace aten

Model Translate(const AtenProgram& program) { return aten::ModelWriter(program).Write(); }

std::string TranslateToFormula(const AtenProgram& program) {
  GraphBuilder builder;
  aten::Checks unused;
  aten::Translator translator(builder, unused, /*rounds=*/true);
  Values inputs;
  for (const Json& input : program.graph.at("inputs")) {
    const TensorType type{aten::ComputedType(input.at("dtype")), input.at("shape").get<Shape>()};
    translator.Define(input.at("name"), inputs.emplace_back(builder.Leaf({input.at("name"), type})));
  }
  for (const auto& [name, tensor] : program.tensors)
    translator.Define(name, builder.Constant(tensor.Cast(aten::ComputedType(std::string(NameOf(tensor.dtype()))))));
  translator.Run(program.graph.at("nodes"));
  Values results;
  Strings outputs;
  for (const auto& [name, value] : program.graph.at("outputs").items()) {
    outputs.push_back(name);
    results.push_back(translator.Read(value.at("value")));
  }
  return UpdateFunctionText(inputs, outputs, results);
}

Strings AtenOperators() {
  Strings names;
  for (const auto& [name, row] : aten::OperatorsByName()) names.push_back(name);
  return names;
}

}  // namespace onnx_resume::torch
