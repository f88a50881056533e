#include "onnx_ext/expansion/shape_tracker.h"

#include <algorithm>
#include <numeric>

#include "onnx_ext/graph/ops.h"
#include "optimizers/program.h"

namespace onnx_resume {
namespace {

using Term = ShapeTracker::Term;
using Element = ShapeTracker::Element;
using Elements = ShapeTracker::Elements;

constexpr int64_t kMostElements = 64;

bool IsNumber(const Element& element) { return element && element->is_number(); }

Element Times(const Element& a, const Element& b) {
  Term product;
  if (!a || !b || __builtin_mul_overflow(a->factor, b->factor, &product.factor)) return std::nullopt;
  if (product.factor != 0) std::ranges::merge(a->symbols, b->symbols, std::back_inserter(product.symbols));
  return product;
}

Element ProductOf(std::span<const Element> elements) {
  return std::accumulate(elements.begin(), elements.end(), Element(Term{1}), Times);
}

// Only where nothing is left over.
Element Over(const Element& a, const Element& b) {
  if (!a || !b || b->factor <= 0 || a->factor % b->factor != 0 || !std::ranges::includes(a->symbols, b->symbols))
    return std::nullopt;
  Term quotient{a->factor / b->factor};
  std::ranges::set_difference(a->symbols, b->symbols, std::back_inserter(quotient.symbols));
  return quotient;
}

Element OnNumbers(std::string_view name, int64_t a, int64_t b) {
  if (name == "Greater" || name == "GreaterOrEqual") return Term{a > b || (a == b && name != "Greater")};
  // Ends of slices are as large as int64 allows, which a double would round.
  if (name == "Max" || name == "Min") return Term{name == "Max" ? std::max(a, b) : std::min(a, b)};
  const std::optional<Op> op = OpNamed(name);
  const bool exact = std::max(std::abs(static_cast<double>(a)), std::abs(static_cast<double>(b))) < 0x1p31;
  if (!op || !exact || *op == Op::kPow || !IsElementwise(*op) || (b <= 0 && (*op == Op::kDiv || *op == Op::kMod)))
    return std::nullopt;
  return Term{static_cast<int64_t>(EvaluateScalar(*op, DType::kInt64, static_cast<double>(a), static_cast<double>(b)))};
}

Element Combine(const std::string& op, const Elements& x) {
  if (op == "Where") return !IsNumber(x[0]) ? (x[1] == x[2] ? x[1] : std::nullopt) : x[x[0] == Term{0} ? 2 : 1];
  const Element& a = x[0];
  const Element b = x.size() > 1 ? x[1] : Term{0};
  if (!a || !b || x.size() > 2) return std::nullopt;
  if (op == "Mul") return Times(a, b);
  if (a->is_number() && b->is_number()) return OnNumbers(op, a->factor, b->factor);
  if (op == "Div") return Over(a, b);
  if ((op == "Add" || op == "Sub") && b == Term{0}) return a;
  if (op == "Add" && a == Term{0}) return b;
  if ((op == "Abs" && a->factor > 0) || ((op == "Max" || op == "Min") && a == b)) return a;
  if (op == "Equal" && (a == b || (a->factor < 0) != (b->factor < 0))) return Term{a == b};
  return std::nullopt;
}

// Every index of a shape, in row-major order.
std::vector<Ints> IndicesOf(const Shape& shape) {
  std::vector<Ints> indices;
  for (int64_t flat = 0; flat < ElementCount(shape); ++flat) {
    Ints& index = indices.emplace_back(shape.size());
    int64_t rest = flat;
    for (size_t axis = shape.size(); axis-- > 0; rest /= shape[axis]) index[axis] = rest % shape[axis];
  }
  return indices;
}

// The element that broadcasts to `index`.
const Element& ElementAt(const Elements& elements, const Shape& shape, const Ints& index) {
  int64_t flat = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    flat = flat * shape[axis] + (shape[axis] == 1 ? 0 : index.at(index.size() - shape.size() + axis));
  }
  return elements.at(flat);
}

Elements Reshaped(const Elements& from, Elements to, bool zero_is_zero) {
  for (size_t axis = 0; axis < std::min(from.size(), to.size()); ++axis) {
    if (to[axis] == Term{0} && !zero_is_zero) to[axis] = from[axis];
  }
  if (const auto rest = std::ranges::find(to, Element(Term{-1})); rest != to.end()) {
    *rest = Term{1};
    *rest = Over(ProductOf(from), ProductOf(to));
  }
  return to;
}

Elements Expanded(Elements from, Elements to) {
  if (from.size() > to.size()) std::swap(from, to);
  auto extent = to.end() - std::ssize(from);
  for (const Element& other : from) {
    if (*extent == Term{1} || (IsNumber(other) && other != Term{1})) {
      *extent = other;
    } else if (other != Term{1} && other != *extent && !IsNumber(*extent)) {
      extent->reset();
    }
    ++extent;
  }
  return to;
}

// For each index of the result of a Transpose or a Slice, the index of the input. Empty if unknown.
std::vector<Ints> SourceIndices(const Node& node, const Values& inputs, const Shape& result) {
  const Shape shape = inputs[0].shape();
  std::vector<Ints> indices = IndicesOf(result);
  if (node.op == "Transpose") {
    const Ints order = node.Get<Ints>("perm");
    if (order.size() != shape.size()) return {};
    for (Ints& index : indices) {
      const Ints moved = index;
      for (size_t axis = 0; axis < order.size(); ++axis) index.at(order[axis]) = moved[axis];
    }
    return indices;
  }
  std::array<Ints, 5> arguments;  // The input, starts, ends, axes and steps.
  for (size_t i = 1; i < inputs.size(); ++i) {
    const Tensor* constant = inputs[i] ? BuilderOf(inputs[0]).ConstantOf(inputs[i]) : nullptr;
    if (inputs[i] && !constant) return {};
    if (constant) arguments.at(i) = constant->ToInts();
  }
  for (int64_t i = 0; i < std::ssize(arguments[1]); ++i) {
    const int64_t axis = Axis(arguments[3].empty() ? i : arguments[3].at(i), std::ssize(shape));
    const int64_t start = arguments[1][i] + (arguments[1][i] < 0 ? shape[axis] : 0);
    for (Ints& index : indices) {
      index[axis] = std::clamp<int64_t>(start, 0, shape[axis] - 1) +
                    index[axis] * (arguments[4].empty() ? 1 : arguments[4].at(i));
    }
  }
  return indices;
}

}  // namespace

