#include "plugin/trainer/operators/onednn.h"

#include <absl/strings/str_join.h>

#include <oneapi/dnnl/dnnl_threadpool.hpp>

#include "base/refusal.h"

namespace onnx_resume {
namespace {

thread_local bool is_in_task = false;

class CallersThreads final : public dnnl::threadpool_interop::threadpool_iface {
 public:
  CallersThreads(OperatorCall& call, int threads) : call_(call), threads_(threads) {}

  int get_num_threads() const override { return threads_; }
  bool get_in_parallel() const override { return is_in_task; }
  uint64_t get_flags() const override { return 0; }
  void wait() override {}
  void parallel_for(int count, const std::function<void(int, int)>& task) override {
    for (int index = 0; threads_ == 1 && index < count; ++index) task(index, count);
    call_.ParallelFor(threads_ == 1 ? 0 : count, [&](int64_t index) {
      const bool was_in_task = std::exchange(is_in_task, true);
      task(static_cast<int>(index), count);
      is_in_task = was_in_task;
    });
  }

 private:
  OperatorCall& call_;
  int threads_;
};

}  // namespace

const dnnl::engine& Processor() {
  static const auto* engine = new dnnl::engine(dnnl::engine::kind::cpu, 0);
  return *engine;
}

dnnl::primitive_attr NewAttributes() {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  // The environment could otherwise lower the precision.
  attributes.set_fpmath_mode(dnnl::fpmath_mode::strict);
  return attributes;
}

void OnThreads(OperatorCall& call, int threads, absl::FunctionRef<void(const dnnl::stream&)> work) {
  CallersThreads pool(call, threads);
  try {
    dnnl_threadpool_interop_set_max_concurrency(threads);
    work(dnnl::threadpool_interop::make_stream(Processor(), &pool));
  } catch (const dnnl::error& error) {
    if (error.status == dnnl_out_of_memory) throw std::bad_alloc();
    std::vector<std::string> shapes;
    for (const OperatorCall::Input& input : call.inputs) shapes.push_back(ShapeText(input.shape));
    Refuse(Invalid("the shapes ", absl::StrJoin(shapes, " and "), " do not fit each other (", error.what(), ")"));
  }
}

Pass::Pass(const dnnl::primitive_desc& description, const std::vector<Operand>& operands)
    : primitive_(description), scratch_(description.scratchpad_desc()) {
  for (const Operand& operand : operands) {
    Place& place = places_.emplace_back(description.query_md(dnnl::query::exec_arg_md, operand.role));
    if (operand.layout == place.chosen) continue;
    const bool is_result = places_.size() == operands.size();
    place.copy = dnnl::reorder(dnnl::reorder::primitive_desc(Processor(), is_result ? place.chosen : operand.layout,
                                                             Processor(), is_result ? operand.layout : place.chosen));
  }
}

void Pass::Run(const std::vector<Operand>& operands, const dnnl::stream& stream, OperatorCall& call) const {
  std::unordered_map<int, dnnl::memory> memory = {
      {DNNL_ARG_SCRATCHPAD, {scratch_, Processor(), call.Scratch(scratch_.get_size())}}};
  dnnl::memory given;
  for (size_t i = 0; i < operands.size(); ++i) {
    const Place& place = places_[i];
    given = {operands[i].layout, Processor(), operands[i].data};
    dnnl::memory& own = memory[operands[i].role] =
        place.copy ? dnnl::memory(place.chosen, Processor(), call.Scratch(place.chosen.get_size())) : given;
    if (place.copy && i + 1 < operands.size()) place.copy.execute(stream, given, own);
  }
  primitive_.execute(stream, memory);
  if (places_.back().copy) places_.back().copy.execute(stream, memory[operands.back().role], given);
}

}  // namespace onnx_resume
