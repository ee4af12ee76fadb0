#pragma once

// What the C++ blocks of the manual take for granted. A block may declare any of these names anew.

#include <tandem/models.h>
#include <tandem/planning.h>
#include <tandem/tandem.h>
#include <tandem/train.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adamw.h>

#include <algorithm>
#include <iostream>

struct BlockImpl : torch::nn::Module {
  explicit BlockImpl(std::int64_t dim);
  torch::Tensor forward(torch::Tensor x);
};
TORCH_MODULE(Block);

struct NetImpl : torch::nn::Module {
  explicit NetImpl(tandem::Engine& engine);
  torch::Tensor forward(torch::Tensor x);
};
TORCH_MODULE(Net);

extern int argc;
extern char** argv;
extern tandem::World world;
extern tandem::Engine engine;
extern tandem::EngineOptions engine_options;
extern tandem::AdamW optimizer;
extern tandem::Checkpoints checkpoints;
extern tandem::train::Trainer trainer;
void take_steps();

extern Net net;
extern tandem::models::DecoderConfig config;
extern std::int64_t dim;
extern torch::nn::Linear embed, head;
extern torch::Tensor tokens, targets, correct, count;
torch::Tensor mean_loss(const torch::Tensor& logits, const torch::Tensor& targets);
torch::Tensor summed_loss(const torch::Tensor& logits, const torch::Tensor& targets);
torch::Tensor summed_loss(Net& net, const tandem::Batch& batch);
torch::Tensor losses(Net& net, const tandem::Batch& batch);
double fid(Net& net);

extern tandem::TokenDataset dataset;
extern tandem::DataLoader loader;
extern tandem::LoaderOptions options;
extern tandem::Batch batch;
extern std::int64_t micro_batch;
extern tandem::Sample sample;
extern std::vector<tandem::Field> fields;
extern std::vector<std::int64_t> ids;
extern std::vector<std::pair<torch::Tensor, torch::Tensor>> batches;
void decode(const tandem::TarSample& stored, const tandem::Sample& sample);
double token_count(const tandem::Batch& batch);
void use(const torch::Tensor& tokens, const torch::Tensor& weights);
