#include "onnx_ext/lower/fusion.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "onnx_ext/lower/loop_terms.h"

namespace onnx_resume {
namespace {

constexpr size_t kMostMembers = 64;
constexpr size_t kLargestTree = 24;
constexpr size_t kLargestRecomputed = 5;
// How far a loop looks for other results of its inputs. A full tensor that is made early takes memory for longer.
constexpr size_t kMostSearched = 200;
constexpr size_t kFurthestStore = 24;
// Below it, ONNX Runtime does a single node sooner.
constexpr int64_t kLeastForOneNode = 2048;

bool IsCostly(const LoopTerm::Operation& operation) {
  return operation.op == Op::kExp || operation.op == Op::kTanh || operation.op == Op::kErf;
}

class Fuser {
 public:
  Fuser(std::vector<BuiltNode> nodes, const Values& outputs) {
    for (BuiltNode& node : nodes) {
      for (const Value result : node.out) producer_of_[result.id()] = items_.size();
      std::optional<LoopTerm> term = LoopTermOf(node);
      items_.push_back({std::move(node), std::move(term)});
    }
    FindRoots(outputs);
  }

  std::vector<BuiltNode> Run() && {
    for (size_t index = 0; index < items_.size(); ++index) {
      const Item& item = items_[index];
      if (item.is_stored || item.node.op == "Constant") continue;
      if (!item.term) EmitAsItIs(index);
      if (item.term && item.is_root) EmitLoop(index);
    }
    return std::move(result_);
  }

 private:
  struct Item {
    BuiltNode node;
    std::optional<LoopTerm> term;
    bool is_root = false;  // It must be stored.
    bool is_stored = false;
    bool is_finished = false;  // No later loop computes it.
  };
  using Members = std::set<size_t>;

  std::optional<size_t> ProducerOf(Value value) const {
    const auto found = producer_of_.find(value.id());
    return found == producer_of_.end() ? std::nullopt : std::optional(found->second);
  }

  // The node that a loop of that shape would have to compute for the value.
  std::optional<size_t> PendingTermOf(Value value, const Shape& shape) const {
    const std::optional<size_t> index = ProducerOf(value);
    if (!index || items_[*index].is_stored) return std::nullopt;
    const std::optional<LoopTerm>& term = items_[*index].term;
    return term && !term->is_sum() && term->shape == shape ? index : std::nullopt;
  }

  const LoopTerm& TermAt(size_t index) const {
    return items_[index].term.value();  // NOLINT(bugprone-unchecked-optional-access)
  }

  void FindRoots(const Values& outputs) {
    const auto require = [&](Value value) {
      if (const std::optional<size_t> index = ProducerOf(value)) items_[*index].is_root = true;
    };
    std::ranges::for_each(outputs, require);
    for (size_t index = items_.size(); index-- > 0;) {
      Item& item = items_[index];
      // A loop stores only floats.
      if (item.is_root && item.node.out[0].dtype() == DType::kBool) item.term.reset();
      if (!item.term) {
        std::ranges::for_each(item.node.in, require);
        continue;
      }
      item.is_root |= item.term->is_sum();
      for (const Value operand : item.term->operands) {
        readers_[operand.id()].push_back(index);
        if (!PendingTermOf(operand, item.term->shape)) require(operand);
      }
    }
    for (auto& [id, readers] : readers_) std::ranges::reverse(readers);
    std::vector<size_t> tree_size(items_.size(), 1);
    for (size_t index = 0; index < items_.size(); ++index) {
      Item& item = items_[index];
      for (const Value operand : item.term ? item.term->operands : Values()) {
        const std::optional<size_t> inner = PendingTermOf(operand, TermAt(index).shape);
        if (inner && !items_[*inner].is_root)
          tree_size[index] = std::min(tree_size[index] + tree_size[*inner], SIZE_MAX / 4);
      }
      item.is_root |= tree_size[index] > kLargestTree && item.node.out[0].dtype() == DType::kFloat32;
    }
  }

  bool IsAvailable(Value value) const {
    const std::optional<size_t> index = ProducerOf(value);
    return !index || items_[*index].is_stored || items_[*index].node.op == "Constant";
  }

  // Adds the node and all that it needs. False if something that it reads is yet to come.
  bool Gather(size_t root, Members& members) const {
    const Shape& shape = TermAt(root).shape;
    for (std::vector<size_t> pending = {root}; !pending.empty();) {
      const size_t index = pending.back();
      pending.pop_back();
      if (!members.insert(index).second) continue;
      if (TermAt(index).extents && !IsAvailable(TermAt(index).extents)) return false;
      for (const Value operand : TermAt(index).operands) {
        const std::optional<size_t> inner = PendingTermOf(operand, shape);
        if (!inner && !IsAvailable(operand)) return false;
        if (inner) pending.push_back(*inner);
      }
    }
    return true;
  }