std::optional<Elements> ShapeTracker::ElementsOf(Value value) const {
  if (!value || value.dtype() == DType::kUnknown || IsFloat(value.dtype())) return std::nullopt;
  const std::optional<Shape>& shape = builder_.TypeOf(value).shape;
  if (!shape || !IsStatic(*shape) || ElementCount(*shape) > kMostElements) return std::nullopt;
  if (const auto found = elements_.find(value.id()); found != elements_.end()) return found->second;
  Elements elements(ElementCount(*shape));
  if (const Tensor* constant = builder_.ConstantOf(value)) {
    std::ranges::transform(constant->ToInts(), elements.begin(), [](int64_t number) { return Term{number}; });
  }
  return elements;
}

std::optional<Elements> ShapeTracker::ExtentsOf(Value value) const {
  if (!value || !builder_.TypeOf(value).shape) return std::nullopt;
  Elements extents;
  for (const int64_t extent : value.shape()) {
    extents.emplace_back(extent >= 0                 ? Term{extent}
                         : term_of_.contains(extent) ? term_of_.at(extent)
                                                     : Term{1, {extent}});
  }
  return extents;
}

std::optional<Elements> ShapeTracker::SliceExtents(Elements extents, const Values& inputs) const {
  const auto starts = ElementsOf(inputs.at(1));
  const auto ends = ElementsOf(inputs.at(2));
  if (!starts || !ends) return std::nullopt;
  const auto axes = inputs.size() > 3 && inputs[3] ? ElementsOf(inputs[3]) : Elements();
  const auto steps = inputs.size() > 4 && inputs[4] ? ElementsOf(inputs[4]) : Elements(starts->size(), Term{1});
  if (!axes || !steps || !std::ranges::all_of(*axes, IsNumber)) return std::nullopt;
  for (int64_t i = 0; i < std::ssize(*starts); ++i) {
    Element& extent = extents[Axis(axes->empty() ? i : axes->at(i).value_or(Term{}).factor, std::ssize(extents))];
    const Element& end = ends->at(i);
    const bool to_the_end = end == extent || (end && end->is_number() && end->factor >= INT32_MAX);
    if (starts->at(i) != Term{0} || steps->at(i) != Term{1} || !to_the_end) extent.reset();
  }
  return extents;
}

std::optional<Elements> ShapeTracker::ResultExtents(const Node& node, const Values& inputs) const {
  const std::string& op = node.op;
  if (op == "ConstantOfShape") return ElementsOf(inputs.at(0));
  if (op == "Range") {
    const bool counts = ElementsOf(inputs.at(0)) == Elements{Term{0}} && ElementsOf(inputs.at(2)) == Elements{Term{1}};
    return counts ? ElementsOf(inputs[1]) : std::nullopt;
  }
  std::optional<Elements> extents = inputs.empty() ? std::nullopt : ExtentsOf(inputs[0]);
  if (!extents) return std::nullopt;
  if (op == "Slice") return SliceExtents(*extents, inputs);
  if (op == "Flatten") {
    const int64_t axis = node.Int("axis", 1) + (node.Int("axis", 1) < 0 ? std::ssize(*extents) : 0);
    return Elements{ProductOf(std::span(*extents).first(axis)), ProductOf(std::span(*extents).subspan(axis))};
  }
  if (op != "Reshape" && op != "Expand" && op != "Tile" && op != "Resize") return std::nullopt;
  const std::optional<Elements> list = ElementsOf(inputs.back());
  if (op == "Resize")
    return list && list->size() == extents->size() && !node.attributes.contains("axes") ? *list
                                                                                        : Elements(extents->size());
  if (!list) return std::nullopt;
  if (op == "Reshape") return Reshaped(*extents, *list, node.Int("allowzero") != 0);
  if (op == "Expand") return Expanded(*extents, *list);
  for (size_t axis = 0; axis < extents->size(); ++axis) (*extents)[axis] = Times((*extents)[axis], list->at(axis));
  return extents;
}

