#include <tandem/token_dataset.h>
#include <tandem/train.h>
#include <torch/nn/modules/container/sequential.h>

namespace nn = tandem::nn;
namespace train = tandem::train;

struct Block : torch::nn::Module {
  torch::Tensor forward(const torch::Tensor& x) {
    const auto previous = torch::pad(x, {0, 0, 1, -1});  // each position sees the one before it
    return x + down(torch::gelu(up(torch::cat({x, previous}, -1))));
  }
  nn::Linear up = register_module("up", nn::Linear(128, 256));
  nn::Linear down = register_module("down", nn::Linear(256, 64));
};

int main(int argc, char** argv) {
  train::Flags flags{.steps = 500, .lr = 3e-3};
  std::string path;
  train::FlagParser parser("minimal", "Learns to predict the next byte of a text.");
  parser.path("--data", path, "A text file, or a folder of them");
  parser.require("--data");

  return train::start(argc, argv, parser, flags, [&](tandem::World& world) {
    const tandem::TokenDataset text(path, {.seq_len = 64, .vocab_size = 256});
    const auto [training, validation] = text.split(0.05);
    train::Trainer trainer(world, flags, {training, validation}, {.items = "tokens"});

    torch::nn::Sequential model(nn::Embedding(256, 64));
    for (int i = 0; i < 4; ++i) model->push_back(trainer.shard(std::make_shared<Block>()));
    model->push_back(nn::Linear(64, 256));

    return trainer.fit(*model, [&](const tandem::Batch& batch) {
      const auto logits = model->forward(batch["tokens"]).to(torch::kFloat).transpose(1, 2);
      trainer.record("accuracy", logits.argmax(1) == batch["targets"]);
      return torch::cross_entropy_loss(logits, batch["targets"], {}, at::Reduction::None);
    });
  });
}
