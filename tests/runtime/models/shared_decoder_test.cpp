// Sparse and dense decoders under each way to share a step out, against one plain process.
#include <torch/utils.h>

#include <algorithm>
#include <span>

#include "decoder_reference.h"
#include "small_families.h"
#include "support/errors.h"
#include "support/twins.h"
#include "tandem/data_loader.h"
#include "tandem/models.h"
#include "tandem/nn.h"
#include "tandem/optim.h"

namespace tandem::test {
namespace {

using models::Layers;
using models::MicroBatch;

// 1 to 4 ranks divide the heads and the experts. Only 1 and 2 divide the key heads.
models::DecoderConfig divisible(const std::string& family, const std::string& fields = "") {
  return small_family(family, R"("num_hidden_layers": 3, "num_attention_heads": 12, "head_dim": 4,
      "intermediate_size": 16, "moe_intermediate_size": 8, "num_experts": 12,
      "num_experts_per_tok": 3, "router_aux_loss_coef": 0.7)" +
                                  (fields.empty() ? "" : ", " + fields));
}

// The fourth is a filler. All but the shortest have ignored targets, and the last has no other.
std::vector<TokenSequence> uneven_sequences() {
  const std::pair<std::int64_t, float> shapes[] = {{5, 1},    {1, 0.5}, {7, 2}, {3, 0},
                                                   {11, 1.5}, {2, 1},   {4, 1}};
  std::vector<TokenSequence> sequences;
  for (const auto& [length, weight] : shapes) {
    const auto ids = (torch::arange(length + 1) + (5 * length)).square().remainder(37);
    const auto targets = ids.slice(0, 1).clone();
    targets.slice(0, 1, 3).fill_(-100);
    sequences.push_back({ids.slice(0, 0, -1), targets, weight});
  }
  sequences.back().targets.fill_(-100);
  return sequences;
}

Tensor padded_to(const Tensor& row, std::int64_t length, std::int64_t padding) {
  return torch::constant_pad_nd(row, {0, length - row.size(0)}, padding);
}

MicroBatch as_padded_rows(const std::vector<TokenSequence>& sequences) {
  std::vector<std::int64_t> lengths;
  lengths.reserve(sequences.size());
  for (const auto& each : sequences) lengths.push_back(each.tokens.size(0));
  const auto longest = std::ranges::max(lengths);
  Tensors tokens;
  Tensors targets;
  std::vector<float> weights;
  for (const auto& each : sequences) {
    tokens.push_back(padded_to(each.tokens, longest, 0));
    targets.push_back(padded_to(each.targets, longest, -100));
    weights.push_back(each.weight);
  }
  return {.tokens = torch::stack(tokens),
          .targets = torch::stack(targets),
          .weights = torch::tensor(weights),
          .lengths = torch::tensor(lengths)};
}

// As the loader's, it ends in a document of padding, which has a weight.
MicroBatch as_packed_row(const std::vector<TokenSequence>& sequences) {
  constexpr std::int64_t kPadding = 3;
  Tensors tokens;
  Tensors targets;
  std::vector<float> weights;
  std::vector<std::int64_t> documents;
  for (const auto& each : sequences) {
    tokens.push_back(each.tokens);
    targets.push_back(each.targets);
    weights.push_back(each.weight);
    documents.push_back(each.tokens.size(0));
  }
  weights.push_back(1);
  documents.push_back(kPadding);
  const auto length = torch::cat(tokens).size(0);
  return {.tokens = padded_to(torch::cat(tokens), length + kPadding, 0).unsqueeze(0),
          .targets = padded_to(torch::cat(targets), length + kPadding, -100).unsqueeze(0),
          .weights = torch::tensor(weights),
          .documents = documents,
          .lengths = torch::full({1}, length, at::kLong)};
}

struct SharedStep {
  const char* name;
  models::DecoderConfig config = divisible("qwen3_moe", R"("mlp_only_layers": [1])");
  EngineOptions engine;
  models::DecoderOptions decoder;
  int context_size = 1;
  std::size_t sequences_per_batch = 2;
  bool packs = false;
  bool by_layer = false;
  std::optional<double> aux_loss_coef;
};

/// This rank's micro-batches. Fillers give all ranks equally many.
std::vector<MicroBatch> share_of(const SharedStep& step) {
  auto sequences = uneven_sequences();
  const std::size_t groups = world().size() / step.context_size;
  const auto size = step.sequences_per_batch;
  while (sequences.size() % (groups * size) != 0)
    sequences.push_back({sequences[0].tokens, sequences[0].targets, 0});
  std::vector<MicroBatch> batches;
  for (auto first = size * (world().rank() / step.context_size); first < sequences.size();
       first += groups * size) {
    const auto own = std::span(sequences).subspan(first, size);
    auto& batch = batches.emplace_back(step.packs ? as_packed_row({own.begin(), own.end()})
                                                  : as_padded_rows({own.begin(), own.end()}));
    if (step.context_size > 1) {
      const SequenceSplit split{ProcessGroup(world(), step.context_size), batch.tokens.size(1)};
      batch.tokens = split.part_of(batch.tokens);
      batch.targets = split.part_of(batch.targets, -100);
      batch.split = split;
    }
    batch.counted_targets = (batch.targets >= 0).sum().item<std::int64_t>();
    for (auto* field : {&batch.tokens, &batch.targets, &batch.weights, &batch.lengths})
      *field = field->to(device(world()));
  }
  return batches;
}

void expect_routing(const std::optional<models::RoutingMetrics>& metrics,
                    const ReferenceStep& expected, double aux_loss_coef) {
  ASSERT_EQ(metrics.has_value(), expected.load.dim() == 2);
  if (!metrics) return;
  const auto load = expected.load / expected.load.mean();
  EXPECT_NEAR(metrics->expert_load_max.item<double>(), load.max().item<double>(), 1e-9);
  EXPECT_NEAR(metrics->expert_load_min.item<double>(), load.min().item<double>(), 1e-9);
  ASSERT_EQ(metrics->aux_loss.defined(), aux_loss_coef > 0);
  if (aux_loss_coef == 0) return;
  EXPECT_NEAR(metrics->aux_loss.item<double>(), expected.aux_loss, 1e-5);
}

void expect_one_plain_process(const SharedStep& step) {
  SCOPED_TRACE(step.name);
  // An adapter's B starts as zeros, which would hide A's gradient.
  const auto fill_adapter = [](const std::string& name, Tensor& values) {
    if (name.find("lora_B") == std::string::npos) return;
    values.add_(torch::arange(values.numel(), values.options()).sin().view_as(values), 0.1);
  };
  Engine engine(world(), step.engine);
  auto sharded = models::build_decoder(engine, step.config, step.decoder);
  if (step.decoder.tuning.lora_rank > 0) engine.edit(*sharded, fill_adapter);
  if (step.aux_loss_coef) sharded->set_aux_loss_coef(*step.aux_loss_coef);
  const Watch watch(engine);
  torch::manual_seed(step.decoder.seed);
  models::Decoder plain(step.config, engine.device(), Layers::kPlain, step.decoder.tuning);
  plain->to(at::kCPU);
  const auto whole = plain->named_parameters();
  for (const auto& each : whole) {
    auto values = each->detach();
    fill_adapter(each.key(), values);
  }
  const double coefficient = step.aux_loss_coef.value_or(step.config.router_aux_loss_coef);
  const auto expected = run_a_sequence_at_a_time(plain, uneven_sequences(), coefficient);

  if (step.by_layer) {
    models::accumulate(engine, sharded, share_of(step));
  } else {
    for (const auto& batch : share_of(step)) models::accumulate(engine, sharded, {batch});
  }
  engine.finish_gradients();
  EXPECT_EQ(std::ssize(engine.named_parameters()),
            std::ranges::count_if(whole.values(), &Tensor::requires_grad));
  for (const auto& [name, shape, begin, end, slice] : engine.named_parameters()) {
    const auto gradient = whole[name].grad().flatten();
    const auto joined = gradient.clone();
    joined.slice(0, begin, end).copy_(slice.grad());
    EXPECT_LE(relative_error(joined, gradient), 1e-4) << name;
  }
  AdamW optimizer(engine.parameters(), {});
  EXPECT_NEAR(engine.step(optimizer).loss(), expected.loss, 1e-5);
  expect_routing(sharded->take_routing_metrics(world()), expected, coefficient);
}

void expect_each_as_one_plain_process(const std::vector<SharedStep>& steps) {
  for (const auto& step : steps) expect_one_plain_process(step);
}

/// A size that leaves several groups where it can.
int fewest_sharers() { return world().size() % 2 == 0 ? 2 : world().size(); }

const models::DecoderOptions kPlainLayers = {.layers = Layers::kPlain};

TEST(SharedDecoder, NeitherMicroBatchesNorPaddingNorFillersChangeTheResult) {
  expect_each_as_one_plain_process(
      {{.name = "padded"},
       {.name = "one at a time", .sequences_per_batch = 1, .by_layer = true},
       {.name = "packed", .sequences_per_batch = 3, .packs = true},
       {.name = "plain", .decoder = kPlainLayers, .packs = true, .by_layer = true},
       {.name = "Mixtral",
        .config = divisible("mixtral", R"("sliding_window": 3, "hidden_act": "gelu_new")"),
        .sequences_per_batch = 4},
       {.name = "odd widths", .config = divisible("mixtral", R"("intermediate_size": 13)")}});
}

TEST(SharedDecoder, RecomputationCountsNothingTwice) {
  expect_each_as_one_plain_process(
      {{.name = "one block", .decoder = {.recompute = 1}},
       {.name = "all, by layer", .decoder = {.recompute = 3}, .packs = true, .by_layer = true},
       {.name = "plain", .decoder = {.recompute = 3, .layers = Layers::kPlain}}});
}

TEST(SharedDecoder, TheCoefficientCanBeReplacedOrTurnedOff) {
  expect_each_as_one_plain_process(
      {{.name = "larger", .aux_loss_coef = 3},
       {.name = "off", .aux_loss_coef = 0},
       {.name = "off, recomputed", .decoder = {.recompute = 3}, .aux_loss_coef = 0}});
}

TEST(SharedDecoder, ExpertGradientsDoNotGrowWithTheExpertSize) {
  const EngineOptions all = {.expert_size = world().size()};
  const int some = fewest_sharers();
  expect_each_as_one_plain_process({{.name = "all ranks", .engine = all},
                                    {.name = "some",
                                     .engine = {.expert_size = some},
                                     .decoder = {.recompute = 3},
                                     .by_layer = true},
                                    {.name = "with replicas",
                                     .engine = {.shard_size = some, .expert_size = some},
                                     .packs = true},
                                    {.name = "plain", .engine = all, .decoder = kPlainLayers}});
}

TEST(SharedDecoder, TrainsWithAdaptersAndWithFrozenExpertsOrRouters) {
  const EngineOptions shared = {.expert_size = fewest_sharers()};
  expect_each_as_one_plain_process(
      {{.name = "LoRA", .engine = shared, .decoder = {.recompute = 1, .tuning = {.lora_rank = 2}}},
       {.name = "frozen experts", .engine = shared, .decoder = {.tuning = {.freeze = {"experts"}}}},
       {.name = "frozen routers", .decoder = {.tuning = {.freeze = {"gate"}}}},
       {.name = "only routers",
        .engine = shared,
        .decoder = {.recompute = 3,
                    .tuning = {.freeze = {"embed_tokens", "*_proj", "*norm", "lm_head"}}}},
       {.name = "only the last experts",
        .engine = shared,
        .decoder = {.tuning = {.freeze = {"embed_tokens", "layers.[01]", "self_attn", "*norm",
                                          "gate"}}}},
       {.name = "only the head", .decoder = {.tuning = {.freeze = {"model"}}}}});
}

TEST(SharedDecoder, TakesEmbeddingUnitsLongropeAndAWeightForEachDocument) {
  const int all = world().size();
  const auto windowed = divisible("mistral", R"("sliding_window": 3)");
  const auto longrope = divisible("phi3", R"("max_position_embeddings": 40,
      "original_max_position_embeddings": 5,
      "rope_scaling": {"type": "longrope", "short_factor": [1, 1.5], "long_factor": [3, 7]})");
  expect_each_as_one_plain_process(
      {{.name = "parts that are all padding",
        .config = windowed,
        .decoder = {.recompute = 2, .embedding_units = models::EmbeddingUnits::kAlways},
        .context_size = all,
        .sequences_per_batch = 1},
       {.name = "longrope by the whole row",
        .config = longrope,
        .decoder = kPlainLayers,
        .context_size = all,
        .sequences_per_batch = 1,
        .by_layer = true},
       {.name = "packed", .config = longrope, .context_size = fewest_sharers(), .packs = true}});
}

TEST(SharedDecoder, TheAuxiliaryLossIsThatOfTheWholeSequence) {
  const int all = world().size();
  const int some = fewest_sharers();
  expect_each_as_one_plain_process(
      {{.name = "padded", .context_size = all},
       {.name = "packed, with experts shared out",
        .engine = {.expert_size = all},
        .decoder = {.recompute = 3},
        .context_size = some,
        .packs = true,
        .by_layer = true},
       {.name = "parts that are all padding",
        .engine = {.expert_size = some},
        .decoder = {.embedding_units = models::EmbeddingUnits::kAlways},
        .context_size = all,
        .sequences_per_batch = 1}});
}

class SequenceSamples final : public Dataset {
 public:
  explicit SequenceSamples(std::vector<TokenSequence> sequences)
      : sequences_(std::move(sequences)) {}

