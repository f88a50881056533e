#pragma once

#include <vector>

#include "optimizers/kernel/strip_machine.h"
#include "optimizers/program.h"

namespace onnx_resume {

// Where the values of a program are while a kernel runs, by instruction.
struct Storage {
  std::vector<double> scalars;
  std::vector<float*> arrays;  // Inputs, and results that are not elementwise.
};

// Whether a loop computes the instruction afresh, strip by strip, so that it never exists in full.
bool IsFused(const Program::Instruction& instruction);

// The fused instructions that `roots` need, in program order.
std::vector<int> FusedAncestors(const Program& program, const std::vector<int>& roots);

// Elementwise instructions of one size that run together strip by strip.
// However long the formula, each tensor passes through memory once.
class FusedLoop {
 public:
  struct Store {
    int value;
    int destination;  // An index of Storage::arrays, which may be an input that the loop also reads.
  };

  FusedLoop(const Program& program, const std::vector<Store>& stores);
  // Stores nothing; Run returns the sum of `value`.
  static FusedLoop Summing(const Program& program, int value);

  int64_t size() const { return size_; }
  double Run(const Storage& storage, int64_t begin, int64_t end) const;

 private:
  using Place = StripMachine::Place;
  using Operation = StripMachine::Operation;

  FusedLoop() = default;
  // Appends the operations that compute the stores. A destination of -1 is the array that is summed.
  void Compile(const Program& program, const std::vector<Store>& stores);

  std::vector<Operation> operations_;
  bool sums_ = false;
  int registers_ = 0;
  int64_t size_ = 0;
};

}  // namespace onnx_resume
