#include "plugin/trainer/session_chain.h"

#include "base/platform/process.h"

namespace onnx_resume {

size_t SessionChain::MostSegments(int threads) {
  constexpr int kMostThreads = 256;
  return kMostThreads / std::max(platform::UsableThreads(threads) - 1, 1);
}

SessionChain::SessionChain(Segments segments, int threads) {
  if (segments.models.size() == 1) {
    links_.emplace_back(Session::Create(segments.models[0], threads));
    return;
  }
  absl::flat_hash_map<std::string, size_t> number_of;
  for (const std::string& name : segments.inputs) number_of.emplace(name, number_of.size());
  std::map<size_t, size_t> last_link_of;
  std::vector<std::unique_ptr<Session>> sessions = Session::CreateWithOneArena(segments.models, threads);
  for (size_t i = 0; i < sessions.size(); ++i) {
    Link& link = links_.emplace_back(std::move(sessions[i]));
    for (const ValueInfo& input : segments.models[i].graph.inputs)
      last_link_of[link.reads.emplace_back(number_of.at(input.name))] = i;
    for (const ValueInfo& output : segments.models[i].graph.outputs) number_of.emplace(output.name, number_of.size());
  }
  for (const std::string& name : segments.outputs) last_link_of.erase(outputs_.emplace_back(number_of.at(name)));
  for (const auto& [value, link] : last_link_of) links_[link].frees.push_back(value);
}

std::vector<Tensor> SessionChain::Run(std::span<const Tensor> inputs) {
  Session& first = *links_[0].session;
  if (links_.size() == 1) return first.Run(inputs);
  values_.clear();
  for (const Tensor& input : inputs) values_.push_back(first.Lend(input));
  for (const auto& [session, reads, frees] : links_) {
    std::vector<Session::Held> given;
    for (const size_t value : reads) given.push_back(values_[value]);
    std::ranges::move(session->RunHeld(given), std::back_inserter(values_));
    for (const size_t value : frees) values_[value].reset();
  }
  for (const Tensor& input : inputs) input.Verify();
  std::vector<Tensor> results;
  for (const size_t value : outputs_) results.push_back(first.ViewOf(values_[value]));
  return results;
}

}  // namespace onnx_resume
