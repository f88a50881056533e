// A traced update or schedule, as the text that a run holds.
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include "converters/jaxpr/equation.h"
#include "converters/jaxpr/program.h"
#include "onnx_ext/graph/formula_text.h"

namespace onnx_resume::jaxpr {
namespace {

// A formula computes in float64, so it cannot say where float32 makes a staircase fall.
class TermWriter {
 public:
  TermWriter(const GraphBuilder& builder, Value count) : builder_(builder) { places_[count.id()] = Term("count"); }

  std::string Write(Value result) && {
    for (const int index : builder_.Ancestors({result}))
      places_[builder_.node(index).out[0].id()] = TermOf(builder_.node(index));
    Term("copy", {places_.at(result.id())});
    return absl::StrJoin(terms_, ";");
  }

 private:
  int64_t Term(std::string_view op, const Ints& operands = {}) {
    terms_.push_back(absl::StrCat(op, operands.empty() ? "" : " ", absl::StrJoin(operands, " ")));
    return std::ssize(terms_) - 1;
  }
  int64_t Number(double number) { return Term(absl::StrFormat("number %.17g", number)); }

  int64_t TermOf(const BuiltNode& node) {
    static const std::map<std::string, std::string_view> plain = {
        {"Abs", "abs"},        {"Add", "add"},   {"And", "mul"}, {"Cos", "cos"},     {"Equal", "eq"},
        {"Exp", "exp"},        {"Less", "lt"},   {"Log", "log"}, {"Max", "maximum"}, {"Mul", "mul"},
        {"LessOrEqual", "le"}, {"Neg", "neg"},   {"Pow", "pow"}, {"Min", "minimum"}, {"Or", "maximum"},
        {"Sin", "sin"},        {"Sqrt", "sqrt"}, {"Sub", "sub"}, {"Tanh", "tanh"},   {"Where", "where"}};
    const Value result = node.out[0];
    Ints x;
    for (const Value input : node.in) x.push_back(places_.at(input.id()));
    if (result.rank() == 0 && node.op == "Constant") return Number(builder_.ConstantOf(result)->Item());
    if (result.rank() == 0 && plain.contains(node.op)) return Term(plain.at(node.op), x);
    if (node.op == "Div") return IsFloat(result.dtype()) ? Term("div", x) : Term("trunc", {Term("div", x)});
    if (node.op == "Not") return Term("eq", {x[0], Number(0)});
    if (node.op == "Sign") return Term("sub", {Term("gt", {x[0], Number(0)}), Term("lt", {x[0], Number(0)})});
    if (node.op == "Cast" && result.dtype() == DType::kBool) return Term("ne", {x[0], Number(0)});
    if (node.op == "Cast" && (IsFloat(result.dtype()) || !IsFloat(node.in[0].dtype()))) return x[0];
    Refuse(Unsupported("a schedule's formula cannot hold ", node.op, "."));
  }

  const GraphBuilder& builder_;
  Strings terms_;
  std::map<int, int64_t> places_;
};

}  // namespace

std::string FunctionOf(const Json& graph, const std::vector<NamedTensor>& tensors, const std::vector<ValueInfo>& inputs,
                       const Strings& outputs) {
  GraphBuilder builder;
  Pass pass{.builder = builder, .tensors = tensors, .unrolls = true};
  Values leaves;
  for (ValueInfo input : inputs) {
    input.type.dtype = ComputedType(std::string(NameOf(input.type.dtype)));
    leaves.push_back(builder.Leaf(input));
  }
  return UpdateFunctionText(leaves, outputs, Translate(pass, graph, leaves));
}

std::string ScheduleTerms(const Json& graph) {
  GraphBuilder builder;
  const std::vector<NamedTensor> none;
  Pass pass{.builder = builder, .tensors = none, .unrolls = true};
  const Value count = builder.Leaf({"count", {DType::kInt64, Shape{}}});
  return TermWriter(builder, count).Write(Translate(pass, graph, {count}).at(0));
}

}  // namespace onnx_resume::jaxpr
