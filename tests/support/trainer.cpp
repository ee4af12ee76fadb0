#include "support/trainer.h"

#include <torch/nn/modules/batchnorm.h>
#include <torch/utils.h>

#include "support/numbers.h"
#include "tandem/optim.h"

namespace tandem::test {
namespace {

std::shared_ptr<Net> build(Engine& engine, const TrainerOptions& options) {
  torch::manual_seed(options.seed);
  auto net = std::make_shared<Net>(&engine, false, options.dtype);
  net->register_parameter("tied", net->add("head", {kWidth, kWidth}));
  net->push(dense_layer([rate = options.dropout](LayerImpl& self, const Tensors& in) {
              return Tensors{torch::dropout(dense(self, in[0]), rate, self.is_training())};
            }),
            /*recompute=*/true);

  // Its output is left out, since statistics by rank would make the loss depend on their number.
  const torch::nn::BatchNorm1d norm(kWidth);
  const auto normed = make_layer([norm = norm.ptr()](LayerImpl& self, const Tensors& in) {
    const auto y = norm->forward(in[0]);
    return Tensors{(self.is_training() ? in[0] : y) * (1 + self["scalar"])};
  });
  normed->register_module("norm", norm);
  normed->add("scalar", {});
  normed->add("empty", {0, 3});
  net->push(normed);

  const auto frozen = dense_layer();
  (*frozen)["weight"].set_requires_grad(false);
  net->push(frozen);
  net->push(make_layer([](LayerImpl&, const Tensors& in) { return Tensors{in[0].tanh()}; }));
  net->fill(5);
  if (options.adapts) {
    const auto adapted = adapted_layer();
    // Random values could differ between processors, and with them the stored fingerprints.
    for (const auto* name : {"weight", "bias", "gain"}) {
      const auto frozen_values = (*adapted)[name].view({-1});
      frozen_values.copy_((torch::arange(frozen_values.numel()) % 13 - 6) * 0x1p-4);
    }
    net->push(adapted);
  }
  if (options.change_model) options.change_model(*net);
  engine.attach(*net);
  return net;
}

// BatchNorm refuses a single row.
LoaderOptions without_lone_rows(LoaderOptions options) {
  if (options.global_batch / world().size() % 2 != 0) options.micro_batch = 0;
  return options;
}

}  // namespace

Trainer::Trainer(const std::filesystem::path& folder, const TrainerOptions& options)
    : engine(world(), {.compute_dtype = options.dtype,
                       .max_grad_norm = 1,
                       .initial_loss_scale = 4,
                       .loss_scale_interval = 3,
                       .weight_buffers = options.weight_buffers,
                       .shard_size = options.shard_size,
                       .reduce_dtype = options.reduce_dtype}),
      net(build(engine, options)),
      optimizer(options.optimizer ? options.optimizer(engine.parameters())
                                  : std::make_unique<AdamW>(engine.parameters(),
                                                            AdamWOptions{.lr = 0.01, .eps = 1e-4})),
      scheduler(std::make_unique<torch::optim::StepLR>(*optimizer, 3, 0.7)),
      loader(world(), Numbers(options.samples), without_lone_rows(options.loader)),
      average(torch::zeros_like(engine.parameters()[0]).detach()),
      checkpoints(world(), folder, options.checkpoints) {
  checkpoints.track("model", engine);
  checkpoints.track("optimizer", *optimizer);
  checkpoints.track("schedule", *scheduler);
  checkpoints.track("data", loader);
  checkpoints.track("steps", steps);
  checkpoints.track("loss sum", loss_sum);
  checkpoints.track("ids", ids);
  checkpoints.track("average", average, engine.named_parameters()[0]);
}

Tensor Trainer::forward(const Tensor& rows) const {
  return net->through(rows.to(engine.compute_dtype()).mm((*net)["head"])).mm((*net)["tied"]);
}

void Trainer::train(const std::function<bool()>& after_step) {
  for (auto& step : loader) {
    ids.clear();
    for (auto& batch : step) {
      const auto target = batch["row"].roll(1, 1);
      engine.backward((forward(batch["row"]) - target).square().sum(),
                      static_cast<double>(batch.size()));
      for (const auto& id : batch["id"].unbind()) ids += std::to_string(id.item<int>()) + " ";
      between_micro_batches();
    }
    loss_sum += engine.step(*optimizer).loss();
    scheduler->step();
    average.lerp_(engine.parameters()[0].detach(), 0.1);
    ++steps;
    if (after_step && !after_step()) return;
  }
}

void Trainer::train_to(std::int64_t last) {
  loader.resume(loader.mark());  // goes on with the loop that the last call left
  train([&] { return steps < last; });
}

Tensor Trainer::evaluate() {
  const torch::NoGradGuard no_grad;
  net->eval();
  auto output = forward(Numbers::row(0).unsqueeze(0).to(engine.device()));
  net->train();
  return output;
}

Tensors Trainer::state() const {
  Tensors all = engine.parameters();
  for (const auto& buffer : net->buffers()) all.push_back(buffer);
  all.push_back(average);
  all.push_back(
      torch::tensor({static_cast<double>(steps), loss_sum, static_cast<double>(loader.position()),
                     optimizer->param_groups()[0].options().get_lr()},
                    torch::kDouble));
  all.push_back(torch::tensor(std::vector<int>(ids.begin(), ids.end())));
  all.push_back(at::globalContext().defaultGenerator(engine.device()).get_state());
  for (auto& tensor : all) tensor = tensor.detach().clone();
  return all;
}

}  // namespace tandem::test
