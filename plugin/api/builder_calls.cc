// A host's list of its weights and optimizers, which saves and restores them; and the rules that it brings.
#include "onnx_ext/proto/onnx_tools.h"
#include "onnx_ext/run/extensions.h"
#include "plugin/api/handles.h"
#include "plugin/api/settings.h"
#include "plugin/api/tensors.h"
#include "plugin/host/restore.h"

using namespace onnx_resume;  // NOLINT(google-build-using-namespace)

namespace {

void KeepDestination(OnnxResumeBuilder& builder, const std::string& name, const DLTensor& tensor) {
  builder.destinations[name] = {tensor, Shape(tensor.shape, tensor.shape + tensor.ndim), StridesOf(tensor)};
}

DLTensor ViewOf(const OnnxResumeBuilder::Destination& destination) {
  DLTensor view = destination.tensor;
  view.shape = const_cast<int64_t*>(destination.shape.data());
  view.strides = const_cast<int64_t*>(destination.strides.data());
  return view;
}

}  // namespace

extern "C" {

OnnxResumeStatus onnx_resume_builder_create(OnnxResumeBuilder** builder) {
  return Guarded([&] { Required(builder) = new OnnxResumeBuilder; });
}

void onnx_resume_builder_free(OnnxResumeBuilder* builder) { Free(builder); }

OnnxResumeStatus onnx_resume_builder_add_parameter(OnnxResumeBuilder* builder, const char* name,
                                                   const DLTensor* value) {
  return Guarded([&] {
    Required(builder).host.AddParameter(TextAt(name), Borrow(value));
    KeepDestination(*builder, name, *value);
  });
}

OnnxResumeStatus onnx_resume_builder_set_layout(OnnxResumeBuilder* builder, const char* parameter, const char* layout) {
  return Guarded([&] { Required(builder).host.SetLayout(TextAt(parameter), TextAt(layout)); });
}

OnnxResumeStatus onnx_resume_builder_set_constraint(OnnxResumeBuilder* builder, const char* parameter,
                                                    const OnnxResumeSpec* constraint) {
  return Guarded(
      [&] { Required(builder).host.SetConstraint(TextAt(parameter), ConstraintFrom(Required(constraint))); });
}

OnnxResumeStatus onnx_resume_builder_add_group(OnnxResumeBuilder* builder, const char* optimizer,
                                               const char* const* parameters, size_t count) {
  return Guarded([&] { Required(builder).host.AddGroup(NameOrJson(optimizer), TextsAt(parameters, count)); });
}

OnnxResumeStatus onnx_resume_builder_add_optimizer(OnnxResumeBuilder* builder, const OnnxResumeOptimizer* optimizer) {
  return Guarded([&] {
    std::vector<Strings> members;
    for (const OnnxResumeGroup& group : ListAt(Required(optimizer).groups, Required(optimizer).group_count))
      members.push_back(TextsAt(group.weights, group.weight_count));
    Required(builder).host.AddOptimizer(OptimizerFrom(*optimizer), members);
  });
}

OnnxResumeStatus onnx_resume_builder_add_slot(OnnxResumeBuilder* builder, const char* parameter, const char* slot,
                                              const DLTensor* value) {
  return Guarded([&] {
    Required(builder).host.AddSlot(TextAt(parameter), TextAt(slot), Borrow(value));
    KeepDestination(*builder, SlotName({parameter}, slot), *value);
  });
}

OnnxResumeStatus onnx_resume_builder_add_state(OnnxResumeBuilder* builder, const char* optimizer, const char* key,
                                               const DLTensor* value) {
  return Guarded([&] {
    const std::string name = Required(builder).host.AddState(TextOrEmpty(optimizer), TextAt(key), Borrow(value));
    KeepDestination(*builder, name, *value);
  });
}

OnnxResumeStatus onnx_resume_builder_set_step(OnnxResumeBuilder* builder, int64_t step) {
  return Guarded([&] { Required(builder).host.SetStep(step); });
}

OnnxResumeStatus onnx_resume_builder_set_loss_scale(OnnxResumeBuilder* builder, const OnnxResumeLossScale* loss_scale) {
  return Guarded([&] {
    const auto& [scale, growth_steps, good_steps, growth_factor, backoff_factor, minimum, counts_skipped] =
        Required(loss_scale);
    Required(builder).host.SetLossScale(
        {scale, growth_steps, good_steps, minimum, counts_skipped != 0, growth_factor, backoff_factor});
  });
}

OnnxResumeStatus onnx_resume_builder_set_graph(OnnxResumeBuilder* builder, const char* path, const char* loss) {
  return Guarded([&] { Required(builder).host.SetGraph(std::filesystem::path(TextAt(path)), NameOrJson(loss)); });
}

OnnxResumeStatus onnx_resume_builder_set_graph_bytes(OnnxResumeBuilder* builder, const void* bytes, size_t size,
                                                     const char* loss) {
  return Guarded([&] {
    Required(builder).host.SetGraph(ParseModel({&Required(static_cast<const char*>(bytes)), size}), NameOrJson(loss));
  });
}

OnnxResumeStatus onnx_resume_builder_finish(const OnnxResumeBuilder* builder, OnnxResumeRun** run) {
  return Guarded([&] { Give(Required(builder).host.Finish(), run); });
}

OnnxResumeStatus onnx_resume_builder_map(OnnxResumeBuilder* builder, const char* in_run, const char* in_host) {
  return Guarded([&] {
    const std::string target = TextAt(in_host);
    Required(builder).mapping[TextAt(in_run)] = target;
  });
}

OnnxResumeStatus onnx_resume_builder_set_channels_first(OnnxResumeBuilder* builder, int channels_first) {
  return Guarded([&] { Required(builder).host.SetChannelsFirst(channels_first != 0); });
}

OnnxResumeStatus onnx_resume_builder_restore(const OnnxResumeBuilder* builder, const OnnxResumeRun* run,
                                             int64_t* step) {
  return Guarded([&] {
    int64_t& result = Required(step);
    const HostState state = StateForHost(Required(run).model, Required(builder).host, Required(builder).mapping);
    // Nothing is written until all is known to fit and to be readable.
    for (const auto& [name, tensor] : state.tensors) {
      if (!builder->destinations.contains(name))
        Refuse(Invalid("the run has optimizer state for '", name, "', which the host does not list. List it too."));
      At("'" + name + "'", [&] {
        RequireFits(tensor, ViewOf(builder->destinations.at(name)));
        tensor.Verify();
      });
    }
    for (const auto& [name, tensor] : state.tensors) CopyInto(tensor.Owned(), ViewOf(builder->destinations.at(name)));
    result = state.step;
  });
}

OnnxResumeStatus onnx_resume_register_rule(const char* name, const char* const* slots, size_t count,
                                           const char* function) {
  const OnnxResumeRule rule{name, function, slots, count};
  return onnx_resume_define_rule(&rule);
}

OnnxResumeStatus onnx_resume_define_rule(const OnnxResumeRule* rule) {
  return Guarded([&] {
    const auto& [name, update, slots, slot_count, state, state_count, measure, advance] = Required(rule);
    RegisterRule({TextAt(name), TextAt(update), TextsAt(slots, slot_count), TextsAt(state, state_count),
                  TextOrEmpty(measure), TextOrEmpty(advance)});
  });
}

OnnxResumeStatus onnx_resume_register_gradient(const char* domain, const char* op, const char* function) {
  return Guarded([&] { RegisterGradient(TextAt(domain), TextAt(op), TextAt(function)); });
}

}  // extern "C"
