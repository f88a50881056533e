#include "converters/torch/aten/call.h"

#include <absl/strings/strip.h>

#include <cfloat>

#include "onnx_ext/run/build_model.h"

namespace onnx_resume::torch::aten {
namespace {

double NumberIn(const Json& argument) {
  if (argument.contains(kFloatTag)) return std::stod(argument[kFloatTag].get<std::string>());
  if (argument.is_object())
    Refuse(Unsupported("one of its settings is computed from the batch. Make that a constant."));
  return argument.is_boolean() ? argument.get<bool>() : argument.get<double>();
}

int64_t IntegerIn(const Json& argument) {
  return argument.is_number() ? argument.get<int64_t>() : NumberIn(argument) != 0;
}

Json AsList(const Json& argument) {
  return argument.is_array() || argument.is_null() ? argument : Json::array({argument});
}

}  // namespace

DType ComputedType(const std::string& name) {
  if (name == "bool") return DType::kBool;
  if (name == "float") return DType::kFloat64;
  if (name.starts_with("int") || name.starts_with("uint")) return DType::kInt64;
  if (IsFloat(DTypeFromName(name))) return DType::kFloat32;
  Refuse(Unsupported("it computes in ", name, ", which a run cannot. Use real numbers of 16 bits or more."));
}

Call::Call(GraphBuilder& graph, const Json& node, Find find, Checks& checks, bool carries_gradient, Value first)
    : builder(graph),
      carries_gradient(carries_gradient),
      node_(node),
      arguments_(node.at("arguments")),
      op_(TextMember(node, "op")),
      find_(std::move(find)),
      checks_(checks),
      first_(first) {
  op_ = absl::StripSuffix(op_.substr(op_.find('.') + 1), op_.ends_with("__") ? "" : "_");
  // The outputs' types say all that these do.
  Ignore({"dtype", "out_dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "out"});
}

int64_t Call::ResultExtent(int64_t axis) const {
  const Json& extent = node_.at("outputs").at(0).at("shape").at(onnx_resume::Axis(axis, result_rank()));
  return extent.is_number() ? extent.get<int64_t>() : -1;
}

DType Call::dtype() const {
  const DType computed = ComputedType(node_.at("outputs").at(0).at("dtype"));
  return computed == DType::kBool ? DType::kInt64 : computed;
}

const Json& Call::Get(const std::string& key) {
  read_.insert(key);
  return Member(arguments_, key);
}

Value Call::ValueOf(const Json& argument, std::optional<DType> dtype) {
  if (argument.is_null()) return {};
  if (argument.contains("value")) {
    const Value value = first_ && &argument == &arguments_.front() ? first_ : find_(argument["value"]);
    return dtype ? Cast(value, *dtype) : value;
  }
  const DType type = dtype.value_or(argument.is_boolean()          ? DType::kBool
                                    : argument.is_number_integer() ? DType::kInt64
                                                                   : DType::kFloat32);
  if (type == DType::kInt64) return builder.Constant(onnx_resume::Tensor::FromInts({}, Ints{IntegerIn(argument)}));
  // The lowest float64, which masks are made of, must stay finite.
  const double number = NumberIn(argument);
  return builder.Constant(std::isfinite(number) ? std::clamp<double>(number, -FLT_MAX, FLT_MAX) : number, type);
}

Value Call::x() {
  if (arguments_.empty()) Refuse(Invalid("it has no argument."));
  return Tensor(arguments_.begin().key());
}

Value Call::Tensor(const std::string& key) { return ValueOf(Get(key)); }

Values Call::Tensors(const std::string& key) {
  Values values;
  for (const Json& each : AsList(Get(key))) values.push_back(ValueOf(each));
  return values;
}

Value Call::Operand(const std::string& key, DType dtype, std::optional<double> fallback) {
  if (Has(key)) return ValueOf(Get(key), dtype);
  if (!fallback) Refuse(Invalid("it lacks the argument `", key, "`."));
  return builder.Constant(*fallback, dtype);
}

bool Call::IsFloating(const std::string& key) { return Has(key) && IsFloat(Tensor(key).dtype()); }

double Call::Number(const std::string& key, double fallback) { return Has(key) ? NumberIn(Get(key)) : fallback; }

int64_t Call::Int(const std::string& key, int64_t fallback) { return Has(key) ? IntegerIn(Get(key)) : fallback; }

std::string Call::Text(const std::string& key, const std::string& fallback) {
  return Has(key) && arguments_[key].is_string() ? Get(key).get<std::string>() : fallback;
}

Ints Call::IntList(const std::string& key, size_t count, std::optional<int64_t> fallback) {
  Ints list;
  for (const Json& each : AsList(Get(key))) list.push_back(IntegerIn(each));
  if (list.empty() && fallback) list = {*fallback};
  return list.size() == 1 ? Ints(count, list[0]) : list;
}

std::vector<double> Call::Numbers(const std::string& key) {
  std::vector<double> list;
  for (const Json& each : AsList(Get(key))) list.push_back(NumberIn(each));
  return list;
}

Dim Call::ExtentOf(const Json& argument) {
  return argument.is_object() ? AsDim(ValueOf(argument)) : Dim(IntegerIn(argument));
}

Dim Call::Extent(const std::string& key, Dim fallback) { return Has(key) ? ExtentOf(Get(key)) : fallback; }

Dims Call::Extents(const std::string& key) {
  Dims dims;
  for (const Json& each : AsList(Get(key))) dims.push_back(ExtentOf(each));
  return dims;
}

int64_t Call::Axis(const std::string& key, int64_t fallback) {
  return onnx_resume::Axis(Int(key, fallback), std::max<int64_t>(x().rank(), 1));
}

void Call::RejectIf(Value values, Value is_bad, std::string fault) {
  if (IsGivenDirectly(values, checks_.arrays))
    checks_.entries.push_back({kBatchCheck, NoneOf(is_bad), std::move(fault)});
}

void Call::RequireInRange(Value indices, const IndexRange& range) {
  RejectIf(indices, IsOutOfRange(indices, range), FaultOf(range));
}

void Call::Assert(Value holds, std::string message) {
  checks_.entries.push_back({kSizeCheck, NoneOf(Not(Cast(holds, DType::kBool))), std::move(message)});
}

void Call::Finish() const {
  for (const auto& [key, value] : arguments_.items()) {
    if (!read_.contains(key) && value != false)
      Refuse(Unsupported("there is no support for its argument `", key, "`. Leave that out."));
  }
}

}  // namespace onnx_resume::torch::aten
