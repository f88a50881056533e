#include "optimizers/kernel/broadcast_loop.h"

#include <algorithm>
#include <memory>
#include <numeric>

#include "base/refusal.h"
#include "optimizers/kernel/simd.h"

namespace onnx_resume {
namespace {

using Kind = StripMachine::Place::Kind;

// The blocks of a few arrays fit into the nearest cache.
constexpr int64_t kBlock = 1024;
constexpr int64_t kLongestBlock = 4 * kBlock;
constexpr int64_t kLongestStrip = 64;
// A sum takes in this many blocks in float32 before it goes on in float64.
constexpr int64_t kBlocksInFloats = 16;
constexpr int64_t kLeastTask = 16 * kBlock;
constexpr int64_t kMostTasks = 32;

// Where each element of the loop lies in a tensor that lacks some of its axes.
class Spread {
 public:
  Spread(const Shape& own, const Shape& full) : count_(ElementCount(own)) {
    int64_t stride = 1;
    for (size_t back = 1; back <= full.size(); ++back) {
      const int64_t extent = full[full.size() - back];
      const bool moves = back <= own.size() && own[own.size() - back] != 1;
      if (extent == 1) continue;
      if (axes_.empty() || (axes_.back().stride != 0) != moves) axes_.push_back({1, moves ? stride : 0});
      axes_.back().extent *= extent;
      if (moves) stride *= extent;
    }
    if (axes_.empty()) axes_.push_back({1, 1});
  }

  int64_t count() const { return count_; }
  // Whether every block of that length lies in the same elements, as it does in a bias.
  bool RepeatsEvery(int64_t length) const {
    return count_ > 0 && length % count_ == 0 && axes_[0].stride != 0 && axes_[0].extent == count_ && axes_.size() == 2;
  }

  // Calls visit(position from `begin` on, offset in the tensor, length, whether the offset moves) for each run.
  template <typename Visit>
  void ForEachRun(int64_t begin, int64_t count, const Visit& visit) const {
    const auto [width, step] = axes_[0];
    const auto [height, row_stride] = axes_.size() > 1 ? axes_[1] : Axis{1, 0};
    for (int64_t done = 0; done < count;) {
      int64_t column = (begin + done) % width;
      int64_t row = (begin + done) / width % height;
      for (int64_t offset = OffsetOf(begin + done - column); row < height && done < count; ++row) {
        const int64_t length = std::min(width - column, count - done);
        visit(done, offset + column * step, length, step != 0);
        done += length;
        offset += row_stride;
        column = 0;
      }
    }
  }

  // A range of the tensor that holds the elements from `begin` to `end`.
  std::pair<int64_t, int64_t> Reach(int64_t begin, int64_t end) const {
    const int64_t stride = axes_.back().stride;
    if (stride == 0) return {0, count_};
    return {OffsetOf(begin) / stride * stride, (OffsetOf(end - 1) / stride + 1) * stride};
  }

 private:
  struct Axis {
    int64_t extent;
    int64_t stride;
  };

  int64_t OffsetOf(int64_t position) const {
    int64_t offset = 0;
    for (const auto& [extent, stride] : axes_) {
      offset += position % extent * stride;
      position /= extent;
    }
    return offset;
  }

  int64_t count_;
  std::vector<Axis> axes_;  // From the innermost on. Neighbours that both move, or both do not, are merged.
};

template <typename T>
void FillBlock(const Spread& spread, const T* data, int64_t begin, int64_t count, float* block) {
  Vectorized([&](auto /*simd*/) {
    spread.ForEachRun(begin, count, [&](int64_t at, int64_t offset, int64_t length, bool moves) {
      float* __restrict const to = block + at;
      const T* const from = data + offset;
      if (!moves) return static_cast<void>(std::fill_n(to, length, static_cast<float>(*from)));
      for (int64_t i = 0; i < length; ++i) to[i] = static_cast<float>(from[i]);
    });
  });
}

// `sums` begins at the offset `first`. The order of the additions does not depend on the width of the vectors.
void AddBlock(const Spread& spread, const float* block, int64_t begin, int64_t count, double* sums, int64_t first) {
  Vectorized([&](auto /*simd*/) {
    spread.ForEachRun(begin, count, [&](int64_t at, int64_t offset, int64_t length, bool moves) {
      const float* const from = block + at;
      double* const to = sums + (offset - first);
      int64_t i = 0;
      for (; moves && i < length; ++i) to[i] += from[i];
      if (moves) return;
      using Eight = Simd<8>;
      Eight::Vector even = {};
      Eight::Vector odd = {};
      for (; i + 16 <= length; i += 16) {
        even += Eight::At(from + i);
        odd += Eight::At(from + i + 8);
      }
      const Eight::Vector all = even + odd;
      float sum = ((all[0] + all[4]) + (all[2] + all[6])) + ((all[1] + all[5]) + (all[3] + all[7]));
      for (; i < length; ++i) sum += from[i];
      *to += sum;
    });
  });
}

void AddElements(const float* from, int64_t count, float* __restrict to) {
  Vectorized([=](auto /*simd*/) {
    for (int64_t i = 0; i < count; ++i) to[i] += from[i];
  });
}

Shape BroadcastShape(std::span<const LoopInput> inputs) {
  Shape full;
  for (const LoopInput& input : inputs) {
    if (input.shape.size() > full.size()) full.insert(full.begin(), input.shape.size() - full.size(), 1);
    for (size_t back = 1; back <= input.shape.size(); ++back) {
      int64_t& extent = full[full.size() - back];
      const int64_t own = input.shape[input.shape.size() - back];
      if (own != extent && own != 1 && extent != 1)
        Refuse(Invalid("the shapes ", ShapeText(full), " and ", ShapeText(input.shape), " cannot be broadcast"));
      if (extent == 1) extent = own;
    }
  }
  return full;
}

class BroadcastLoop {
 public:
  BroadcastLoop(const LoopFormula& formula, std::span<const LoopInput> inputs)
      : formula_(formula),
        inputs_(inputs),
        shape_(BroadcastShape(inputs)),
        count_(ElementCount(shape_)),
        arrays_(inputs.size() + formula.operations.size()),
        scalars_(inputs.size()) {}

