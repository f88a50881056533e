#include <algorithm>
#include <set>

#include "onnx_ext/lower/portable_forms.h"

namespace onnx_resume::portable {
namespace {

// A tensor with a letter for each axis.
struct Lettered {
  Value value;
  std::string letters;

  Ints AxesOf(std::string_view some) const {
    Ints axes;
    for (const char letter : some) axes.push_back(static_cast<int64_t>(letters.find(letter)));
    return axes;
  }
  Dims ExtentsOf(std::string_view some) const {
    Dims dims;
    for (const int64_t axis : AxesOf(some)) dims.push_back(DimOf(value, axis));
    return dims;
  }
  Value InOrder(const std::string& order) const { return order == letters ? value : Transpose(value, AxesOf(order)); }
};

std::string Among(std::string letters, std::string_view others, bool are_there = true) {
  std::erase_if(letters, [&](char letter) { return (others.find(letter) != std::string::npos) != are_there; });
  return letters;
}

Lettered SummedTo(const Lettered& x, const std::string& kept) {
  return {Reduce("ReduceSum", x.value, x.AxesOf(Among(x.letters, kept, false))), Among(x.letters, kept)};
}

// An axis of length 1 is broadcast, which a product does only for its leading axes.
std::string WithoutBroadcast(const Lettered& x, const Lettered& other) {
  std::string letters = x.letters;
  std::erase_if(letters, [&](char letter) {
    const size_t axis = other.letters.find(letter);
    return axis != std::string::npos && x.value.shape()[x.letters.find(letter)] == 1 && other.value.shape()[axis] != 1;
  });
  return letters;
}

Lettered Contracted(Lettered a, Lettered b, const std::string& kept) {
  a = SummedTo(a, WithoutBroadcast(a, b));
  b = SummedTo(b, WithoutBroadcast(b, a));
  a = SummedTo(a, kept + b.letters);
  b = SummedTo(b, kept + a.letters);
  const std::string batch = Among(Among(a.letters, b.letters), kept);
  const std::string inner = Among(a.letters, kept, false);
  const std::string rows = Among(a.letters, b.letters, false);
  const std::string columns = Among(b.letters, a.letters, false);
  const auto as_matrices = [&](const Lettered& x, const std::string& first, const std::string& second) {
    return ReshapeTo(x.InOrder(batch + first + second),
                     Join(x.ExtentsOf(batch), {Product(x.ExtentsOf(first)), Product(x.ExtentsOf(second))}));
  };
  const Value product = MatMul(as_matrices(a, rows, inner), as_matrices(b, inner, columns));
  return {
      ReshapeTo(product, Join(Join(DimsOf(product, 0, std::ssize(batch)), a.ExtentsOf(rows)), b.ExtentsOf(columns))),
      batch + rows + columns};
}

}  // namespace

Value EinsumByProducts(O o) {
  const Strings terms = EinsumSubscripts(o.node, o.in);
  if (std::ranges::any_of(
          terms, [](const std::string& term) { return std::set(term.begin(), term.end()).size() != term.size(); }))
    return {};
  Lettered result{o.x, terms[0]};
  for (size_t i = 1; i < o.in.size(); ++i) {
    std::string kept;
    for (size_t later = i + 1; later < terms.size(); ++later) kept += terms[later];
    result = Contracted(result, {o.in[i], terms[i]}, kept);
  }
  return SummedTo(result, terms.back()).InOrder(terms.back());
}

}  // namespace onnx_resume::portable
