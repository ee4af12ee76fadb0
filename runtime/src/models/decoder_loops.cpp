// Loops that drive a decoder: a step's micro-batches, validation and generation.
#include <ATen/CPUGeneratorImpl.h>
#include <torch/utils.h>

#include <utility>

#include "tandem/collectives.h"
#include "tandem/data_loader.h"
#include "tandem/engine.h"
#include "tandem/models/decoder.h"
#include "tandem/nn.h"

namespace tandem::models {

void accumulate(Engine& engine, Decoder& model, const std::vector<MicroBatch>& batches) {
  nn::DeferredLoss loss;
  const auto count = model->add_losses(loss, batches);
  loss.backward(engine, count);
}

void accumulate(Engine& engine, Decoder& model, Step& step, bool by_layer) {
  std::vector<MicroBatch> together;
  for (auto& batch : step) {
    together.push_back(micro_batch_of(batch));
    if (!by_layer || std::ssize(together) == step.size())
      accumulate(engine, model, std::exchange(together, {}));
  }
}

double validation_loss(World& world, Decoder& model, DataLoader& loader) {
  const torch::NoGradGuard no_grad;
  const auto sums = torch::zeros({2}, torch::device(tandem::device(world)).dtype(torch::kDouble));
  loader.seek(0);
  for (auto& step : loader) {
    for (auto& batch : step) {
      const auto& targets = batch["targets"];
      const auto losses = model->losses(model->packed_hidden(micro_batch_of(batch)), targets)
                              .sum(1, false, torch::kDouble);
      sums[0] += (losses * batch.weights()).sum();
      sums[1] += ((targets >= 0).sum(1) * batch.weights().to(torch::kDouble)).sum();
    }
  }
  all_reduce(world, sums);
  return (sums[0] / sums[1]).item<double>();
}

std::string generate(Decoder& model, at::Device device, std::int64_t context, int count) {
  if (context < 1) throw Error("[generate] the context is ", context, "; use 1 or more");
  constexpr double kTemperature = 0.7;
  const torch::NoGradGuard no_grad;
  const auto generator = at::detail::createCPUGenerator(0);
  auto tokens = torch::full({1, 1}, '\n', torch::kLong);
  std::string text;
  for (int i = 0; i < count; ++i) {
    const auto logits = model(tokens.slice(1, -context).to(device))[0][-1].slice(0, 0, 256);
    const auto odds =
        (logits.to(torch::kCPU, torch::kFloat) / kTemperature).softmax(0).nan_to_num(1);
    const auto next = odds.multinomial(1, false, generator);
    const auto byte = next.item<int>();
    const bool is_plain = (byte >= ' ' && byte <= '~') || byte == '\n' || byte == '\t';
    text.push_back(is_plain ? static_cast<char>(byte) : '?');
    tokens = torch::cat({tokens, next.view({1, 1})}, 1);
  }
  return text;
}

}  // namespace tandem::models
