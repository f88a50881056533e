// Rules, schedules, layers and formats are rows of tables, found by name.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace onnx_resume {

template <typename Entry>
const Entry* FindEntry(const std::vector<Entry>& table, std::string_view name) {
  for (const Entry& entry : table) {
    if (entry.name == name) return &entry;
  }
  return nullptr;
}

template <typename Entry>
std::string EntryNames(const std::vector<Entry>& table) {
  std::string names;
  for (const Entry& entry : table) names.append(names.empty() ? "" : ", ").append(entry.name);
  return names;
}

}  // namespace onnx_resume