  void Run(absl::FunctionRef<float*(size_t, const Shape&)> allocate, ParallelFor parallel_for) {
    for (size_t i = 0; i < formula_.results.size(); ++i) AddResult(formula_.results[i], i, allocate);
    for (size_t i = 0; i < inputs_.size() && count_ > 0; ++i) AddInput(i);
    for (int value = formula_.input_count; const auto& [op, operands] : formula_.operations)
      operations_.push_back({op, PlaceOf(value++), {PlaceOf(operands[0]), PlaceOf(operands[1]), PlaceOf(operands[2])}});

    ChooseBlock();
    int64_t tasks = std::clamp<int64_t>(count_ / kLeastTask, 1, kMostTasks);
    // Each task has its own sums, which must stay small beside the work.
    for (const Sum& sum : sums_) {
      const auto [first, last] = count_ > 0 ? sum.spread.Reach(0, 1) : std::pair<int64_t, int64_t>(0, 1);
      tasks = std::min(tasks, std::max<int64_t>(count_ / (last - first) / 8, 2));
    }
    const int64_t share = std::max<int64_t>((count_ + tasks * block_ - 1) / (tasks * block_), 1) * block_;
    tasks = (count_ + share - 1) / share;
    for (Sum& sum : sums_) sum.parts.resize(tasks);
    parallel_for(tasks, [&](int64_t task) { RunTask(task, task * share, std::min(count_, (task + 1) * share)); });
    for (const Sum& sum : sums_) Finish(sum);
  }

 private:
  // A value that is more than a strip: in memory in full, or one block at a time.
  struct Array {
    float* whole = nullptr;
    int block = -1;
    std::optional<Spread> spread = {};  // Of an input that is copied into its block.
  };
  struct Sum {
    int value;
    Spread spread;
    float* result;
    double divisor;
    int running_block;
    std::vector<std::pair<int64_t, std::vector<double>>> parts = {};  // For each task, from which offset on.
  };

  void AddResult(const LoopFormula::Result& result, size_t index,
                 absl::FunctionRef<float*(size_t, const Shape&)> allocate) {
    Array& array = arrays_[result.value];
    if (result.summed_axes == 0) {
      array.whole = allocate(index, shape_);
      return;
    }
    Shape kept = shape_;
    Shape shape;
    double terms = 1;
    for (size_t axis = 0; axis < shape_.size(); ++axis) {
      const bool is_summed = (result.summed_axes >> axis & 1) != 0;
      if (is_summed) terms *= static_cast<double>(std::exchange(kept[axis], 1));
      if (!is_summed || result.keeps_axes) shape.push_back(kept[axis]);
    }
    if (array.block < 0) array.block = block_count_++;
    sums_.push_back(
        {result.value, Spread(kept, shape_), allocate(index, shape), result.is_mean ? terms : 1, block_count_++});
  }

  void AddInput(size_t index) {
    const auto& [data, is_bool, shape] = inputs_[index];
    Array& array = arrays_[index];
    if (!data) return;
    if (ElementCount(shape) == 1 && array.block < 0) {
      scalars_[index] = is_bool ? *static_cast<const uint8_t*>(data) : double{*static_cast<const float*>(data)};
    } else if (ElementCount(shape) == count_ && !is_bool) {
      array.whole = const_cast<float*>(static_cast<const float*>(data));
    } else {
      if (array.block < 0) array.block = block_count_++;
      array.spread.emplace(shape, shape_);
    }
  }

