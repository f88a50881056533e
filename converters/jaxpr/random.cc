// The functions of jax.random that the others are made of. A run takes their numbers from its own stream.
#include "converters/jaxpr/equation.h"

namespace onnx_resume::jaxpr {
namespace {

// One key gives the same numbers wherever it is used.
Value Draw(E e, const Dims& dims, bool is_normal = false) {
  const Value turn = e.Param("differs_by_turn") == true ? e.pass.turn : Value();
  Value& drawn =
      e.pass.draws[absl::StrCat(e.Int("stream"), is_normal, "/", turn.id(), "/", Pack(e.builder, dims).id())];
  if (drawn) return drawn;
  if (!e.pass.training)
    return drawn = Emit(is_normal ? "RandomNormalLike" : "RandomUniformLike", {Full(e.builder, dims, 0)});
  Noise& noise = e.pass.training->noise;
  return drawn = is_normal ? noise.Normal(dims, turn) : noise.Uniform(dims, turn);
}

Value DrawBetween(E e) { return Draw(e, e.dims()) * ToFloat(e.in.at(1) - e.x) + ToFloat(e.x); }

// As in all our dropout, the low numbers are dropped.
Value Mask(E e) {
  const Value mask = Not(Less(Draw(e, e.dims()), 1 - e.x));
  e.pass.chances[mask.id()] = e.x;
  return mask;
}

Value Shuffled(E e) {
  const Value order = SortingOrder(Draw(e, DimsOf(e.x)), e.Int("axis"));
  return Emit("GatherElements", {e.x, order}, {{"axis", e.Int("axis")}});
}

bool AreSameNumber(Value a, Value b) {
  const Tensor* first = BuilderOf(a).ConstantOf(a);
  const Tensor* second = BuilderOf(b).ConstantOf(b);
  return a.Is(b) || (first && second && first->count() == 1 && second->count() == 1 &&
                     std::abs(first->Item() - second->Item()) < 1e-2 * first->Item());
}

}  // namespace

// It is written as select(mask, x / p, 0), as x * (mask / p) or as x * mask / p.
Value WithDropoutSwitch(E e, Value result) {
  Pass& pass = e.pass;
  const std::string op = e.op();
  const auto chance_of = [&](Value mask) {
    return pass.chances.contains(mask.id()) ? pass.chances[mask.id()] : Value();
  };
  const auto switched = [&](Value quiet) {
    return pass.training ? pass.training->noise.IfActive(result, quiet) : quiet;
  };
  if (!e.x) return result;
  if ((op == "broadcast_in_dim" || op == "reshape" || op == "convert_element_type") && chance_of(e.x))
    pass.chances[result.id()] = chance_of(e.x);
  if (op == "div") {
    pass.quotients[result.id()] = e.in;
    if (chance_of(e.x) && AreSameNumber(chance_of(e.x), e.in[1])) return switched(Full(e.builder, e.dims(), 1));
    const BuiltNode* product = MadeBy(e.x, "Mul");
    for (size_t side = 0; product && side < 2; ++side) {
      if (const Value chance = chance_of(product->in[side]); chance && AreSameNumber(chance, e.in[1]))
        return switched(ExpandTo(product->in[1 - side], e.dims()));
    }
  }
  if (op != "select_n" || !chance_of(e.x) || !pass.quotients.contains(e.in.back().id())) return result;
  const Values& quotient = pass.quotients[e.in.back().id()];
  return AreSameNumber(chance_of(e.x), quotient[1]) ? switched(quotient[0]) : result;
}

Table RandomPrimitives() {
  return {
      {"uniform", DrawBetween},
      {"normal", [](E e) { return Draw(e, e.dims(), /*is_normal=*/true); }},
      {"bernoulli", Mask},
      {"randint", [](E e) { return Max(Min(Cast(Floor(DrawBetween(e)), DType::kInt64), e.in[1] - 1), e.x); }},
      {"shuffle", Shuffled},
  };
}

}  // namespace onnx_resume::jaxpr
