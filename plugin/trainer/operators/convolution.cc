// Convolutions and their gradients on oneDNN. Images have their channels last.
#include <algorithm>
#include <array>

#include "plugin/trainer/operators/onednn.h"
#include "plugin/trainer/operators/sliding_window.h"

namespace onnx_resume {
namespace {

// oneDNN lists the channels second, wherever they lie.
Shape ChannelsSecond(Shape last) {
  std::rotate(last.begin() + 1, last.end() - 1, last.end());
  return last;
}

Layout ImageLayout(const Shape& last) { return Strided(ChannelsSecond(last), ChannelsSecond(RowMajorStrides(last))); }

enum class Direction : uint8_t { kForward, kInputGradient, kKernelGradient };

// The inputs are (x, kernel, perhaps bias), (gradient, kernel, x's shape with channels first) or (x, gradient).
class Convolution {
 public:
  Convolution(Direction direction, AttributeReader attribute)
      : direction_(direction), window_(attribute), groups_(attribute("groups").at(0)) {}

  void operator()(OperatorCall& call) {
    const std::vector<OperatorCall::Input>& in = call.inputs;
    const bool to_input = direction_ == Direction::kInputGradient;
    const bool to_kernel = direction_ == Direction::kKernelGradient;
    Shape x = to_input ? Shape(in.at(2).integers().begin(), in[2].integers().end()) : in.at(0).shape;
    if (to_input) std::rotate(x.begin() + 1, x.begin() + 2, x.end());
    Shape kernel = in.at(1).shape;
    if (to_kernel) kernel = {kernel.back(), x.back() / groups_};
    if (to_kernel) kernel.insert(kernel.end(), window_.size.begin(), window_.size.end());
    const Shape y = to_input ? in[0].shape : to_kernel ? in[1].shape : window_.ShapeOfResult(x, kernel.at(0));
    const Shape& shape = to_input ? x : to_kernel ? kernel : y;
    float* const result = call.Output(0, shape);
    if (ElementCount(y) == 0) return static_cast<void>(std::fill_n(result, ElementCount(shape), 0));

    if (groups_ > 1) kernel.insert(kernel.begin() + 1, std::exchange(kernel[0], groups_) / groups_);
    OnThreads(call, call.threads, [&](const dnnl::stream& stream) {
      const Layouts given = {ImageLayout(x), RowMajor(kernel),
                             !to_input && in.size() > 2 ? RowMajor(in[2].shape) : Layout(), ImageLayout(y)};
      const std::vector<Pass::Operand> operands = OperandsOf(given, in, result);
      if (!pass_ || shapes_ != std::array{x, kernel, y}) pass_.emplace(Fastest(given), operands);
      shapes_ = {x, kernel, y};
      pass_->Run(operands, stream, call);
    });
  }

 private:
  struct Layouts {
    Layout x;
    Layout kernel;
    Layout bias;
    Layout y;
  };

  std::vector<Pass::Operand> OperandsOf(const Layouts& layouts, const std::vector<OperatorCall::Input>& in,
                                        float* result) const {
    const auto& [x, kernel, bias, y] = layouts;
    if (direction_ == Direction::kInputGradient)
      return {{DNNL_ARG_DIFF_DST, y, in[0].floats()},
              {DNNL_ARG_WEIGHTS, kernel, in[1].floats()},
              {DNNL_ARG_DIFF_SRC, x, result}};
    if (direction_ == Direction::kKernelGradient)
      return {{DNNL_ARG_SRC, x, in[0].floats()},
              {DNNL_ARG_DIFF_DST, y, in[1].floats()},
              {DNNL_ARG_DIFF_WEIGHTS, kernel, result}};
    std::vector<Pass::Operand> operands = {
        {DNNL_ARG_SRC, x, in[0].floats()}, {DNNL_ARG_WEIGHTS, kernel, in[1].floats()}, {DNNL_ARG_DST, y, result}};
    if (in.size() > 2) operands.insert(operands.begin(), {DNNL_ARG_BIAS, bias, in[2].floats()});
    return operands;
  }

  // The images stay as they are, unless oneDNN has compiled kernels only for another layout.
  dnnl::primitive_desc Fastest(Layouts layouts) const {
    const auto is_compiled = [](const dnnl::primitive_desc& description) {
      const std::string_view name = description.impl_info_str();
      return !name.starts_with("ref") && name.find("gemm:") == std::string_view::npos;
    };
    layouts.kernel = AnyLayout(layouts.kernel.get_dims());
    dnnl::primitive_desc in_place = Describe(layouts);
    if (is_compiled(in_place)) return in_place;
    layouts.x = AnyLayout(layouts.x.get_dims());
    layouts.y = AnyLayout(layouts.y.get_dims());
    return Describe(layouts);
  }

  dnnl::primitive_desc Describe(const Layouts& layouts) const {
    constexpr auto kDirect = dnnl::algorithm::convolution_direct;
    const auto& [x, kernel, bias, y] = layouts;
    const auto& [size, strides, dilations, before, after] = window_;
    Ints gaps = dilations;
    for (int64_t& gap : gaps) --gap;
    const dnnl::convolution_forward::primitive_desc forward(Processor(), dnnl::prop_kind::forward_training, kDirect, x,
                                                            kernel, bias, y, strides, gaps, before, after,
                                                            NewAttributes());
    if (direction_ == Direction::kForward) return forward;
    if (direction_ == Direction::kInputGradient) {
      return dnnl::convolution_backward_data::primitive_desc(Processor(), kDirect, x, kernel, y, strides, gaps, before,
                                                             after, forward, NewAttributes());
    }
    return dnnl::convolution_backward_weights::primitive_desc(Processor(), kDirect, x, kernel, y, strides, gaps, before,
                                                              after, forward, NewAttributes());
  }

  Direction direction_;
  SlidingWindow window_;
  int64_t groups_;
  std::array<Shape, 3> shapes_;
  std::optional<Pass> pass_;
};

}  // namespace

Operator NewConvolution(AttributeReader attribute) { return Convolution(Direction::kForward, attribute); }

Operator NewConvolutionInputGradient(AttributeReader attribute) {
  return Convolution(Direction::kInputGradient, attribute);
}

Operator NewConvolutionKernelGradient(AttributeReader attribute) {
  return Convolution(Direction::kKernelGradient, attribute);
}

}  // namespace onnx_resume
