// A host's pointers, as values.
#pragma once

#include <span>

#include "base/refusal.h"
#include "onnx_ext/model.h"

namespace onnx_resume {

template <typename T>
T& Required(T* pointer) {
  if (!pointer) Refuse(Invalid("an argument is NULL"));
  return *pointer;
}

template <typename T>
std::span<T> ListAt(T* items, size_t count) {
  return {count > 0 ? &Required(items) : nullptr, count};
}

inline std::string TextAt(const char* text) { return &Required(text); }
inline std::string TextOrEmpty(const char* text) { return text ? text : ""; }

inline Strings TextsAt(const char* const* texts, size_t count) {
  Strings all;
  for (const char* text : ListAt(texts, count)) all.push_back(TextAt(text));
  return all;
}

}  // namespace onnx_resume
