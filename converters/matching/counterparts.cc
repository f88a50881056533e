#include "converters/matching/counterparts.h"

#include <absl/strings/str_replace.h>
#include <absl/strings/strip.h>

#include <algorithm>
#include <cmath>

#include "base/bands.h"
#include "base/refusal.h"
#include "converters/matching/matching.h"
#include "onnx_ext/graph/ops.h"

namespace onnx_resume {
namespace {

// A module that is built from a run has dots for its slashes.
std::string DottedName(std::string_view name) {
  return absl::StrReplaceAll(absl::StripSuffix(name, ":0"), {{"/", "."}});
}

std::vector<Counterpart> ByName(const Run& from, const Run& to) {
  std::multimap<std::string, const Parameter*> others;
  for (const Parameter& parameter : to.parameters) others.emplace(DottedName(parameter.name), &parameter);
  std::vector<Counterpart> pairs;
  for (const Parameter& parameter : from.parameters) {
    if (const auto found = others.extract(DottedName(parameter.name)))
      pairs.push_back({&parameter, parameter, found.mapped()});
  }
  return pairs;
}

// In this order along the first axis. A negative index gives zeros.
Tensor TakeRows(const Tensor& tensor, const Ints& indices) {
  const Tensor source = tensor.InMemory();
  Shape shape = source.shape();
  shape[0] = std::ssize(indices);
  return Tensor::Streamed(source.dtype(), shape, [source, indices](ChunkSink sink) {
    for (const int64_t index : indices) {
      const Tensor row = source.Rows(std::max<int64_t>(index, 0), std::max<int64_t>(index, 0) + 1);
      (index < 0 ? Tensor::Filled(row.dtype(), row.shape(), 0) : row).ForEachChunk(sink);
    }
  });
}

// Carries out the steps of a Route.
Tensor Moved(Tensor tensor, const Json& steps) {
  for (const Json& step : steps) {
    Shape shape = tensor.shape();
    if (step[0] == "reshape") tensor = tensor.Reshaped(step[1].get<Shape>());
    if (step[0] == "transpose") tensor = tensor.Transposed(step[1].get<Ints>());
    if (step[0] == "take") {
      Ints swapped = AxisRange(0, std::ssize(shape));
      std::swap(swapped[0], swapped[step[1]]);
      tensor = TakeRows(tensor.Transposed(swapped), step[2].get<Ints>()).Transposed(swapped);
    }
    if (step[0] == "row")
      tensor = TakeRows(tensor, {step[1].get<int64_t>()}).Reshaped({shape.begin() + 1, shape.end()});
    if (step[0] == "place") {
      Ints rows(step[2].get<size_t>(), -1);
      rows.at(step[1].get<size_t>()) = 0;
      shape.insert(shape.begin(), 1);
      tensor = TakeRows(tensor.Reshaped(shape), rows);
    }
  }
  return tensor;
}

Tensor Added(const Tensor& a, const Tensor& b) {
  std::vector<double> sums = a.ToDoubles();
  std::ranges::transform(sums, b.ToDoubles(), sums.begin(), std::plus<>());
  return Tensor::FromDoubles(a.dtype(), a.shape(), sums);
}

double Distance(const std::vector<Counterpart>& pairs) {
  double distance = 0;
  for (const Counterpart& pair : pairs) {
    if (pair.other) distance += std::min(GapBetween(pair.moved.value, pair.other->value).relative(), 2.0);
  }
  return distance;
}

}  // namespace

std::vector<Counterpart> CounterpartsByLinks(const Run& from, const Run& to, const Json& links) {
  std::map<std::string, const Parameter*> originals;
  for (const Parameter& parameter : from.parameters) originals[parameter.name] = &parameter;
  std::vector<Counterpart> pairs;
  for (const Json& link : links) {
    const Parameter& other = to.parameters.at(link.at("target").get<size_t>());
    const size_t first = pairs.size();
    if (link.at("terms").empty())
      pairs.push_back({nullptr, {other.name, Tensor::Filled(other.value.dtype(), other.value.shape(), 0)}, &other});
    for (const Json& term : link.at("terms")) {
      const Parameter& original = *originals.at(term.at("parameter"));
      Parameter moved = original;
      moved.value = Moved(original.value, term.at("there"));
      for (auto& [name, slot] : moved.slots) {
        if (slot.shape() == original.value.shape()) slot = Moved(slot, term.at("there"));
      }
      if (pairs.size() > first) {
        Parameter& sum = pairs[first].moved;
        sum.value = Added(sum.value, moved.value);
        for (auto& [name, slot] : sum.slots) {
          if (term.at("shadow") != true && moved.slots.contains(name) && slot.shape() == sum.value.shape())
            slot = Added(slot, moved.slots[name]);
        }
      }
      pairs.push_back({&original, moved, pairs.size() > first ? nullptr : &other});
    }
  }
  return pairs;
}

std::vector<Counterpart> Counterparts(const DescribedRun& from, const DescribedRun& to) {
  std::vector<Counterpart> best = ByName(from.run, to.run);
  if (best.size() == std::min(from.run.parameters.size(), to.run.parameters.size())) return best;
  const Json ways = Attempt([&] { return MatchWeights(from.weights, from.model, to.weights, {}); }).value_or(Json());
  double least = INFINITY;
  for (const Json& links : ways) {
    std::vector<Counterpart> pairs = CounterpartsByLinks(from.run, to.run, links);
    if (const double distance = ways.size() > 1 ? Distance(pairs) : 0;
        distance < least && pairs.size() >= best.size()) {
      least = distance;
      best = std::move(pairs);
    }
  }
  return best;
}

}  // namespace onnx_resume
