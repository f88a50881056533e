#include "optimizers/kernel/strip_machine.h"

#include <algorithm>
#include <cmath>
#include <memory>

#include "optimizers/kernel/vector_math.h"

namespace onnx_resume {
namespace {

using Kind = StripMachine::Place::Kind;

constexpr int kLineFloats = 16;
constexpr int kReadAhead = 512;

// A strip of more than four cache lines would ask for memory in bursts, which is slower.
constexpr int VectorsInStrip(int lanes) { return std::min(8, 4 * kLineFloats / lanes); }

template <typename V, If kCondition>
void Compare(typename V::Vector& a, const float* b) {
  using Vector = V::Vector;
  const Vector other = V::At(b);
  V::Choose(kCondition, a, a, other, Vector{} + 1, Vector{});
}

}  // namespace

StripMachine::StripMachine(const std::vector<Operation>& operations, int temporaries,
                           const std::vector<double>& scalars)
    : strip_(int64_t{VectorsInStrip(VectorLanes())} * VectorLanes()) {
  for (const Operation& operation : operations) Translate(operation, scalars);
  DropDeadStores();

  memory_.resize((temporaries + 2 * steps_.size() + 1) * strip_);
  void* start = memory_.data();
  size_t room = memory_.size() * sizeof(float);
  auto* const first = static_cast<float*>(std::align(kLineFloats * sizeof(float), 1, start, room));
  spare_ = first + temporaries * strip_;
  for (Step& step : steps_) {
    if (step.place.kind == Kind::kTemporary) step.memory = first + step.place.index * strip_;
    if (step.place.kind != Kind::kScalar) continue;
    step.memory = std::exchange(spare_, spare_ + strip_);
    std::fill_n(step.memory, strip_, static_cast<float>(scalars[step.place.index]));
  }
}

void StripMachine::Translate(Operation operation, const std::vector<double>& scalars) {
  auto& [op, result, inputs] = operation;
  if (op == Op::kWhere && inputs[0].kind == Kind::kScalar) {
    op = Op::kIdentity;
    inputs = {inputs[scalars[inputs[0].index] != 0 ? 1 : 2]};
  }
  const auto load = [&] {
    if (held_ != inputs[0]) steps_.push_back({Code::kLoad, inputs[0]});
  };
  const auto unary = [&](Code code) {
    load();
    steps_.push_back({code, {}});
  };
  const auto binary = [&](Code code, Code swapped) {
    if (held_ == inputs[1]) return steps_.push_back({swapped, inputs[0]});
    load();
    steps_.push_back({code, inputs[1]});
  };
  const auto in_order = [&](Code code) {
    load();
    steps_.push_back({code, inputs[1]});
  };
  switch (op) {
    case Op::kLess: in_order(Code::kLess); break;
    case Op::kLessOrEqual: in_order(Code::kLessOrEqual); break;
    case Op::kEqual: binary(Code::kEqual, Code::kEqual); break;
    case Op::kWhere:
      in_order(Code::kSelect);
      steps_.push_back({Code::kOperand, inputs[2]});
      break;
    case Op::kAdd: binary(Code::kAdd, Code::kAdd); break;
    case Op::kSub: binary(Code::kSub, Code::kSubFrom); break;
    case Op::kMul: binary(Code::kMul, Code::kMul); break;
    case Op::kDiv: binary(Code::kDiv, Code::kDivInto); break;
    case Op::kMax: binary(Code::kMax, Code::kMax); break;
    case Op::kMin: binary(Code::kMin, Code::kMin); break;
    case Op::kNeg: unary(Code::kNeg); break;
    case Op::kAbs: unary(Code::kAbs); break;
    case Op::kSqrt: unary(Code::kSqrt); break;
    case Op::kExp: unary(Code::kExp); break;
    case Op::kTanh: unary(Code::kTanh); break;
    case Op::kErf: unary(Code::kErf); break;
    case Op::kFloor: unary(Code::kFloor); break;
    case Op::kCast:
    case Op::kIdentity:
    case Op::kReshape: load(); break;
    default:
      steps_.push_back({Code::kOther, result, op});
      for (const Place input : {inputs[0], inputs[1]}) steps_.push_back({Code::kOperand, input});
      held_ = result;
      return;
  }
  steps_.push_back({Code::kStore, held_ = result});
}

void StripMachine::DropDeadStores() {
  for (auto step = steps_.begin(); step != steps_.end();) {
    const auto next_use = std::ranges::find(step + 1, steps_.end(), step->place, &Step::place);
    const bool dead = step->code == Code::kStore && step->place.kind == Kind::kTemporary &&
                      (next_use == steps_.end() || next_use->code == Code::kStore);
    step = dead ? steps_.erase(step) : step + 1;
  }
}

void StripMachine::RunOther(const Step* step, int64_t offset) const {
  const auto at = [&](int i) { return step[i].memory ? step[i].memory + (offset & step[i].moves) : nullptr; };
  ApplyElementwise(step->op, at(0), strip_, at(1), at(2));
}

void StripMachine::RunStrips(int64_t count) {
  const Step* const first = steps_.data();
  const Step* const last = first + steps_.size();
  Vectorized([&]<typename V>(V) {
    using Vector = V::Vector;
    constexpr int kVectors = VectorsInStrip(V::kCount);
    Vector held[kVectors] = {};  // NOLINT(modernize-avoid-c-arrays): std::array would drop the vector's attributes.
    for (int64_t offset = 0; offset < count; offset += kVectors * V::kCount) {
      for (const float* array : arrays_) {
        for (int i = 0; i < kVectors * V::kCount; i += kLineFloats) __builtin_prefetch(array + offset + kReadAhead + i);
      }
      for (const Step* step = first; step != last; ++step) {
        float* const memory = step->memory + (offset & step->moves);
        const auto each = [&](auto work) {
#pragma GCC unroll 8
          for (int i = 0; i < kVectors; ++i) work(held[i], memory + i * V::kCount);
        };
        // clang-format off
        switch (step->code) {
          case Code::kOther: RunOther(step, offset); step += 2; [[fallthrough]];
          case Code::kLoad: each([](Vector& a, float* b) { a = V::At(b); }); break;
          case Code::kStore: each([](Vector& a, float* b) { V::At(b) = a; }); break;
          case Code::kAdd: each([](Vector& a, float* b) { a += V::At(b); }); break;
          case Code::kSub: each([](Vector& a, float* b) { a -= V::At(b); }); break;
          case Code::kSubFrom: each([](Vector& a, float* b) { a = V::At(b) - a; }); break;
          case Code::kMul: each([](Vector& a, float* b) { a *= V::At(b); }); break;
          case Code::kDiv: each([](Vector& a, float* b) { a /= V::At(b); }); break;
          case Code::kDivInto: each([](Vector& a, float* b) { a = V::At(b) / a; }); break;
          case Code::kMax: each([](Vector& a, float* b) { const Vector other = V::At(b); V::Max(a, other); }); break;
          case Code::kMin: each([](Vector& a, float* b) { const Vector other = V::At(b); V::Min(a, other); }); break;
          case Code::kNeg: each([](Vector& a, float*) { a = -a; }); break;
          case Code::kAbs: each([](Vector& a, float*) { V::Abs(a); }); break;
          case Code::kSqrt: each([](Vector& a, float*) { V::Sqrt(a); }); break;
          case Code::kExp: each([](Vector& a, float*) { VectorMath<V>::Exp(a); }); break;
          case Code::kTanh: each([](Vector& a, float*) { VectorMath<V>::Tanh(a); }); break;
          case Code::kErf: each([](Vector& a, float*) { VectorMath<V>::Erf(a); }); break;
          case Code::kFloor: each([](Vector& a, float*) { VectorMath<V>::Floor(a); }); break;
          case Code::kLess: each([](Vector& a, float* b) { Compare<V, If::kLess>(a, b); }); break;
          case Code::kLessOrEqual: each([](Vector& a, float* b) { Compare<V, If::kLessOrEqual>(a, b); }); break;
          case Code::kEqual: each([](Vector& a, float* b) { Compare<V, If::kEqual>(a, b); }); break;
          case Code::kSelect: {
            ++step;
            const float* const other = step->memory + (offset & step->moves);
            each([&](Vector& a, float* b) {
              const Vector then = V::At(b);
              const Vector otherwise = V::At(other + (b - memory));
              V::Choose(If::kEqual, a, a, Vector{}, otherwise, then);
            });
            break;
          }
          default: __builtin_unreachable();
        }
        // clang-format on
      }
    }
  });
}

void StripMachine::Run(int64_t count, absl::FunctionRef<float*(int)> array_at) {
  const int64_t rest = count % strip_;
  const int64_t whole = count - rest;
  arrays_.clear();
  for (Step& step : steps_) {
    if (step.place.kind != Kind::kArray) continue;
    step.memory = array_at(step.place.index);
    step.moves = -1;
    if (std::ranges::count(arrays_, step.memory) == 0) arrays_.push_back(step.memory);
  }
  RunStrips(whole);
  if (rest == 0) return;

  // The steps of one array share the spare strip of the first.
  for (Step& step : steps_) {
    if (step.place.kind != Kind::kArray) continue;
    step.memory = spare_ + (std::ranges::find(steps_, step.place, &Step::place) - steps_.begin()) * strip_;
    std::copy_n(array_at(step.place.index) + whole, rest, step.memory);
  }
  RunStrips(strip_);
  for (const Step& step : steps_) {
    if (step.place.kind == Kind::kArray && (step.code == Code::kStore || step.code == Code::kOther))
      std::copy_n(step.memory, rest, array_at(step.place.index) + whole);
  }
}

}  // namespace onnx_resume
