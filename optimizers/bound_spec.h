#pragma once

#include <map>
#include <string>

#include "optimizers/algebra.h"
#include "optimizers/run.h"

namespace onnx_resume {

// A Spec whose hyperparameters are values of an algebra.
struct BoundSpec {
  // The hyperparameters are named after `owner`.
  static BoundSpec Of(Algebra& algebra, std::string_view owner, const Spec& spec) {
    return Bind(algebra, spec, [&](const std::string& key, double number) {
      return algebra.Hyperparameter(SettingName(owner, spec, key), number);
    });
  }

  static BoundSpec OfConstants(Algebra& algebra, const Spec& spec) {
    return Bind(algebra, spec,
                [&](const std::string&, double number) { return algebra.Constant(number, DType::kFloat32); });
  }

  static BoundSpec Bind(Algebra& algebra, const Spec& spec, absl::FunctionRef<Value(const std::string&, double)> make) {
    BoundSpec bound{&algebra, &spec, {}};
    for (const auto& [key, setting] : spec.settings) {
      if (const auto* number = std::get_if<double>(&setting)) bound.hyperparameters[key] = make(key, *number);
    }
    return bound;
  }

  // An absent hyperparameter is its default, as a constant.
  Value operator[](const std::string& key) const {
    const auto found = hyperparameters.find(key);
    return found == hyperparameters.end() ? algebra->Constant(spec->Number(key), DType::kFloat32) : found->second;
  }
  const Spec* operator->() const { return spec; }

  Algebra* algebra;
  const Spec* spec;
  std::map<std::string, Value> hyperparameters;
};

}  // namespace onnx_resume
