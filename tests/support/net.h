#pragma once

#include <torch/nn/module.h>

#include <functional>
#include <string>
#include <vector>

#include "tandem/engine.h"

// One kind of module, whose parameters and forward are set at run time, serves most engine tests.
namespace tandem::test {

using torch::Tensor;
using Tensors = std::vector<Tensor>;

/// With two or three ranks, a shard ends inside a dense layer's matrix.
constexpr std::int64_t kWidth = 17;

struct LayerImpl : torch::nn::Module {
  using Forward = std::function<Tensors(LayerImpl&, const Tensors&)>;

  explicit LayerImpl(Forward function);
  Tensors forward(const Tensors& inputs) { return run(*this, inputs); }
  /// Registers a random parameter.
  Tensor add(const std::string& name, at::IntArrayRef shape);
  Tensor operator[](const std::string& name) const;

  Forward run;
  /// For tests that keep a tensor on the side.
  Tensor stash;
};
using Layer = std::shared_ptr<LayerImpl>;

Layer make_layer(LayerImpl::Forward function);
/// x + tanh(x Wᵀ + b) * g, with parameters "weight", "bias" and "gain".
Tensor dense(LayerImpl& layer, const Tensor& x);
/// A layer with those parameters. By default its forward is `dense`.
Layer dense_layer(LayerImpl::Forward function = {});
/// A dense layer whose weight is `weight` + kAdapterScale · `b` · `a`. Only `a` and `b` train.
Layer adapted_layer();
constexpr double kAdapterScale = 0.5;

/// Layers, which are units if there is an engine, and parameters of its own in the root.
class Net : public LayerImpl {
 public:
  /// `dtype` is the one it computes in.
  Net(Engine* engine, bool recompute, at::ScalarType dtype);

  /// Registers `layer` as "layer<number>".
  void push(const Layer& layer);
  void push(const Layer& layer, bool recompute);
  /// Adds dense layers until there are `count` layers.
  void fill(int count);
  bool is_sharded() const { return engine_ != nullptr; }
  int size() const { return static_cast<int>(layers_.size()); }
  LayerImpl& layer(int index) const { return *layers_.at(index); }

  Tensors call(int index, const Tensors& inputs) const { return calls_.at(index)(inputs); }
  /// Through the listed layers, or all.
  Tensor through(Tensor x, const std::vector<int>& order = {}) const;
  /// Random rows from the default generator, on the device.
  Tensor input(std::int64_t rows = 4) const;

 private:
  Engine* engine_;
  bool recompute_;
  at::ScalarType dtype_;
  std::vector<Layer> layers_;
  std::vector<std::function<Tensors(const Tensors&)>> calls_;
};

/// Five layers of libtorch's own convolution and BatchNorm, and a forward through them.
void convolutions(Net& net);
Tensor on_images(Net& net);

/// A loss that tells every element from every other.
Tensor score(const Tensor& output);

/// The norm of the difference over the norm of `expected`; 0 if they are equal.
double relative_error(const Tensor& actual, const Tensor& expected);

/// Whether the two lists hold the same values.
bool identical(const Tensors& actual, const Tensors& expected);

}  // namespace tandem::test
