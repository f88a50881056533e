// An LSTM over a sequence, and its gradient. Each thread takes some rows of the batch through all steps.
#include <algorithm>
#include <array>

#include "base/refusal.h"
#include "optimizers/kernel/vector_math.h"
#include "plugin/trainer/operators/onednn.h"

namespace onnx_resume {
namespace {

// Products with one matrix, which oneDNN rearranges once.
class RepeatedProduct {
 public:
  RepeatedProduct(int64_t rows, const Layout& layout, float* matrix, const dnnl::stream& stream) : stream_(stream) {
    const Shape shape = layout.get_dims();
    const dnnl::matmul::primitive_desc description(Processor(), RowMajor({rows, shape[0]}), AnyLayout(shape),
                                                   RowMajor({rows, shape[1]}), NewAttributes());
    product_ = dnnl::matmul(description);
    memory_ = {{DNNL_ARG_SRC, {description.src_desc(), Processor(), nullptr}},
               {DNNL_ARG_WEIGHTS, {description.weights_desc(), Processor()}},
               {DNNL_ARG_DST, {description.dst_desc(), Processor(), nullptr}},
               {DNNL_ARG_SCRATCHPAD, {description.scratchpad_desc(), Processor()}}};
    dnnl::memory given(layout, Processor(), matrix);
    dnnl::reorder(given, memory_[DNNL_ARG_WEIGHTS]).execute(stream, given, memory_[DNNL_ARG_WEIGHTS]);
  }

  void operator()(float* rows, float* result) {
    memory_[DNNL_ARG_SRC].set_data_handle(rows);
    memory_[DNNL_ARG_DST].set_data_handle(result);
    product_.execute(stream_, memory_);
  }

 private:
  const dnnl::stream& stream_;
  dnnl::matmul product_;
  std::unordered_map<int, dnnl::memory> memory_;
};

// The first inputs of both directions are [steps, batch, 4 units], the matrix [units, 4 units], and two [batch, units].
// The first outputs are those two after all steps.
class Lstm {
 public:
  Lstm(bool is_gradient, AttributeReader attribute)
      : is_gradient_(is_gradient),
        order_(attribute("gates")),
        is_reversed_((attribute("reverse").at(0) != 0) != is_gradient) {}

  void operator()(OperatorCall& call) {
    const Shape& wide = call.inputs.at(0).shape;
    const int64_t batch = wide.at(1);
    units_ = call.inputs.at(1).shape.at(0);
    const Shape narrow = {wide[0], batch, units_};
    in_.clear();
    out_.clear();
    for (const OperatorCall::Input& input : call.inputs) {
      if (in_.size() > 1 && input.shape != (in_.size() < 4 ? Shape{batch, units_}
                                            : is_gradient_ ? narrow
                                                           : Shape{wide[2]}))
        Refuse(Invalid("an LSTM's input ", ShapeText(wide), " does not fit its state ", ShapeText(input.shape)));
      in_.push_back(input.floats());
    }
    for (size_t i = 0; i < 2; ++i)
      std::copy_n(in_[2 + i], batch * units_, out_.emplace_back(call.Output(i, {batch, units_})));
    while (!is_gradient_ && out_.size() < 5) out_.push_back(call.Output(out_.size(), narrow));
    out_.push_back(call.Output(out_.size(), wide));

    constexpr int64_t kLeastRows = 4;
    const int64_t tasks = std::min<int64_t>((batch + kLeastRows - 1) / kLeastRows, call.threads);
    call.ParallelFor(tasks, [&](int64_t task) {
      OnThreads(call, 1, [&](const dnnl::stream& stream) {
        RunRows(wide[0], batch, batch * task / tasks, batch * (task + 1) / tasks, stream);
      });
    });
  }

