#include "converters/torch/optimizer/library_schedule.h"

#include <cmath>

#include "base/refusal.h"
#include "optimizers/schedules.h"

namespace onnx_resume::torch {

bool IsAt(const Scheduled& rate, int64_t position, double stored) {
  return std::abs(ValueAt(rate, position) - stored) <= 2e-5 * std::abs(stored) + 2e-7 * std::abs(rate.base);
}

bool AreAt(const std::vector<Scheduled>& rates, int64_t position, const Json& groups) {
  for (size_t i = 0; i < rates.size(); ++i) {
    if (!IsAt(rates[i], position, groups.at(i).at("lr"))) return false;
  }
  return true;
}

void RefuseOtherRate(const std::vector<Scheduled>& rates, int64_t position, const Json& groups) {
  size_t i = 0;
  while (i + 1 < rates.size() && IsAt(rates[i], position, groups.at(i).at("lr"))) ++i;
  Refuse(Unsupported("at its step ", position, " it gives the learning rate ", ValueAt(rates.at(i), position),
                     ", but the checkpoint has ", groups.at(i).at("lr").get<double>(), "."));
}

OpenQuestion QuestionOnEpochLength() {
  return {.text = "The schedule counts epochs. How many updates has one?",
          .option = "steps-per-epoch",
          .values = {"N"},
          .leaves_state_unread = true};
}

}  // namespace onnx_resume::torch