  std::int64_t size() const override { return std::ssize(sequences_); }
  std::vector<Field> fields() const override {
    return {{"tokens", {11}, at::kLong, 0}, {"targets", {11}, at::kLong, -100}};
  }
  void read(std::int64_t index, const Sample& sample) const override {
    const auto& sequence = sequences_[index];
    for (const auto& [field, values] :
         {std::pair{"tokens", sequence.tokens}, {"targets", sequence.targets}}) {
      sample.set_length(field, values.size(0));
      sample[field].copy_(values);
    }
  }
  std::optional<std::int64_t> sample_length(std::int64_t index) const override {
    return sequences_[index].tokens.size(0);
  }

 private:
  std::vector<TokenSequence> sequences_;
};

TEST(SharedDecoder, ALoadersPaddingAndFillersCountInNeitherTrainingNorValidation) {
  const auto config = divisible("mixtral");
  auto sequences = uneven_sequences();
  for (auto& each : sequences) each.weight = 1;
  torch::manual_seed(0);
  models::Decoder plain(config, device(world()), Layers::kPlain);
  plain->to(at::kCPU);
  const auto expected = run_a_sequence_at_a_time(plain, sequences, config.router_aux_loss_coef);
  for (const auto& [context_size, packs] :
       {std::pair{1, false}, {1, true}, {world().size(), false}, {fewest_sharers(), true}}) {
    SCOPED_TRACE(detail::concat(context_size, packs ? ", packed" : ""));
    Engine engine(world());
    auto model = models::build_decoder(engine, config);
    LoaderOptions options = {.global_batch = 12, .micro_batch = packs ? 2 : 3};
    options.last_batch = LastBatch::kFill;
    options.pack = packs;
    options.context_size = context_size;
    DataLoader loader(world(), std::make_shared<SequenceSamples>(sequences), options);
    for (auto& step : loader) models::accumulate(engine, model, step);
    AdamW optimizer(engine.parameters(), {.lr = 0});
    EXPECT_NEAR(engine.step(optimizer).loss(), expected.loss, 1e-5);
    EXPECT_NEAR(models::validation_loss(world(), model, loader), expected.loss, 1e-5);
    expect_routing(model->take_routing_metrics(world()), expected, config.router_aux_loss_coef);
  }
}

TEST(SharedDecoder, RefusesWholeRowsInPlaceOfParts) {
  models::Decoder model(divisible("llama"), at::kCPU);
  auto batch = as_padded_rows(uneven_sequences());
  batch.split = {ProcessGroup(world(), world().size()), 6};
  EXPECT_TRUE(refuses([&] { model->packed_hidden(batch); }, {"[7, 11]", "rows of 6", "part_of"}));
}

TEST(SharedDecoder, OnlyASparseModelReadsTheRowsLengths) {
  auto batch = as_padded_rows(uneven_sequences());
  batch.lengths = batch.lengths.slice(0, 1);
  nn::DeferredLoss loss;
  EXPECT_NO_THROW(models::Decoder(divisible("llama"), at::kCPU)->add_losses(loss, {batch}));
  models::Decoder sparse(divisible("mixtral"), at::kCPU);
  EXPECT_TRUE(refuses([&] { sparse->add_losses(loss, {batch}); }, {"lengths", "[6]", "[7, 11]"}));
}

}  // namespace
}  // namespace tandem::test
