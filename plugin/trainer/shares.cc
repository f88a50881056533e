#include "plugin/trainer/shares.h"

#include <algorithm>
#include <numeric>

#include "base/refusal.h"

namespace onnx_resume {
namespace {

// With `is_shifted`, no token predicts the first label of a row.
double LabelsIn(const Tensor& labels, bool is_shifted) {
  constexpr int64_t kIgnored = -100;
  const int64_t length = labels.shape().empty() ? 1 : labels.shape().back();
  double count = 0;
  for (int64_t at = 0; const int64_t label : labels.ToInts())
    count += (at++ % length > 0 || !is_shifted) && label != kIgnored;
  return count;
}

}  // namespace

std::vector<double> SharesOf(const Source& source, const std::vector<ValueInfo>& inputs,
                             const std::vector<std::vector<Tensor>>& batches) {
  const std::string kind = TextMember(source.loop, "accumulation");
  std::vector<double> shares(batches.size(), 1);
  if (kind == "sum" || batches.size() == 1) return shares;
  if (!kind.empty()) {
    const auto labels = std::ranges::find(inputs, "labels", &ValueInfo::name);
    if (!kind.ends_with("labels") || labels == inputs.end()) {
      Refuse(Invalid("the run does not say how the Trainer adds up the batches of an update. Give each one's share: ",
                     "its part of all the labels, for a language model."));
    }
    for (size_t i = 0; i < batches.size(); ++i)
      shares[i] = LabelsIn(batches[i][labels - inputs.begin()], kind == "shifted_labels");
  }
  const double total = std::reduce(shares.begin(), shares.end());
  if (total == 0) Refuse(Invalid("every label of the update is -100, so it has no loss."));
  for (double& share : shares) share /= total;
  return shares;
}

}  // namespace onnx_resume
