// The experts as a module of libtorch's.
#include <ATen/ATen.h>

#include <cmath>
#include <memory>

#include "nn/expert_checks.h"
#include "tandem/error.h"
#include "tandem/expert_weights.h"
#include "tandem/experts.h"
#include "tandem/matrices.h"

namespace tandem::nn {
namespace {

at::Tensor drawn_like_linear(at::IntArrayRef sizes) {
  const double bound = 1 / std::sqrt(static_cast<double>(sizes.back()));
  return at::empty(sizes).uniform_(-bound, bound);
}

class Router final : public torch::nn::Cloneable<Router> {
 public:
  Router(std::int64_t width, std::int64_t count)
      : Cloneable("tandem::nn::Router"), width_(width), count_(count) {
    reset();
  }
  void reset() override {
    weight = register_parameter("weight", drawn_like_linear({count_, width_}));
  }

  at::Tensor weight;

 private:
  std::int64_t width_;
  std::int64_t count_;
};

class StackedExperts final : public torch::nn::Cloneable<StackedExperts> {
 public:
  StackedExperts(std::int64_t width, std::int64_t inner_width, std::int64_t count)
      : Cloneable("tandem::nn::StackedExperts"),
        width_(width),
        inner_width_(inner_width),
        count_(count) {
    reset();
  }
  void reset() override {
    gate_up =
        register_parameter("gate_up_proj", drawn_like_linear({count_, 2 * inner_width_, width_}));
    down = register_parameter("down_proj", drawn_like_linear({count_, width_, inner_width_}));
    mark_experts(gate_up);
    mark_experts(down);
    mark_joined(gate_up, {inner_width_, inner_width_});
  }

  at::Tensor gate_up;
  at::Tensor down;

 private:
  std::int64_t width_;
  std::int64_t inner_width_;
  std::int64_t count_;
};

}  // namespace

ExpertsImpl::ExpertsImpl(std::int64_t width, std::int64_t inner_width, std::int64_t count,
                         const ExpertOptions& options)
    : width_(width), inner_width_(inner_width), count_(count), options_(options) {
  if (width < 1 || inner_width < 1 || count < 1) {
    throw Error("[Experts] the width is ", width, ", the inner width ", inner_width,
                " and the count ", count, "; use 1 or more for each");
  }
  detail::check_top_k("Experts", options.top_k, count);
  ExpertsImpl::reset();
}

void ExpertsImpl::reset() {
  register_module("gate", std::make_shared<Router>(width_, count_));
  register_module("experts", std::make_shared<StackedExperts>(width_, inner_width_, count_));
}

std::tuple<at::Tensor, at::Tensor> ExpertsImpl::forward(const at::Tensor& x) {
  const auto result = experts(x, weights(), options_);
  return {result.output, result.router_logits};
}

ExpertWeights ExpertsImpl::weights() const {
  const auto parts = named_children();
  const auto& stacked = dynamic_cast<const StackedExperts&>(*parts["experts"]);
  return {dynamic_cast<const Router&>(*parts["gate"]).weight, stacked.gate_up, stacked.down};
}

}  // namespace tandem::nn
