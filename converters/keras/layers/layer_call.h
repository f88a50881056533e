// What a layer's function sees of one call. To add a layer, write such a function and put it in a table.
#pragma once

#include <string>
#include <vector>

#include "converters/config/config.h"
#include "converters/keras/model/tracer.h"

namespace onnx_resume::keras {

struct WeightOptions {
  std::string attribute = {};  // The sublayer that owns the weight, such as "cell".
  std::string scope = {};      // What Keras names that sublayer.
  bool is_statistic = false;
};

class LayerCall {
 public:
  LayerCall(Tracer& tracer, const Json& layer, const Place& place, Arguments arguments, bool in_training);

  Config config;
  Config keywords;  // Of the call.
  const bool training;

  const std::string& class_name() const { return class_name_; }
  // 2 for Conv2D.
  int64_t spatial_rank() const;
  const Dialect& dialect() const { return tracer_.dialect(); }
  bool trainable() const { return place_.trainable; }
  // Whether a layer that is trained has been called before this one.
  bool follows_trained_layer() const { return tracer_.has_trained_weights; }
  Network& network() { return tracer_.network(); }
  GraphBuilder& builder() { return network().builder; }
  Run& run() const { return *tracer_.hooks().run; }

  // By position or by keyword. Null if it was not given.
  const Json& Argument(size_t position, std::string_view keyword);
  Flows FlowsIn(const Json& argument) const { return arguments_.FlowsIn(argument); }
  // The tensors of the first argument.
  Flows inputs();
  Flow input();
  // The only input as float32. If a rank is given, it must have that one.
  Value x(int64_t rank = 0);
  Value mask();
  // The length of an axis that the layer's weights depend on.
  static int64_t Extent(Value x, int64_t axis);

  // Ask for the weights in the order in which Keras creates them. `role` is "kernel", "bias" and so on.
  Value Weight(const std::string& role, const Shape& shape, const WeightOptions& options = {});
  // As a statistic stands after the calls so far.
  Value Latest(const std::string& role, Value stored) const;
  void MoveStatistic(const std::string& role, Value next) { tracer_.statistics[place_.path + role] = next; }
  Value Lookup(const std::string& role, Value table, Value ids);
  void AddLoss(Value loss) { tracer_.penalties.push_back(loss); }
  void PenalizeActivity(Value penalty, Value activity);

  // Calls a layer that this one wraps. `position` orders the weights of several.
  Flows CallInner(const Json& layer, int position, const std::string& attribute, Arguments arguments);
  const Arguments& arguments() const { return arguments_; }

  // Refuses any setting or argument that the layer's function did not read.
  void Finish();

 private:
  Tracer& tracer_;
  std::string class_name_;
  std::string name_;
  const Place& place_;
  Arguments arguments_;
  size_t positions_read_ = 1;
  int weights_ = 0;
};

struct LayerEntry {
  std::string_view name;
  Flows (*build)(LayerCall&);
  bool passes_mask = false;  // From its input to its output, unchanged.
};

const std::vector<LayerEntry>& Layers();
// Keras 3's operation nodes, such as `x + y`.
const std::vector<LayerEntry>& Operations();
const LayerEntry& FindLayer(const Json& layer, const Dialect& dialect);

std::vector<LayerEntry> CoreLayers();
std::vector<LayerEntry> ActivationLayers();
std::vector<LayerEntry> ConvolutionLayers();
std::vector<LayerEntry> ReshapingLayers();
std::vector<LayerEntry> NormalizationLayers();
std::vector<LayerEntry> MergingLayers();
std::vector<LayerEntry> NoiseLayers();
std::vector<LayerEntry> RecurrentLayers();
std::vector<LayerEntry> AttentionLayers();
std::vector<LayerEntry> ImageLayers();
std::vector<LayerEntry> ArrayOperations();

struct ActivationEntry {
  std::string_view name;
  Value (*apply)(Value x, const Dialect&);
};
const std::vector<ActivationEntry>& Activations();
// The activation that the layer's config names under `key`.
Flow Activate(LayerCall& call, Value x, std::string_view key = "activation", const std::string& fallback = "linear");

// With data_format "channels_first" these do nothing.
bool ChannelsFirst(LayerCall& call);
Value ToChannelsFirst(LayerCall& call, Value x);
Value FromChannelsFirst(LayerCall& call, Value x);

}  // namespace onnx_resume::keras
