#pragma once

#include <array>
#include <vector>

#include "optimizers/kernel/array_ops.h"

namespace onnx_resume {

// Runs a list of elementwise operations on one strip of a few vectors after another. The latest result stays in the
// processor's registers, so a chain of operations costs little more than if it had been compiled as one formula.
class StripMachine {
 public:
  struct Place {
    enum class Kind : uint8_t { kNone, kScalar, kArray, kTemporary };
    Kind kind = Kind::kNone;
    int index = 0;

    bool operator==(const Place&) const = default;
  };
  struct Operation {
    Op op;
    Place result;
    std::array<Place, 3> inputs;
  };

  // Scalars are read now. The operations must outlive the machine.
  StripMachine(const std::vector<Operation>& operations, int temporaries, const std::vector<double>& scalars);

  // `array_at` gives the first element to work on of the array with that index.
  void Run(int64_t count, absl::FunctionRef<float*(int)> array_at);

 private:
  enum class Code : uint8_t {
    kLoad,
    kStore,
    kAdd,
    kSub,
    kSubFrom,
    kMul,
    kDiv,
    kDivInto,
    kMax,
    kMin,
    kNeg,
    kAbs,
    kSqrt,
    kExp,
    kTanh,
    kErf,
    kFloor,
    kLess,
    kLessOrEqual,
    kEqual,
    kSelect,  // The step after it names what a 0 selects.
    kOther,   // Any other operation, from memory to memory. The steps after it name its inputs.
    kOperand,
  };
  struct Step {
    Code code;
    Place place;
    Op op = Op::kIdentity;
    float* memory = nullptr;
    int64_t moves = 0;  // All ones for an array, and 0 for what has only one strip.
  };

  void Translate(Operation operation, const std::vector<double>& scalars);
  void DropDeadStores();
  void RunStrips(int64_t count);
  [[gnu::noinline]] void RunOther(const Step* step, int64_t offset) const;

  int64_t strip_;
  std::vector<Step> steps_;
  Place held_;
  std::vector<const float*> arrays_;
  std::vector<float> memory_;
  float* spare_ = nullptr;  // A strip for each step, for the elements after the last whole strip.
};

}  // namespace onnx_resume
