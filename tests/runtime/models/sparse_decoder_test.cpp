// The sparse decoder's parameters, marks, metrics and refusals.
#include <torch/utils.h>

#include "decoder_steps.h"
#include "small_families.h"
#include "support/errors.h"
#include "support/libtorch_calls.h"
#include "support/twins.h"
#include "tandem/models.h"
#include "tandem/muon.h"
#include "tandem/nn.h"

namespace tandem::test {
namespace {

// Of its 4 layers, 1 and 3 are sparse.
models::DecoderConfig half_sparse() {
  return small_family("qwen3_moe", R"("decoder_sparse_step": 2, "num_experts": 5,
      "num_experts_per_tok": 2, "moe_intermediate_size": 8)");
}

TEST(SparseDecoder, HasTransformersNamesAndShapes) {
  const auto parameters = models::Decoder(half_sparse(), at::kCPU)->named_parameters();
  std::vector<std::string> found;
  for (const auto& each : parameters) {
    if (each.key().starts_with("model.layers.1.mlp."))
      found.push_back(detail::concat(each.key(), each->sizes()));
  }
  EXPECT_THAT(found, testing::ElementsAre("model.layers.1.mlp.gate.weight[5, 24]",
                                          "model.layers.1.mlp.experts.gate_up_proj[5, 16, 24]",
                                          "model.layers.1.mlp.experts.down_proj[5, 24, 8]"));
  EXPECT_TRUE(parameters.contains("model.layers.2.mlp.up_proj.weight"));
}

TEST(SparseDecoder, MuonTakesEachExpertAndJoinedMatrixButNeitherEmbeddingNorHead) {
  const auto matrices = [](const models::DecoderConfig& config) {
    Engine engine(world());
    const auto model =
        models::build_decoder(engine, config, {.embedding_units = models::EmbeddingUnits::kAlways});
    return Muon(engine).counts().matrices;
  };
  EXPECT_EQ(matrices(small_family("phi3")), 4 * 7);
  EXPECT_EQ(matrices(half_sparse()), (2 * 7) + (2 * (4 + 1 + (5 * 3))));
}

TEST(SparseDecoder, MetricsAreOfTheTrainingSinceTheyWereLastTaken) {
  const auto last_metrics = [](bool has_other_work) {
    Engine engine(world());
    auto model = models::build_decoder(engine, half_sparse());
    if (has_other_work) {
      models::accumulate(engine, model, counting_batches(engine.device(), 1));
      model->take_routing_metrics(world());
      const torch::NoGradGuard no_grad;
      nn::DeferredLoss loss;
      model->add_losses(loss, counting_batches(engine.device(), 2));
    }
    models::accumulate(engine, model, counting_batches(engine.device(), 0));
    const auto metrics = model->take_routing_metrics(world()).value_or(models::RoutingMetrics());
    return torch::stack({metrics.aux_loss, metrics.expert_load_max, metrics.expert_load_min});
  };
  EXPECT_TRUE(last_metrics(true).equal(last_metrics(false)));
}

TEST(SparseDecoder, TheAuxiliaryLossAddsNothingToBackwardWhereItReachesNothingThatTrains) {
  const auto backward_calls = [](const std::vector<std::string>& freeze, double coefficient) {
    Engine engine(world());
    auto model = models::build_decoder(engine, half_sparse(), {.tuning = {.freeze = freeze}});
    model->set_aux_loss_coef(coefficient);
    nn::DeferredLoss loss;
    const auto count = model->add_losses(loss, counting_batches(engine.device(), 0));
    return libtorch_calls([&] { loss.backward(engine, count); });
  };
  const std::vector<std::string> before_last_experts = {"embed_tokens", "layers.[0-2]", "self_attn",
                                                        "*norm", "gate"};
  EXPECT_EQ(backward_calls(before_last_experts, 1), backward_calls(before_last_experts, 0));
  EXPECT_NE(backward_calls({}, 1), backward_calls({}, 0));
}

TEST(SparseDecoder, RefusesCoefficientsAndSizesThatCannotApply) {
  models::Decoder sparse(half_sparse(), at::kCPU);
  EXPECT_EQ(sparse->aux_loss_coef(), 0.001);
  EXPECT_TRUE(refuses([&] { sparse->set_aux_loss_coef(-1); }, {"-1", "0 or more"}));
  models::Decoder dense(small_family("llama"), at::kCPU);
  EXPECT_TRUE(refuses([&] { dense->set_aux_loss_coef(0.1); }, {"no experts"}));
  EXPECT_FALSE(dense->take_routing_metrics(world()));
  if (world().size() == 1) return;
  Engine engine(world(), {.expert_size = world().size()});
  EXPECT_TRUE(
      refuses([&] { models::build_decoder(engine, half_sparse()); }, {"5 experts", "use 1"}));
  EXPECT_TRUE(
      refuses([&] { models::build_decoder(engine, small_family("llama")); }, {"no experts"}));
}

}  // namespace
}  // namespace tandem::test
