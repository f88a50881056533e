#include "optimizers/formula.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include <numbers>
#include <vector>

#include "base/refusal.h"
#include "base/registry.h"

namespace onnx_resume {
namespace {

using Terms = const std::vector<Value>&;

struct Operation {
  std::string_view name;  // ATen's.
  size_t arity;
  Value (*apply)(Terms x);
};

Value AsNumber(Value holds) { return Where(holds, holds.algebra().Constant(1, DType::kFloat64), 0); }

// Runtimes have it only in float32, which is enough within one turn.
Value Cosine(Value x) {
  constexpr double kTurn = 2 * std::numbers::pi;
  return ToDouble(Cos(ToFloat(x - Floor(x / kTurn + 0.5) * kTurn)));
}

const std::vector<Operation>& Operations() {
  static const std::vector<Operation> operations = {
      {"copy", 1, [](Terms x) { return x[0]; }},
      {"float", 1, [](Terms x) { return ToDouble(ToFloat(x[0])); }},
      {"add", 2, [](Terms x) { return x[0] + x[1]; }},
      {"sub", 2, [](Terms x) { return x[0] - x[1]; }},
      {"mul", 2, [](Terms x) { return x[0] * x[1]; }},
      {"div", 2, [](Terms x) { return x[0] / x[1]; }},
      {"floor_divide", 2, [](Terms x) { return Floor(x[0] / x[1]); }},
      {"remainder", 2, [](Terms x) { return x[0] - Floor(x[0] / x[1]) * x[1]; }},
      {"pow", 2, [](Terms x) { return Pow(x[0], x[1]); }},
      {"maximum", 2, [](Terms x) { return Max(x[0], x[1]); }},
      {"minimum", 2, [](Terms x) { return Min(x[0], x[1]); }},
      {"neg", 1, [](Terms x) { return -x[0]; }},
      {"abs", 1, [](Terms x) { return Abs(x[0]); }},
      {"sqrt", 1, [](Terms x) { return Sqrt(x[0]); }},
      {"exp", 1, [](Terms x) { return Exp(x[0]); }},
      {"log", 1, [](Terms x) { return Log(x[0]); }},
      {"cos", 1, [](Terms x) { return Cosine(x[0]); }},
      {"sin", 1, [](Terms x) { return Cosine(x[0] - std::numbers::pi / 2); }},
      {"tanh", 1, [](Terms x) { return 1 - 2 / (Exp(x[0] * 2) + 1); }},
      {"floor", 1, [](Terms x) { return Floor(x[0]); }},
      {"ceil", 1, [](Terms x) { return -Floor(-x[0]); }},
      {"trunc", 1, [](Terms x) { return Sign(x[0]) * Floor(Abs(x[0])); }},
      {"lt", 2, [](Terms x) { return AsNumber(Less(x[0], x[1])); }},
      {"le", 2, [](Terms x) { return AsNumber(LessOrEqual(x[0], x[1])); }},
      {"gt", 2, [](Terms x) { return AsNumber(Less(x[1], x[0])); }},
      {"ge", 2, [](Terms x) { return AsNumber(LessOrEqual(x[1], x[0])); }},
      {"eq", 2, [](Terms x) { return AsNumber(Equal(x[0], x[1])); }},
      {"ne", 2, [](Terms x) { return 1 - AsNumber(Equal(x[0], x[1])); }},
      {"where", 3, [](Terms x) { return Where(Equal(x[0], 0), x[2], x[1]); }},
  };
  return operations;
}

}  // namespace

Value EvaluateFormula(std::string_view terms, Value count) {
  constexpr size_t kMostTerms = 10'000;
  std::vector<Value> values;
  for (const std::string_view term : absl::StrSplit(terms, ';')) {
    if (values.size() == kMostTerms) Refuse(Unsupported("a schedule's formula has more than ", kMostTerms, " terms."));
    const std::vector<std::string_view> words = absl::StrSplit(term, ' ');
    if (double number = 0; words.size() == 2 && words[0] == "number" && absl::SimpleAtod(words[1], &number)) {
      values.push_back(count.algebra().Constant(number, DType::kFloat64));
      continue;
    }
    std::vector<Value> operands;
    for (size_t i = 1, at = 0; i < words.size() && absl::SimpleAtoi(words[i], &at) && at < values.size(); ++i)
      operands.push_back(values[at]);
    const Operation* operation = FindEntry(Operations(), words[0]);
    if (term != "count" && (!operation || operation->arity != operands.size() || words.size() != operands.size() + 1))
      Refuse(Unsupported("a schedule's formula has the term '", term, "'. A newer onnx-resume may have written it."));
    values.push_back(operation ? operation->apply(operands) : ToDouble(count));
  }
  return values.back();
}

}  // namespace onnx_resume
