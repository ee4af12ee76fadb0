#pragma once

#include <torch/nn/module.h>
#include <torch/types.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "io/text.h"
#include "models/decoder_weights.h"
#include "models/tuner.h"
#include "tandem/engine.h"
#include "tandem/expert_weights.h"
#include "tandem/lora.h"
#include "tandem/matrices.h"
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

  /// From now on, each embedding and linear layer is tuned and becomes a unit as soon as it is
  /// made.
  void make_units(Engine& engine, const Tuner& tuner) {
    engine_ = &engine;
    tuner_ = &tuner;
  }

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
  at::Tensor router(const char* name, std::int64_t in, std::int64_t count) {
    return module(name).register_parameter("weight", random_matrix(count, in));
  }
  /// `name` is the parameter's own.
  at::Tensor experts(std::string_view name, std::int64_t count, std::int64_t in, std::int64_t out) {
    auto stack =
        module(name.substr(0, name.rfind('.')))
            .register_parameter(last_name(name),
                                torch::empty({count, out, in}, device_).normal_(0, deviation_));
    mark_experts(stack);
    return stack;
  }
  at::Tensor gain(const char* name, std::int64_t width) {
    return module(name).register_parameter("weight", torch::full({width}, first_gain_, device_));
  }
  at::Tensor embedding(const char* name, std::int64_t rows, std::int64_t width,
                       std::optional<std::int64_t> padding) {
    auto matrix = random_matrix(rows, width);
    if (padding) matrix[*padding].zero_();
    mark_embedding(matrix);
    auto table = std::make_shared<torch::nn::Module>(last_name(name));
    table->register_parameter("weight", matrix);
    add(name, std::move(table));
    return matrix;
  }

 private:
  at::Tensor random_matrix(std::int64_t rows, std::int64_t columns) const {
    return torch::empty({rows, columns}, device_).normal_(0, deviation_);
  }
  nn::Affine add_linear(std::string_view path, const at::Tensor& matrix, const at::Tensor& bias) {
    if (path == kHeadName) mark_embedding(matrix);
    add(path, std::make_shared<nn::LinearWeights>(matrix, bias));
    return {matrix, bias};
  }
  template <typename Layer>
  void add(std::string_view path, std::shared_ptr<Layer> layer) {
    const auto dot = path.rfind('.');
    auto& parent = dot == std::string_view::npos ? root_ : module(path.substr(0, dot));
    if (engine_ == nullptr) {
      parent.register_module(last_name(path), std::move(layer));
      return;
    }
    tuner_->tune_unit(*layer, std::string(path));
    parent.register_module(last_name(path), engine_->shard(std::move(layer)).ptr());
  }
  static std::string last_name(std::string_view path) {
    return std::string(path.substr(path.rfind('.') + 1));
  }

  torch::nn::Module& root_;
  double deviation_;
  double first_gain_;
  at::Device device_;
  Engine* engine_ = nullptr;
  const Tuner* tuner_ = nullptr;
};

}  // namespace tandem::models
