#include "support/net.h"

#include <torch/nn.h>

#include <algorithm>
#include <utility>

#include "support/job.h"
#include "tandem/collectives.h"
#include "tandem/freeze.h"

namespace tandem::test {

LayerImpl::LayerImpl(Forward function) : Module("Layer"), run(std::move(function)) {}

Tensor LayerImpl::add(const std::string& name, at::IntArrayRef shape) {
  return register_parameter(name, torch::randn(shape) * 0.3);
}

Tensor LayerImpl::operator[](const std::string& name) const {
  const auto parameters = named_parameters();
  return parameters.contains(name) ? parameters[name] : named_buffers()[name];
}

Layer make_layer(LayerImpl::Forward function) {
  return std::make_shared<LayerImpl>(std::move(function));
}

Tensor dense(LayerImpl& layer, const Tensor& x) {
  return x + torch::linear(x, layer["weight"], layer["bias"]).tanh() * layer["gain"];
}

Layer dense_layer(LayerImpl::Forward function) {
  if (!function)
    function = [](LayerImpl& self, const Tensors& in) { return Tensors{dense(self, in[0])}; };
  auto layer = make_layer(std::move(function));
  layer->add("weight", {kWidth, kWidth});
  layer->add("bias", {kWidth});
  layer->add("gain", {kWidth});
  return layer;
}

Layer adapted_layer() {
  auto layer = dense_layer([](LayerImpl& self, const Tensors& in) {
    const auto added = torch::linear(torch::linear(in[0], self["a"]), self["b"]) * kAdapterScale;
    const auto sum = torch::linear(in[0], self["weight"], self["bias"]) + added;
    return Tensors{in[0] + (sum.tanh() * self["gain"])};
  });
  freeze(*layer);
  const auto a = layer->add("a", {3, kWidth});
  const auto b = layer->add("b", {kWidth, 3});
  declare_adapter((*layer)["weight"], a, b, kAdapterScale);
  return layer;
}

Net::Net(Engine* engine, bool recompute, at::ScalarType dtype)
    : LayerImpl({}), engine_(engine), recompute_(recompute), dtype_(dtype) {}

void Net::push(const Layer& layer) { push(layer, recompute_); }

void Net::push(const Layer& layer, bool recompute) {
  const auto name = "layer" + std::to_string(size());
  if (engine_ == nullptr) {
    layers_.push_back(register_module(name, layer));
    calls_.emplace_back([layer](const Tensors& inputs) { return layer->forward(inputs); });
    return;
  }
  const auto unit = engine_->shard(layer, {.recompute = recompute});
  layers_.push_back(register_module(name, unit));
  calls_.emplace_back(unit);
}

void Net::fill(int count) {
  while (size() < count) push(dense_layer());
}

Tensor Net::through(Tensor x, const std::vector<int>& order) const {
  for (int i = 0; order.empty() && i < size(); ++i) x = call(i, {x})[0];
  for (const int index : order) x = call(index, {x})[0];
  return x;
}

Tensor Net::input(std::int64_t rows) const {
  return torch::randn({rows, kWidth}).to(device(world()), dtype_);
}

void convolutions(Net& net) {
  namespace nn = torch::nn;
  for (int i = 0; i < 5; ++i) {
    const nn::Sequential stack(nn::Conv2d(nn::Conv2dOptions(3, 3, 3).padding(1).bias(false)),
                               nn::BatchNorm2d(3), nn::Tanh());
    const auto layer = make_layer([stack = stack.ptr()](LayerImpl&, const Tensors& in) {
      return Tensors{stack->forward(in[0])};
    });
    layer->register_module("stack", stack);
    net.push(layer);
  }
}

Tensor on_images(Net& net) { return net.through(net.input(24).view({2, 3, 4, kWidth})); }

Tensor score(const Tensor& output) {
  const auto flat = output.flatten().to(torch::kFloat);
  return (flat - torch::arange(flat.numel(), flat.options()).cos()).square().sum();
}

double relative_error(const Tensor& actual, const Tensor& expected) {
  const auto want = expected.detach().to(torch::kCPU, torch::kDouble);
  const auto difference = (actual.detach().to(want.options()) - want).norm().item<double>();
  return difference == 0 ? 0 : difference / want.norm().item<double>();
}

bool identical(const Tensors& actual, const Tensors& expected) {
  return std::ranges::equal(actual, expected,
                            [](const Tensor& a, const Tensor& b) { return a.equal(b); });
}

}  // namespace tandem::test
