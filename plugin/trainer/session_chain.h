#pragma once

#include "onnx_ext/lower/segments.h"
#include "plugin/trainer/session.h"

namespace onnx_resume {

// The segments of a model on the CPU, as one session.
class SessionChain {
 public:
  // Each segment has threads of its own, which wait while another runs.
  static size_t MostSegments(int threads);

  SessionChain(Segments segments, int threads);

  // As Session::Run.
  std::vector<Tensor> Run(std::span<const Tensor> inputs);

 private:
  // Values are numbered: first the inputs, and then the segments' outputs in order.
  struct Link {
    std::unique_ptr<Session> session;
    std::vector<size_t> reads;
    std::vector<size_t> frees = {};  // No later link reads these.
  };

  std::vector<Link> links_;
  std::vector<size_t> outputs_;
  std::vector<Session::Held> values_;
};

}  // namespace onnx_resume