  // Other roots that read what the loop reads or computes.
  void AddNeighbours(size_t root, Members& members) const {
    const Shape& shape = TermAt(root).shape;
    Values frontier;
    for (const size_t member : members) {
      if (!TermAt(member).is_sum()) frontier.push_back(items_[member].node.out[0]);
      std::ranges::copy_if(TermAt(member).operands, std::back_inserter(frontier),
                           [&](Value operand) { return operand.shape() == shape; });
    }
    Members seen;
    for (size_t next = 0; next < frontier.size() && seen.size() < kMostSearched; ++next) {
      for (const size_t reader : ReadersOf(frontier[next]) | std::views::take(kMostSearched)) {
        const Item& item = items_[reader];
        if (item.is_finished || TermAt(reader).shape != shape || !seen.insert(reader).second) continue;
        if (!TermAt(reader).is_sum()) frontier.push_back(item.node.out[0]);
      }
    }
    for (const size_t index : seen) {
      if (!items_[index].is_root) continue;
      Members more = members;
      if (!Gather(index, more) || more.size() > kMostMembers) continue;
      const auto is_stored_early = [&](size_t each) {
        return items_[each].is_root && !TermAt(each).is_sum() && each > root + kFurthestStore;
      };
      if (std::ranges::none_of(more, is_stored_early)) members = std::move(more);
    }
  }

  std::span<const size_t> ReadersOf(Value value) const {
    const auto found = readers_.find(value.id());
    return found == readers_.end() ? std::span<const size_t>() : found->second;
  }

  // Whether computing it again reads no more memory than it would take to read it.
  bool IsCheap(size_t index) const {
    Members tree;
    std::set<int> full;
    for (std::vector<size_t> pending = {index}; !pending.empty();) {
      const size_t each = pending.back();
      pending.pop_back();
      if (!tree.insert(each).second) continue;
      if (tree.size() > kLargestRecomputed || std::ranges::any_of(TermAt(each).operations, IsCostly)) return false;
      for (const Value operand : TermAt(each).operands) {
        const std::optional<size_t> inner = PendingTermOf(operand, TermAt(index).shape);
        if (inner && !items_[*inner].is_root) {
          pending.push_back(*inner);
        } else if (operand.shape() == TermAt(index).shape) {
          full.insert(operand.id());
        }
      }
    }
    return full.size() <= 1;
  }

  // Which members the loop stores. Readers come first, since one that is computed again needs its operands again.
  std::vector<size_t> ChooseStores(const Members& members) {
    std::vector<size_t> stores;
    for (const size_t index : members | std::views::reverse) {
      Item& item = items_[index];
      const bool is_wanted =
          std::ranges::any_of(ReadersOf(item.node.out[0]), [&](size_t reader) { return !items_[reader].is_finished; });
      const bool is_stored = item.is_root || (is_wanted && item.node.out[0].dtype() != DType::kBool && !IsCheap(index));
      if (is_stored) stores.push_back(index);
      item.is_finished = is_stored || !is_wanted;
    }
    return stores;
  }

  void EmitLoop(size_t root) {
    Members members;
    Gather(root, members);
    AddNeighbours(root, members);
    const Shape& shape = TermAt(root).shape;
    if (members.size() == 1 && IsStatic(shape) && ElementCount(shape) < kLeastForOneNode) return EmitAsItIs(root);
    const std::vector<size_t> stores = ChooseStores(members);

    BuiltNode loop{{.op = "Loop", .domain = kKernelDomain}};
    absl::flat_hash_map<int, int> number_of;
    const auto add_input = [&](Value value) {
      if (number_of.try_emplace(value.id(), loop.in.size()).second) loop.in.push_back(value);
    };
    for (const size_t index : members) {
      if (TermAt(index).extents) add_input(TermAt(index).extents);
      for (const Value operand : TermAt(index).operands) {
        if (!PendingTermOf(operand, shape)) add_input(operand);
      }
    }
    LoopFormula formula{static_cast<int>(loop.in.size())};
    const auto last = [&] { return formula.input_count + static_cast<int>(formula.operations.size()) - 1; };
    for (const size_t index : members) {
      for (const auto& [op, operands] : TermAt(index).operations) {
        LoopFormula::Operation operation{op};
        for (size_t i = 0; i < operands.size(); ++i)
          operation.operands.at(i) = operands[i] ? number_of.at(operands[i].id()) : last();
        formula.operations.push_back(operation);
      }
      if (!TermAt(index).is_sum()) number_of[items_[index].node.out[0].id()] = last();
    }
    for (const size_t index : stores) {
      const Value result = loop.out.emplace_back(items_[index].node.out[0]);
      const LoopTerm& term = TermAt(index);
      formula.results.emplace_back(term.sum).value = number_of.at((term.is_sum() ? term.operands[0] : result).id());
      items_[index].is_stored = true;
    }
    loop.attributes["formula"] = formula.Encoded();
    Append(std::move(loop));
  }

  void EmitAsItIs(size_t index) {
    items_[index].is_stored = items_[index].is_finished = true;
    Append(items_[index].node);
  }

  // A constant comes just before its first reader. Some were made for a term, and are not among the nodes.
  void Append(BuiltNode node) {
    for (const Value input : node.in) {
      const int producer = input ? BuilderOf(input).ProducerOf(input) : -1;
      if (producer >= 0 && BuilderOf(input).node(producer).op == "Constant" && constants_.insert(producer).second)
        result_.push_back(BuilderOf(input).node(producer));
    }
    result_.push_back(std::move(node));
  }

  std::vector<Item> items_;
  absl::flat_hash_map<int, size_t> producer_of_;
  absl::flat_hash_map<int, std::vector<size_t>> readers_;  // Those that are terms, in order.
  absl::flat_hash_set<int> constants_;
  std::vector<BuiltNode> result_;
};

}  // namespace

std::vector<BuiltNode> Fused(std::vector<BuiltNode> nodes, const Values& outputs) {
  return Fuser(std::move(nodes), outputs).Run();
}

}  // namespace onnx_resume
