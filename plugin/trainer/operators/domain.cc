// Registers the operators with our own ONNX Runtime.
#include <mutex>

#include "base/refusal.h"
#include "onnx_ext/model.h"
#include "plugin/trainer/operators/operators.h"
#include "plugin/trainer/runtime.h"

namespace onnx_resume {
namespace {

Runtime& Own() { return Runtime::At({}); }

class RuntimeCall final : public OperatorCall {
 public:
  RuntimeCall(OrtKernelContext* context, OrtAllocator* allocator) : context_(context), allocator_(allocator) {
    size_t count = 0;
    runtime_.Check(api_.KernelContext_GetInputCount(context, &count));
    for (size_t i = 0; i < count; ++i) {
      const OrtValue* value = nullptr;
      runtime_.Check(api_.KernelContext_GetInput(context, i, &value));
      ONNXTensorElementDataType type = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
      const int64_t* extents = nullptr;
      size_t rank = 0;
      void* data = nullptr;
      runtime_.Check(api_.GetTensorElementTypeAndShapeDataReference(value, &type, &extents, &rank));
      runtime_.Check(api_.GetTensorMutableData(const_cast<OrtValue*>(value), &data));
      inputs.push_back({data, DTypeFromOnnx(type), Shape(extents, extents + rank)});
    }
  }
  RuntimeCall(const RuntimeCall&) = delete;
  ~RuntimeCall() override {
    for (void* memory : scratch_) allocator_->Free(allocator_, memory);
  }

  float* Output(size_t index, const Shape& shape) override {
    OrtValue* value = nullptr;
    void* data = nullptr;
    runtime_.Check(api_.KernelContext_GetOutput(context_, index, shape.data(), shape.size(), &value));
    runtime_.Check(api_.GetTensorMutableData(value, &data));
    return static_cast<float*>(data);
  }

  void* Scratch(size_t bytes) override {
    void*& memory = scratch_.emplace_back();
    runtime_.Check(api_.AllocatorAlloc(allocator_, std::max<size_t>(bytes, 1), &memory));
    return memory;
  }

  void ParallelFor(int64_t count, absl::FunctionRef<void(int64_t)> task) override {
    for (int64_t i = 0; i < count && (count == 1 || threads == 1); ++i) task(i);
    if (count <= 1 || threads == 1) return;
    // An exception must not leave one of the runtime's threads.
    std::mutex mutex;
    std::exception_ptr failure;
    auto guarded = [&](size_t index) {
      try {
        task(static_cast<int64_t>(index));
      } catch (...) {
        const std::scoped_lock lock(mutex);
        failure = std::current_exception();
      }
    };
    const auto call = [](void* work, size_t index) { (*static_cast<decltype(guarded)*>(work))(index); };
    runtime_.Check(api_.KernelContext_ParallelFor(context_, call, count, 0, &guarded));
    if (failure) std::rethrow_exception(failure);
  }

 private:
  Runtime& runtime_ = Own();
  const OrtApi& api_ = runtime_.api();
  OrtKernelContext* context_;
  OrtAllocator* allocator_;
  std::vector<void*> scratch_;
};

OrtStatus* StatusOf(absl::FunctionRef<void()> work) {
  const absl::Status status = Catching(work);
  return status.ok() ? nullptr : Own().api().CreateStatus(ORT_FAIL, std::string(status.message()).c_str());
}

struct NodeKernel {
  Operator compute;
  std::shared_ptr<OrtAllocator> allocator;
  int threads;
};

struct Registration : OrtCustomOp {
  Registration(const char* own_name, Operator (*own_create)(AttributeReader), int own_threads)
      : OrtCustomOp{}, name(own_name), create(own_create), threads(own_threads) {
    using Op = const OrtCustomOp*;
    version = ORT_API_VERSION;
    GetName = [](Op op) { return static_cast<const Registration*>(op)->name; };
    GetExecutionProviderType = [](Op) -> const char* { return nullptr; };
    GetInputTypeCount = GetOutputTypeCount = [](Op) { return size_t{1}; };
    GetInputType = [](Op, size_t) { return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED; };
    GetOutputType = [](Op, size_t) { return ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT; };
    GetInputCharacteristic = GetOutputCharacteristic = [](Op, size_t) { return INPUT_OUTPUT_VARIADIC; };
    GetInputMemoryType = [](Op, size_t) { return OrtMemTypeDefault; };
    GetVariadicInputMinArity = GetVariadicOutputMinArity = GetVariadicOutputHomogeneity = [](Op) { return 1; };
    GetStartVersion = GetEndVersion = [](Op) { return 1; };
    GetVariadicInputHomogeneity = [](Op) { return 0; };
    CreateKernelV2 = [](Op op, const OrtApi*, const OrtKernelInfo* info, void** kernel) {
      return StatusOf([&] { *kernel = new NodeKernel(static_cast<const Registration*>(op)->KernelFor(info)); });
    };
    KernelComputeV2 = [](void* kernel, OrtKernelContext* context) {
      return StatusOf([&] {
        const NodeKernel& own = *static_cast<NodeKernel*>(kernel);
        RuntimeCall call(context, own.allocator.get());
        call.threads = own.threads;
        own.compute(call);
      });
    };
    KernelDestroy = [](void* kernel) { delete static_cast<NodeKernel*>(kernel); };
  }

  NodeKernel KernelFor(const OrtKernelInfo* info) const {
    const OrtApi& api = Own().api();
    const auto attribute = [&](const char* key) {
      size_t count = 0;
      Own().Check(api.KernelInfoGetAttributeArray_int64(info, key, nullptr, &count));
      Ints numbers(count);
      Own().Check(api.KernelInfoGetAttributeArray_int64(info, key, numbers.data(), &count));
      return numbers;
    };
    return {create(attribute), Own().Make(api.ReleaseAllocator, api.KernelInfoGetAllocator, info, OrtMemTypeDefault),
            threads};
  }

  const char* name;
  Operator (*create)(AttributeReader);
  int threads;
};

}  // namespace

std::shared_ptr<OrtCustomOpDomain> NewKernelDomain(int threads) {
  struct Domain {
    std::vector<Registration> operators;
    std::shared_ptr<OrtCustomOpDomain> domain;
  };
  const OrtApi& api = Own().api();
  const auto held =
      std::make_shared<Domain>(Domain{{{"Loop", NewLoop, threads},
                                       {"Draw", NewDraw, threads},
                                       {"MaxPooling", NewMaxPooling, threads},
                                       {"MaxPoolGradient", NewMaxPooling, threads},
                                       {"Softmax", NewSoftmax, threads},
                                       {"ScatterAdd", NewScatterAdd, threads},
                                       {"ProductOverRows", NewProductOverRows, threads},
                                       {"Lstm", NewLstm, threads},
                                       {"LstmGradient", NewLstmGradient, threads},
                                       {"Convolution", NewConvolution, threads},
                                       {"ConvolutionInputGradient", NewConvolutionInputGradient, threads},
                                       {"ConvolutionKernelGradient", NewConvolutionKernelGradient, threads}},
                                      Own().Make(api.ReleaseCustomOpDomain, api.CreateCustomOpDomain, kKernelDomain)});
  for (const Registration& each : held->operators) Own().Check(api.CustomOpDomain_Add(held->domain.get(), &each));
  return {held, held->domain.get()};
}

}  // namespace onnx_resume
