// Checks for the values in a batch that its source would reject, and that ONNX's operators take without a word.
#pragma once

#include "onnx_ext/run/network.h"

namespace onnx_resume {

// The check's message is "the array 'y' ", and then `fault`. `holds` is a bool scalar.
void AddBatchCheck(Value holds, std::string_view fault, Network& network, Run& run);

// Refuses a batch if any element of `is_bad` is true.
void RefuseBatchIf(Value is_bad, std::string_view fault, Network& network, Run& run);

struct IndexRange {
  std::string_view noun;  // Such as "an id".
  Dim count;
  bool counts_from_end = false;
  std::optional<int64_t> ignored = {};
};
// A bool scalar.
Value NoneOf(Value flags);
// Whether it has an array's values, and not the result of a search or a comparison.
bool IsGivenDirectly(Value value, const Values& arrays);
Value IsOutOfRange(Value indices, const IndexRange& range);
std::string FaultOf(const IndexRange& range);
// Indices that no array gives directly, such as positions, get no check.
void RequireInRange(Value indices, const IndexRange& range, Network& network, Run& run);

// Call it last, when the network has its loss and the run its optimizers. It adds the checks for a NaN that a maximum
// would pass over, and gives each batch check its name.
void CompleteBatchChecks(Network& network, Run& run);

}  // namespace onnx_resume