std::optional<Elements> ShapeTracker::ResultElements(const Node& node, const Values& inputs, const Shape& shape) const {
  const std::string& op = node.op;
  if (op == "ConstantOfShape") return Elements(ElementCount(shape), Term{node.Get<Tensor>("value").ToInts().at(0)});
  if (op == "Shape" || op == "Size") {
    const std::optional<Elements> extents = ExtentsOf(inputs.at(0));
    if (!extents) return std::nullopt;
    if (op == "Size") return Elements{ProductOf(*extents)};
    const int64_t rank = std::ssize(*extents);
    const auto first =
        extents->begin() + std::clamp<int64_t>(node.Int("start") + (node.Int("start") < 0 ? rank : 0), 0, rank);
    return Elements(first, first + shape.at(0));
  }
  std::vector<Elements> x;
  for (const Value input : inputs) {
    const std::optional<Elements> elements = input ? ElementsOf(input) : Elements();
    if (!elements) return std::nullopt;
    x.push_back(*elements);
  }
  if (x.empty() || node.Int("fmod") != 0) return std::nullopt;
  if (op == "Reshape" || op == "Squeeze" || op == "Unsqueeze" || op == "Flatten" || op == "Identity") return x[0];
  if (op == "Cast") return DTypeFromOnnx(node.Int("to")) == DType::kInt64 ? std::optional(x[0]) : std::nullopt;
  if (op == "ReduceProd" && ElementCount(shape) == 1) return Elements{ProductOf(x[0])};
  Elements result;
  if (op == "Concat" && shape.size() == 1) {
    for (const Elements& part : x) result.insert(result.end(), part.begin(), part.end());
  } else if (op == "Gather" && inputs[0].rank() == 1) {
    for (const Element& index : x.at(1)) {
      const int64_t at = index && index->is_number() ? index->factor + (index->factor < 0 ? std::ssize(x[0]) : 0) : -1;
      result.push_back(at >= 0 && at < std::ssize(x[0]) ? x[0][at] : std::nullopt);
    }
  } else if (op == "Range") {
    for (int64_t i = 0; i < shape.at(0); ++i)
      result.push_back(Combine("Add", {x[0].at(0), Times(x.at(2).at(0), Term{i})}));
  } else if (op == "Slice" || op == "Transpose" || op == "Expand") {
    for (const Ints& index : op == "Expand" ? IndicesOf(shape) : SourceIndices(node, inputs, shape))
      result.push_back(ElementAt(x[0], inputs[0].shape(), index));
  } else if (const std::optional<Op> known = OpNamed(op);
             op.starts_with("Greater") || (known && IsElementwise(*known))) {
    for (const Ints& index : IndicesOf(shape)) {
      Elements operands;
      for (size_t i = 0; i < x.size(); ++i) operands.push_back(ElementAt(x[i], inputs[i].shape(), index));
      result.push_back(x.size() == 1 && (op == "Max" || op == "Min") ? operands[0] : Combine(op, operands));
    }
  }
  return std::ssize(result) == ElementCount(shape) ? std::optional(result) : std::nullopt;
}

void ShapeTracker::Sharpen(Value value, const Elements& extents) {
  Shape shape = builder_.TypeOf(value).shape.value_or(Shape(extents.size(), -1));
  for (size_t axis = 0; axis < std::min(shape.size(), extents.size()); ++axis) {
    const Element& term = extents[axis];
    if (shape[axis] >= 0 || !term || term->factor < 0) continue;
    if (term->is_number() || *term == Term{1, {term->symbols[0]}}) {
      shape[axis] = term->is_number() ? term->factor : term->symbols[0];
      continue;
    }
    if (!symbol_of_.contains(*term)) term_of_[symbol_of_[*term] = builder_.NewSymbol()] = *term;
    shape[axis] = symbol_of_[*term];
  }
  if (builder_.TypeOf(value).shape != shape) builder_.SetType(value, {value.dtype(), shape});
}

Value ShapeTracker::Follow(const Node& node, const Values& inputs, Value output) {
  if (builder_.ConstantOf(output) || std::ranges::any_of(inputs, [&](Value input) { return input.Is(output); }))
    return output;
  if (const std::optional<Elements> extents = ResultExtents(node, inputs)) Sharpen(output, *extents);
  const std::optional<Elements> elements =
      ElementsOf(output) ? ResultElements(node, inputs, output.shape()) : std::nullopt;
  if (!elements) return output;
  if (!std::ranges::all_of(*elements, IsNumber)) {
    elements_[output.id()] = *elements;
    return output;
  }
  Ints numbers;
  for (const Element& element : *elements) numbers.push_back(element.value_or(Term{}).factor);
  return builder_.Constant(Tensor::FromInts(output.shape(), numbers).Cast(output.dtype()));
}

}  // namespace onnx_resume
