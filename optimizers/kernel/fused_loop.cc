#include "optimizers/kernel/fused_loop.h"

#include <algorithm>
#include <map>
#include <set>

namespace onnx_resume {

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
  loop.sums_ = true;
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
    if (free_registers.empty()) return Place{Kind::kTemporary, registers_++};
    const Place place{Kind::kTemporary, free_registers.back()};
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
      if (spent && place_of(input).kind == Kind::kTemporary) free_registers.push_back(place_of(input).index);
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
  for (const auto& [place, destination] : late_stores)
    operations_.push_back({Op::kIdentity, {Kind::kArray, destination}, {place}});
}

double FusedLoop::Run(const Storage& storage, int64_t begin, int64_t end) const {
  StripMachine machine(operations_, registers_, storage.scalars);
  constexpr int64_t kSummedAtOnce = 2048;
  std::vector<float> terms(sums_ ? kSummedAtOnce : 0);
  double sum = 0;
  for (int64_t offset = begin, count = 0; offset < end; offset += count) {
    count = sums_ ? std::min(kSummedAtOnce, end - offset) : end - offset;
    machine.Run(count, [&](int index) { return index < 0 ? terms.data() : storage.arrays[index] + offset; });
    if (sums_) sum += SumElements(terms.data(), count);
  }
  return sum;
}

}  // namespace onnx_resume