 private:
  void RunRows(int64_t steps, int64_t batch, int64_t begin, int64_t end, const dnnl::stream& stream) const {
    const int64_t width = 4 * units_;
    RepeatedProduct product(
        end - begin, is_gradient_ ? Strided({width, units_}, {1, width}) : RowMajor({units_, width}), in_[1], stream);
    float* const hidden = out_[0] + begin * units_;
    for (int64_t done = 0; done < steps; ++done) {
      const int64_t first = (is_reversed_ ? steps - 1 - done : done) * batch;
      float* const gates = out_.back() + (first + begin) * width;
      if (!is_gradient_) product(hidden, gates);
      for (int64_t row = begin; row < end; ++row) is_gradient_ ? Backward(row, first + row) : Forward(row, first + row);
      if (is_gradient_) product(gates, hidden);
    }
  }

  // The input, forget, candidate and output gates.
  std::array<float*, 4> GatesAt(float* all, int64_t place) const {
    const auto gate = [&](size_t index) { return all + (4 * place + order_[index]) * units_; };
    return {gate(0), gate(1), gate(2), gate(3)};
  }

  // The other input is the bias.
  void Forward(int64_t row, int64_t place) const {
    const std::array projected = GatesAt(in_[0], place);
    const std::array biases = GatesAt(in_[4], 0);
    const std::array gates = GatesAt(out_[5], place);
    float* const hidden = out_[0] + row * units_;
    float* const cell = out_[1] + row * units_;
    std::copy_n(hidden, units_, out_[3] + place * units_);
    std::copy_n(cell, units_, out_[4] + place * units_);
    ForEachVector(units_, [&]<typename V>(V, auto load, auto store) {
      using Math = VectorMath<V>;
      typename Math::Vector i, f, g, o, c;  // NOLINT(readability-isolate-declaration)
      const auto activate = [&](auto& gate, size_t index) {
        load(gate, gates[index]);
        load(c, biases[index]);
        gate += c;
        load(c, projected[index]);
        index == 2 ? Math::Tanh(gate += c) : Math::Sigmoid(gate += c);
        store(gates[index], gate);
      };
      activate(i, 0);
      activate(f, 1);
      activate(g, 2);
      activate(o, 3);
      load(c, cell);
      store(cell, c = f * c + i * g);
      Math::Tanh(c);
      store(hidden, c *= o);
    });
    std::copy_n(hidden, units_, out_[2] + place * units_);
  }

  // The other inputs are the gradient of each step's h, and the c that entered each step.
  void Backward(int64_t row, int64_t place) const {
    const std::array gates = GatesAt(in_[0], place);
    const std::array gradients = GatesAt(out_[2], place);
    float* const of_cell = out_[1] + row * units_;
    ForEachVector(units_, [&]<typename V>(V, auto load, auto store) {
      using Math = VectorMath<V>;
      typename Math::Vector i, f, g, o, before, dh, dc;  // NOLINT(readability-isolate-declaration)
      load(i, gates[0]);
      load(f, gates[1]);
      load(g, gates[2]);
      load(o, gates[3]);
      load(before, in_[5] + place * units_);
      load(dh, in_[4] + place * units_);
      load(dc, out_[0] + row * units_);
      dh += dc;
      load(dc, of_cell);
      typename Math::Vector shown = f * before + i * g;
      Math::Tanh(shown);
      dc += dh * o * (1 - shown * shown);
      store(gradients[0], dc * g * i * (1 - i));
      store(gradients[1], dc * before * f * (1 - f));
      store(gradients[2], dc * i * (1 - g * g));
      store(gradients[3], dh * shown * o * (1 - o));
      store(of_cell, dc * f);
    });
  }

  bool is_gradient_;
  Ints order_;
  bool is_reversed_;
  int64_t units_ = 0;
  std::vector<float*> in_;
  std::vector<float*> out_;
};

}  // namespace

Operator NewLstm(AttributeReader attribute) { return Lstm(false, attribute); }
Operator NewLstmGradient(AttributeReader attribute) { return Lstm(true, attribute); }

}  // namespace onnx_resume
