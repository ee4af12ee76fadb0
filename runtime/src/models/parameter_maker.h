#pragma once

#include <torch/nn/module.h>
#include <torch/types.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "io/text.h"
#include "tandem/lora.h"
#include "tandem/models/decoder_config.h"
#include "tandem/nn.h"

namespace tandem::models {

/// Registers parameters under dotted names. Unlike torch::nn::Linear, it initialises them once, and
/// on the device.
class ParameterMaker {
 public:
  ParameterMaker(torch::nn::Module& root, const DecoderConfig& config, at::Device device)
      : root_(root),
        deviation_(config.initializer_range),
        first_gain_(1 - config.gain_offset),
        device_(device) {}

  /// Makes it, and those above it, if need be.
  torch::nn::Module& module(std::string_view path) {
    torch::nn::Module* here = &root_;
    for (const auto part : detail::split_text(path, '.')) {
      const std::string name(part);
      const auto children = here->named_children();
      const auto* child = children.find(name);
      here = (child != nullptr
                  ? *child
                  : here->register_module(name, std::make_shared<torch::nn::Module>(name)))
                 .get();
    }
    return *here;
  }

  nn::Affine linear(const char* name, std::int64_t in, std::int64_t out, bool has_bias) {
    return add_linear(name, random_matrix(out, in),
                      has_bias ? torch::zeros({out}, device_) : at::Tensor());
  }
  nn::Affine tied(const char* name, const at::Tensor& matrix) {
    return add_linear(name, matrix, {});
  }
  at::Tensor gain(const char* name, std::int64_t width) {
    return weight(name, torch::full({width}, first_gain_, device_));
  }
  at::Tensor embedding(const char* name, std::int64_t rows, std::int64_t width,
                       std::optional<std::int64_t> padding) {
    const auto matrix = random_matrix(rows, width);
    if (padding) matrix[*padding].zero_();
    return weight(name, matrix);
  }

 private:
  at::Tensor random_matrix(std::int64_t rows, std::int64_t columns) const {
    return torch::empty({rows, columns}, device_).normal_(0, deviation_);
  }
  nn::Affine add_linear(std::string_view path, const at::Tensor& matrix, const at::Tensor& bias) {
    const auto dot = path.rfind('.');
    const bool is_nested = dot != std::string_view::npos;
    auto& parent = is_nested ? module(path.substr(0, dot)) : root_;
    const auto layer = parent.register_module(std::string(path.substr(is_nested ? dot + 1 : 0)),
                                              std::make_shared<nn::LinearWeights>(matrix, bias));
    return {layer->weight, layer->bias};
  }
  at::Tensor weight(const char* name, const at::Tensor& values) {
    return module(name).register_parameter("weight", values);
  }

  torch::nn::Module& root_;
  double deviation_;
  double first_gain_;
  at::Device device_;
};

}  // namespace tandem::models
