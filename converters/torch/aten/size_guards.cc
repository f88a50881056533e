#include "converters/torch/aten/size_guards.h"

#include <absl/strings/ascii.h>
#include <absl/strings/strip.h>

#include <charconv>

#include "base/refusal.h"

namespace onnx_resume::torch {
namespace {

struct Infix {
  std::string_view sign;
  std::string_view op;
  int precedence;
};
constexpr int kLastOfBools = 3;
// A sign comes before any that it begins with.
constexpr auto kInfixes = std::to_array<Infix>({{"or", "or_", 1},
                                                {"and", "and_", 2},
                                                {"==", "eq", 3},
                                                {"!=", "ne", 3},
                                                {"<=", "le", 3},
                                                {">=", "ge", 3},
                                                {"<", "lt", 3},
                                                {">", "gt", 3},
                                                {"+", "add", 4},
                                                {"-", "sub", 4},
                                                {"**", "pow", 6},
                                                {"*", "mul", 5},
                                                {"//", "floordiv", 5},
                                                {"%", "mod", 5}});

class GuardParser {
 public:
  GuardParser(std::string_view text, Json& nodes) : whole_(text), rest_(text), nodes_(nodes) {}

  Json Parse() {
    constexpr size_t kLongest = 4000;  // This also bounds the recursion.
    if (whole_.size() > kLongest) Fail();
    Json result = Expression(0);
    if (!rest_.empty()) Fail();
    return result;
  }

 private:
  [[noreturn]] void Fail() const {
    Refuse(Unsupported("it holds only if ", whole_.substr(0, 200),
                       ", which cannot be checked. Export it with fewer dynamic axes, or export the live module."));
  }

  bool Take(std::string_view text) {
    rest_ = absl::StripLeadingAsciiWhitespace(rest_);
    return absl::ConsumePrefix(&rest_, text);
  }

  void Expect(std::string_view text) {
    if (!Take(text)) Fail();
  }

  Json Add(const std::string& op, Json arguments, const char* dtype) {
    const std::string name = absl::StrCat("%guard_", nodes_.size());
    const Json output = {{"name", name}, {"dtype", dtype}, {"shape", Json::array()}};
    nodes_.push_back({{"op", op}, {"arguments", std::move(arguments)}, {"outputs", Json::array({output})}});
    return {{"value", name}};
  }

  Json Expression(int above) {
    Json left = Operand();
    for (;;) {
      rest_ = absl::StripLeadingAsciiWhitespace(rest_);
      const auto* infix =
          std::ranges::find_if(kInfixes, [&](const Infix& each) { return rest_.starts_with(each.sign); });
      if (infix == kInfixes.end() || infix->precedence <= above) return left;
      Expect(infix->sign);
      Json right = Expression(infix->precedence);
      left = Add(absl::StrCat("python.", infix->op), {{"self", left}, {"other", right}},
                 infix->precedence <= kLastOfBools ? "bool" : "int");
    }
  }

  int64_t Integer() {
    int64_t number = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), number);
    if (error != std::errc()) Fail();
    rest_.remove_prefix(end - rest_.data());
    return number;
  }

  // PyTorch names the input L['batch']['ids'] batch_ids.
  Json Size() {
    std::string name;
    while (Take("[")) {
      const std::string_view key = rest_.substr(0, rest_.find(']'));
      absl::StrAppend(&name, name.empty() ? "" : "_", absl::StripSuffix(absl::StripPrefix(key, "'"), "'"));
      rest_.remove_prefix(key.size());
      Expect("]");
    }
    Expect(".size()[");
    const int64_t axis = Integer();
    Expect("]");
    return Add("aten.sym_size", {{"self", {{"value", absl::AsciiStrToLower(name)}}}, {"dim", axis}}, "int");
  }

  Json Operand() {
    if (Take("L")) return Size();
    const std::string extreme = Take("max") ? "python.sym_max" : Take("min") ? "python.sym_min" : "";
    if (!Take("(")) return extreme.empty() ? Integer() : (Fail(), 0);
    Json result = Expression(0);
    while (!extreme.empty() && Take(",")) {
      Json other = Expression(0);
      result = Add(extreme, {{"self", result}, {"other", other}}, "int");
    }
    Expect(")");
    return result;
  }

  std::string_view whole_;
  std::string_view rest_;
  Json& nodes_;
};

}  // namespace

Json AddGuardNodes(std::string_view guard, Json& nodes) { return GuardParser(guard, nodes).Parse(); }

}  // namespace onnx_resume::torch
