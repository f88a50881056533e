#include "optimizers/kernel/fused_loop.h"

#include <algorithm>
#include <map>
#include <set>

#include "optimizers/kernel/array_ops.h"

namespace onnx_resume {
namespace {

constexpr int64_t kBlock = 256;

// A read-ahead of one block lets memory and arithmetic overlap.
void Prefetch(const float* block) {
  constexpr int64_t kCacheLine = 64 / sizeof(float);
  for (int64_t i = 0; i < kBlock; i += kCacheLine) __builtin_prefetch(block + i);
}

}  // namespace

bool IsFused(const Program::Instruction& instruction) {
  return instruction.source == Program::Instruction::Source::kOperation && IsElementwise(instruction.op) &&
         !instruction.is_scalar();
}

std::vector<int> FusedAncestors(const Program& program, const std::vector<int>& roots) {
  std::set<int> found;
  for (std::vector<int> pending = roots; !pending.empty();) {
    const int id = pending.back();
    pending.pop_back();
    const Program::Instruction& instruction = program.instructions()[id];
    if (!IsFused(instruction) || !found.insert(id).second) continue;
    pending.insert(pending.end(), instruction.inputs.begin(), instruction.inputs.end());
  }
  return {found.begin(), found.end()};
}

FusedLoop::FusedLoop(const Program& program, const std::vector<Store>& stores) { Compile(program, stores); }

FusedLoop FusedLoop::Summing(const Program& program, int value) {
  FusedLoop loop;
  loop.Compile(program, {{value, -1}});
  return loop;
}

void FusedLoop::Compile(const Program& program, const std::vector<Store>& stores) {
  using Kind = Place::Kind;
  const auto& instructions = program.instructions();
  size_ = ElementCount(instructions[stores[0].value].shape);

  std::vector<int> roots;
  roots.reserve(stores.size());
  for (const Store& store : stores) roots.push_back(store.value);
  const std::vector<int> order = FusedAncestors(program, roots);
  std::map<int, int> last_reader;
  for (const int id : order) {
    for (const int input : instructions[id].inputs) last_reader[input] = id;
  }

  std::map<int, Place> places;
  const auto place_of = [&](int id) {
    return places.contains(id) ? places[id] : Place{instructions[id].is_scalar() ? Kind::kScalar : Kind::kArray, id};
  };
  std::vector<int> free_registers;
  const auto take_register = [&] {
    if (free_registers.empty()) return Place{Kind::kRegister, registers_++};
    const Place place{Kind::kRegister, free_registers.back()};
    free_registers.pop_back();
    return place;
  };

  // A stored value that is not computed here may itself be about to be overwritten.
  std::vector<std::pair<Place, int>> late_stores;
  for (const Store& store : stores) {
    if (IsFused(instructions[store.value])) continue;
    operations_.push_back({Op::kIdentity, take_register(), {place_of(store.value)}});
    late_stores.emplace_back(operations_.back().result, store.destination);
  }
  for (const int id : order) {
    Operation operation{instructions[id].op, {}, {}};
    std::ranges::transform(instructions[id].inputs, operation.inputs.begin(), place_of);
    for (const int input : std::set(instructions[id].inputs.begin(), instructions[id].inputs.end())) {
      const bool spent = last_reader[input] == id && std::ranges::count(roots, input) == 0;
      if (spent && place_of(input).kind == Kind::kRegister) free_registers.push_back(place_of(input).index);
    }
    // Write in place once nothing reads the old value any more.
    const auto direct = std::ranges::find_if(stores, [&](const Store& store) {
      return store.value == id && store.destination >= 0 && last_reader[store.destination] <= id;
    });
    places[id] = operation.result = direct == stores.end() ? take_register() : Place{Kind::kArray, direct->destination};
    operations_.push_back(operation);
    for (auto store = stores.begin(); store != stores.end(); ++store) {
      if (store->value == id && store != direct) late_stores.emplace_back(operation.result, store->destination);
    }
  }
  for (const auto& [place, destination] : late_stores) {
    if (destination < 0) {
      summed_ = place;
    } else {
      operations_.push_back({Op::kIdentity, {Kind::kArray, destination}, {place}});
    }
  }
}

double FusedLoop::Run(const Storage& storage, int64_t begin, int64_t end) const {
  using Kind = Place::Kind;
  thread_local std::vector<float> registers;
  registers.resize(std::max<size_t>(registers.size(), registers_ * kBlock));
  float* const first_register = registers.data();

  double sum = 0;
  for (int64_t offset = begin; offset < end; offset += kBlock) {
    const int64_t count = std::min(kBlock, end - offset);
    const auto memory = [&](Place place) {
      return place.kind == Kind::kArray ? storage.arrays[place.index] + offset : first_register + place.index * kBlock;
    };
    const auto operand = [&](Place place) -> ArrayOperand {
      if (place.kind == Kind::kNone) return {};
      if (place.kind == Kind::kScalar) return {.scalar = static_cast<float>(storage.scalars[place.index])};
      if (place.kind == Kind::kArray && offset + 2 * kBlock <= end) Prefetch(memory(place) + kBlock);
      return {.data = memory(place)};
    };
    for (const auto& [op, result, inputs] : operations_) {
      ApplyElementwise(op, memory(result), count, operand(inputs[0]), operand(inputs[1]), operand(inputs[2]));
    }
    if (summed_.kind != Kind::kNone) sum += SumElements(memory(summed_), count);
  }
  return sum;
}

}  // namespace onnx_resume