  void ChooseBlock() {
    const auto fit = [&](const Spread& spread) {
      const int64_t period = std::lcm(spread.count(), kLongestStrip);
      if (period <= kLongestBlock && spread.RepeatsEvery(period))
        block_ = std::max<int64_t>(kBlock / period, 1) * period;
    };
    for (const Sum& sum : sums_) fit(sum.spread);
    for (const Array& array : arrays_) {
      if (array.spread) fit(*array.spread);
    }
  }

  StripMachine::Place PlaceOf(int value) const {
    if (value < 0) return {};
    if (arrays_[value].whole || arrays_[value].block >= 0) return {Kind::kArray, value};
    if (value < formula_.input_count) return {Kind::kScalar, value};
    return {Kind::kTemporary, value - formula_.input_count};
  }

  void RunTask(int64_t task, int64_t begin, int64_t end) {
    StripMachine machine(operations_, static_cast<int>(operations_.size()), scalars_);
    // NOLINTNEXTLINE(modernize-avoid-c-arrays): a vector would fill it.
    const auto memory = std::make_unique_for_overwrite<float[]>(block_count_ * block_ + 16);
    float* const blocks = memory.get() + (-reinterpret_cast<uintptr_t>(memory.get()) / sizeof(float)) % 16;
    for (Sum& sum : sums_) {
      const auto [first, last] = sum.spread.Reach(begin, end);
      sum.parts[task] = {first, std::vector<double>(last - first)};
    }
    const int64_t length = block_count_ > 0 ? block_ : end - begin;
    for (int64_t at = begin; at < end; at += length) {
      const int64_t count = std::min(length, end - at);
      const auto memory_of = [&](int value) {
        const Array& array = arrays_[value];
        return array.whole ? array.whole + at : blocks + array.block * block_;
      };
      for (int i = 0; i < formula_.input_count; ++i) {
        const std::optional<Spread>& spread = arrays_[i].spread;
        if (!spread || (at > begin && spread->RepeatsEvery(block_))) continue;
        inputs_[i].is_bool ? FillBlock(*spread, static_cast<const uint8_t*>(inputs_[i].data), at, count, memory_of(i))
                           : FillBlock(*spread, static_cast<const float*>(inputs_[i].data), at, count, memory_of(i));
      }
      machine.Run(count, memory_of);
      const int64_t number = (at - begin) / block_ % kBlocksInFloats;
      for (Sum& sum : sums_) {
        auto& [first, totals] = sum.parts[task];
        if (!sum.spread.RepeatsEvery(block_)) {
          AddBlock(sum.spread, memory_of(sum.value), at, count, totals.data(), first);
          continue;
        }
        float* const running = blocks + sum.running_block * block_;
        if (number == 0) std::fill_n(running, block_, 0);
        AddElements(memory_of(sum.value), count, running);
        if (number + 1 == kBlocksInFloats || at + count == end)
          AddBlock(sum.spread, running, at, block_, totals.data(), first);
      }
    }
  }

  static void Finish(const Sum& sum) {
    std::vector<double> totals(sum.spread.count());
    for (const auto& [first, part] : sum.parts)
      std::transform(part.begin(), part.end(), totals.begin() + first, totals.begin() + first, std::plus<>());
    std::ranges::transform(totals, sum.result, [&](double total) { return static_cast<float>(total / sum.divisor); });
  }

  const LoopFormula& formula_;
  std::span<const LoopInput> inputs_;
  Shape shape_;
  int64_t count_;
  std::vector<Array> arrays_;  // By value.
  std::vector<double> scalars_;
  std::vector<Sum> sums_;
  std::vector<StripMachine::Operation> operations_;
  int64_t block_ = kBlock;
  int block_count_ = 0;
};

}  // namespace

Ints LoopFormula::Encoded() const {
  Ints numbers = {input_count, std::ssize(operations)};
  for (const auto& [op, operands] : operations)
    numbers.insert(numbers.end(), {static_cast<int64_t>(op), operands[0], operands[1], operands[2]});
  for (const auto& [value, axes, keeps_axes, is_mean] : results)
    numbers.insert(numbers.end(), {value, axes, int64_t{keeps_axes}, int64_t{is_mean}});
  return numbers;
}

LoopFormula LoopFormula::Decoded(const Ints& numbers) {
  const auto number = [&](size_t at) { return static_cast<int>(numbers.at(at)); };
  LoopFormula formula{number(0)};
  for (size_t at = 2; at < numbers.size(); at += 4) {
    if (std::ssize(formula.operations) < numbers[1]) {
      formula.operations.push_back({static_cast<Op>(number(at)), {number(at + 1), number(at + 2), number(at + 3)}});
    } else {
      formula.results.push_back({number(at), numbers.at(at + 1), number(at + 2) != 0, number(at + 3) != 0});
    }
  }
  return formula;
}

void RunBroadcastLoop(const LoopFormula& formula, std::span<const LoopInput> inputs,
                      absl::FunctionRef<float*(size_t, const Shape&)> allocate, ParallelFor parallel_for) {
  BroadcastLoop(formula, inputs).Run(allocate, parallel_for);
}

}  // namespace onnx_resume
