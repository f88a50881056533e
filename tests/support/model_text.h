#pragma once

#include <onnx/defs/parser.h>

#include <catch2/catch_test_macros.hpp>

#include "onnx_ext/proto/convert.h"

namespace onnx_resume::testing {

inline Model ParseModelText(const std::string& text) {
  onnx::ModelProto proto;
  const auto status = onnx::OnnxParser::Parse(proto, text.c_str());
  INFO(status.ErrorMessage());
  REQUIRE(status.IsOK());
  return FromProto(std::move(proto));
}

}  // namespace onnx_resume::testing
