// A row of a dialect's table: one of its own optimizers, schedules or steps, in our terms. The row is read both ways.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "converters/config/config.h"
#include "optimizers/spec.h"

namespace onnx_resume {

// Lost in float32 beside any root that matters. It stands for 0 where a class would replace 0 by its default.
inline constexpr double kNegligibleEpsilon = 1e-30;

// Between PyTorch and the others, in either direction.
inline constexpr const char* kAdafactorCaveat =
    "adafactor: torch uses its first epsilon as a floor, and scales by the weight before its decay";

// A keyword argument. A flag may stand for a text of two choices, and then means the second.
struct Argument {
  enum Trait : uint8_t {
    kOffAtZero = 1,  // The Spec does not hold a 0.
    kOffUnlessPositive = 2,
    kOptional = 4,  // What is absent or null on one side is absent on the other.
    kWhole = 8,     // The class wants an integer, where we have a hyperparameter.
  };
  static constexpr std::string_view kRate = "learning_rate";

  std::string_view theirs;  // Such as "eps" or "betas[0]".
  std::string_view ours;    // A setting; kRate for the rate that a schedule starts from; or "" if the dialect reads it.
  Json fallback = {};       // The class's default. Null if it has none.
  int traits = 0;
};

// The same mathematics in other numbers, such as a least rate in place of a share of the rate.
struct Restatement {
  void (*to_class)(Spec& spec, double& rate) = nullptr;
  void (*from_class)(Spec& spec, double& rate) = nullptr;
};

struct StockClass {
  std::string_view name;
  Spec fixed;  // Our kind, and the settings that the class has no argument for. Others are at their defaults.
  std::vector<Argument> arguments = {};
  std::map<std::string, std::string> slots = {};  // Ours to theirs.
  Restatement restatement = {};
  // For a setting that the class cannot express, how it then trains differently. "$0" is the dialect.
  std::map<std::string, std::string> caveats = {};

  // Arguments that the row does not map stay unread in `config`.
  Spec Read(Config& config, double* rate = nullptr) const;
  // The keyword arguments that come closest. `rate` may change, as when the class can only lower it.
  Json Write(Spec spec, double* rate = nullptr) const;
  // The settings that Write loses, each with the value that the class has in its place, if any.
  std::vector<std::pair<std::string, std::optional<Setting>>> Unexpressed(Spec spec) const;
  // How many those are. Nothing for another kind, or for a schedule or step that differs in a way without a caveat.
  std::optional<size_t> DistanceTo(const Spec& spec) const;

  const Argument* FindArgument(std::string_view theirs) const;
  Json Defaults() const;
};

// The first of the usable rows that lose least of the Spec. Null if there is none.
template <typename Row, typename Usable = bool (*)(const Row&)>
const Row* ClosestClass(
    const std::vector<Row>& rows, const Spec& spec, Usable usable = [](const Row&) { return true; }) {
  const Row* closest = nullptr;
  for (size_t least = SIZE_MAX; const Row& row : rows) {
    if (const size_t distance = row.DistanceTo(spec).value_or(SIZE_MAX); distance < least && usable(row)) {
      closest = &row;
      least = distance;
    }
  }
  return closest;
}

// Restatements that several dialects have.
// Under Adagrad's root, epsilon is the same as a larger start.
void MoveEpsilonIntoAccumulator(Spec& spec, double& rate);
// Whether XLA compiles the step is not a matter of the config. A caller that knows compares with UnderXla.
void LeaveRoundingToCompiler(Spec& spec, double& rate);
// The values of a piecewise schedule, as one list that begins with the rate.
void PrependRate(Spec& spec, double& rate);
void TakeRateFromValues(Spec& spec, double& rate);
// Our value changes after the step at a boundary, and theirs at a milestone.
void BoundariesToMilestones(Spec& spec);

}  // namespace onnx_resume
