#include "runtime/muon/muon_run.h"

#include <ATen/CPUGeneratorImpl.h>
#include <gmock/gmock.h>
#include <torch/nn/utils/clip_grad.h>

#include <algorithm>
#include <utility>

#include "hash.h"
#include "optim/state_codec.h"
#include "tandem/expert_weights.h"
#include "tandem/freeze.h"

namespace tandem::test {
namespace {

using Mark = MuonParameter::Mark;

void add_marked(LayerImpl& layer, const std::vector<MuonParameter>& parameters) {
  for (const auto& [name, shape, rows, mark] : parameters) {
    const auto tensor = layer.add(name, shape);
    if (rows.size() > 1) mark_joined(tensor, rows);
    if (mark == Mark::kExperts) mark_experts(tensor);
    if (mark == Mark::kEmbedding) mark_embedding(tensor);
    if (mark == Mark::kFrozen) freeze(tensor);
  }
}

}  // namespace

MuonModel mixed_model() {
  const std::vector<MuonParameter> block = {{"square", {24, 24}, {24}},
                                            {"bias", {24}},
                                            {"qkv", {30, 17}, {20, 5, 5}},
                                            {"gate_up", {12, 14, 11}, {7, 7}, Mark::kExperts},
                                            {"base", {9, 8}, {}, Mark::kFrozen},
                                            {"down", {12, 11, 7}, {11}, Mark::kExperts},
                                            {"expert_bias", {12, 11}, {}, Mark::kExperts},
                                            {"wide", {13, 50}, {13}},
                                            {"filter", {5, 4, 3}},
                                            {"kernel", {4, 3, 3, 3}},
                                            {"table", {19, 8}, {}, Mark::kEmbedding},
                                            {"tall", {70, 9}, {70}}};
  return {block, block, {{"tiny", {7, 5}, {7}}}, {{"head", {9, 8}}, {"gain", {8}}}};
}

MuonRun::MuonRun(const EngineOptions& options, const MuonOptions& muon, MuonModel model)
    : engine(world(), options), model_(std::move(model)) {
  torch::manual_seed(1);
  net = std::make_shared<Net>(&engine, false, options.compute_dtype);
  for (std::size_t unit = 0; unit + 1 < model_.size(); ++unit) {
    const auto layer = make_layer([this, unit](LayerImpl& self, const Tensors& in) {
      return Tensors{in[0] + loss_of(self, unit)};
    });
    add_marked(*layer, model_[unit]);
    net->push(layer);
  }
  add_marked(*net, model_.back());
  engine.attach(*net);
  optimizer = std::make_unique<Muon>(engine, muon);

  auto whole = engine.named_parameters();
  const auto values = weights();
  for (std::size_t i = 0; i < whole.size(); ++i) {
    start_[whole[i].name] = values[i];
    whole[i].slice = masters_[whole[i].name] = values[i].clone();
  }
  const auto rows = [this](const NamedParameter& each) { return declared(each.name).rows; };
  reference_ = std::make_unique<PlainMuon>(whole, rows, muon);
}

const MuonParameter& MuonRun::declared(const std::string& name) const {
  const auto dot = name.find('.');
  const auto& unit = dot == std::string::npos ? model_.back() : model_.at(name[dot - 1] - '0');
  return *std::ranges::find(unit, name.substr(dot + 1), &MuonParameter::name);
}

// Part 0 is the step's gradient. Small multiples of it have no more bits than bf16.
Tensor MuonRun::gradient(const MuonParameter& parameter, const std::string& name, int part) const {
  if (step_.zero.contains(parameter.name)) return torch::zeros(parameter.shape);
  const auto seed = detail::combine(detail::hash_bytes(name), (2 * steps) + part);
  return at::randint(-40, 41, parameter.shape, at::detail::createCPUGenerator(seed), at::kFloat) *
         (step_.size / 1024);
}

Tensor MuonRun::loss_of(LayerImpl& layer, std::size_t unit) const {
  const auto prefix = unit + 1 < model_.size() ? detail::concat("layer", unit, ".") : "";
  auto loss = torch::zeros({}, engine.device());
  for (const auto& parameter : model_[unit]) {
    if (step_.unused.contains(parameter.name)) continue;
    auto factors = gradient(parameter, prefix + parameter.name, 0);
    // The micro-batches differ widely, and have that as their mean.
    if (const int sign = (2 * micro_batch_) + 1 - step_.micro_batches; sign != 0)
      factors += sign * gradient(parameter, prefix + parameter.name, 1);
    const auto tensor = layer[parameter.name];
    if (const auto group = expert_group(tensor))
      factors = factors.chunk(group->size())[group->rank()] * group->size();
    loss = loss + (tensor * factors.to(engine.device())).sum();
  }
  return loss;
}

void MuonRun::backward(const MuonStep& step) {
  step_ = step;
  ++steps;
  for (micro_batch_ = 0; micro_batch_ < step.micro_batches; ++micro_batch_)
    engine.backward(net->through(loss_of(*net, model_.size() - 1)));
}

StepStats MuonRun::step(const MuonStep& step) {
  backward(step);
  return engine.step(*optimizer);
}

void MuonRun::step_reference(const MuonStep& step) {
  step_ = step;
  Tensors used;
  for (auto& [name, master] : masters_) {
    master.mutable_grad().reset();
    if (step.unused.contains(declared(name).name)) continue;
    master.mutable_grad() = gradient(declared(name), name, 0);
    used.push_back(master);
  }
  if (const double limit = engine.options().max_grad_norm; limit > 0)
    torch::nn::utils::clip_grad_norm_(used, limit);
  reference_->step();
}

void MuonRun::train(MuonStep step) {
  for (const double size : {8.0, 0.25, 1.0}) {
    step.size = size;
    EXPECT_FALSE(this->step(step).skipped());
    step_reference(step);
  }
}

void MuonRun::expect_as_reference(double tolerance) {
  const auto parameters = engine.named_parameters();
  const auto values = weights();
  for (std::size_t i = 0; i < values.size(); ++i) {
    const auto& name = parameters[i].name;
    const auto moves_of = [&](const Tensor& now) {
      const auto moved = now - start_.at(name);
      const auto& rows = declared(name).rows;
      return rows.empty() ? Tensors{moved} : PlainMuon::matrices_in(moved, rows);
    };
    const auto actual = moves_of(values[i]);
    const auto expected = moves_of(masters_.at(name));
    for (std::size_t part = 0; part < actual.size(); ++part)
      EXPECT_LE(relative_error(actual[part], expected[part]), tolerance) << name << " " << part;
  }
}

Tensor MuonRun::weight(const std::string& name) {
  const auto parameters = engine.named_parameters();
  return weights().at(std::ranges::find(parameters, name, &NamedParameter::name) -
                      parameters.begin());
}

Tensors MuonRun::weights() {
  std::map<std::string, Tensor> by_name;
  engine.edit(*net, [&](const std::string& name, Tensor& values) {
    by_name[name] = values.detach().to(at::kCPU, at::kFloat, false, true);
  });
  Tensors all;
  for (const auto& parameter : engine.named_parameters()) all.push_back(by_name.at(parameter.name));
  return all;
}

Tensors MuonRun::state() const {
  Tensors all;
  const auto codec = detail::state_codec(*optimizer);
  if (!codec) throw Error("the optimizer does not name its state");
  for (const auto& slice : engine.parameters()) {
    const auto found = optimizer->state().find(slice.unsafeGetTensorImpl());
    if (found == optimizer->state().end()) continue;
    auto [tensors, count] = codec->read(*found->second);
    tensors.push_back(count);
    for (const auto& each : tensors) {
      if (each.defined()) all.push_back(each.to(at::kCPU, at::kFloat, false, true));
    }
  }
  return all;
}

}  // namespace tandem::test
