#include "plan_llama.h"

#include <algorithm>
#include <initializer_list>

#include "cost.h"
#include "nn/chunk.h"
#include "plan_costs.h"
#include "tandem/error.h"

namespace tandem::cli {

constexpr double kMostParameters = 1e15;

namespace {

std::int64_t queries_in_a_block(const llama::Config& config, const MicroBatch& batch) {
  const auto past_the_window = batch.seq_len - config.sliding_window.value_or(batch.seq_len);
  return std::clamp<std::int64_t>(past_the_window, 0, detail::kWindowBlock);
}

}  // namespace

LlamaCosts::LlamaCosts(const llama::Config& config, const MicroBatch& batch)
    : config_(config),
      batch_(batch),
      tokens_(real(batch.sequences) * real(batch.seq_len)),
      width_(batch.width),
      hidden_(real(config.hidden_size)),
      queries_(real(config.num_attention_heads * config.head_dim)),
      keys_(real(config.num_key_value_heads * config.head_dim)),
      inner_(real(config.intermediate_size)),
      vocabulary_(real(config.vocab_size)),
      stream_(bytes(hidden_)),
      widens_(!batch.cuda && width_ < kFloat),
      masked_queries_(batch.cuda && width_ < kFloat ? 0 : real(queries_in_a_block(config, batch))),
      mask_(masked_queries_ * (masked_queries_ + real(config.sliding_window.value_or(0))) * width_),
      kernel_keys_(batch.cuda && width_ == kFloat ? queries_ : keys_) {
  const double rows = (2 * queries_) + (2 * keys_) + (3 * inner_);
  const double count = hidden_ * ((real(config.num_hidden_layers) * rows) + (2 * vocabulary_));
  if (count > kMostParameters) {
    throw Error("--model has ", count, " parameters; the planner takes up to ", kMostParameters);
  }
}

// With a mask, the kernel computes the hidden scores too.
double LlamaCosts::score_flops() const {
  return tokens_ * (mask_ > 0 ? 4 * mask_ / width_ / masked_queries_ * queries_
                              : llama::attention_flops(config_, batch_.seq_len));
}

void LlamaCosts::attend(Ledger& ledger, bool training) const {
  ledger.make(2 * bytes(kernel_keys_ - keys_));
  ledger.borrow(4 * mask_);
  ledger.hold(mask_);
  ledger.multiply(score_flops(), bytes(queries_) + row_sums());
  ledger.make(joined_blocks());
  if (!training) ledger.drop(mask_ + row_sums() + joined_blocks());
  ledger.multiply(flops(queries_), stream_);
  if (!training) ledger.drop(2 * bytes(queries_ + kernel_keys_));
}

void LlamaCosts::attend_backward(Ledger& ledger) const {
  ledger.drop(joined_blocks());
  ledger.multiply(2 * score_flops(), bytes(queries_ + (2 * kernel_keys_)));
  ledger.borrow(joined_blocks());  // a block's gradient, in a tensor of the whole length
  ledger.drop(bytes((3 * queries_) + (4 * kernel_keys_) - (2 * keys_)) + mask_ + row_sums());
}

detail::Stage LlamaCosts::block() const {
  const auto hidden = config_.hidden_size;
  const auto inner = config_.intermediate_size;
  const auto queries = config_.num_attention_heads * config_.head_dim;
  const auto keys = config_.num_key_value_heads * config_.head_dim;
  detail::Stage stage{.parameters = {hidden, hidden}};
  const auto project = [&](std::int64_t in, std::int64_t out, bool has_bias) {
    stage.parameters.push_back(in * out);
    if (has_bias) stage.parameters.push_back(out);
  };
  for (const auto out : {queries, keys, keys})
    project(hidden, out, config_.attention_bias || config_.qkv_bias);
  project(queries, hidden, config_.attention_bias);
  project(hidden, inner, config_.mlp_bias);
  project(hidden, inner, config_.mlp_bias);
  project(inner, hidden, config_.mlp_bias);

  Ledger forward;
  block_forward(forward, true);
  Ledger first = forward;
  Ledger again = forward;
  if (!saves_input()) forward.drop(stream_);
  Ledger backward;
  block_backward(backward);
  stage.training = {forward.pass(), backward.pass()};

  // A recomputed block keeps its input. In backward it makes a second output, and holds that.
  first.keep_only(stream_);
  block_backward(again);
  again.keep_only(-stream_);
  stage.recomputed = {first.pass(), again.pass()};
  Ledger inference;
  block_forward(inference, false);
  inference.drop(stream_);
  stage.inference = inference.pass();
  return stage;
}

detail::Stage LlamaCosts::embedding() const {
  Ledger forward;
  const double tokens_and_targets = 2 * tokens_ * sizeof(std::int64_t);
  const double rotary_tables = 2 * real(batch_.seq_len * config_.head_dim) * width_;
  forward.hold(tokens_and_targets + rotary_tables);
  forward.make(stream_);
  return {.parameters = {config_.vocab_size * config_.hidden_size},
          .training = {forward.pass(), embedding_backward()},
          .inference = forward.pass()};
}

detail::Stage LlamaCosts::head() const {
  detail::Stage stage{.parameters = {config_.hidden_size},
                      .training = {head_forward(true), head_backward()},
                      .inference = head_forward(false)};
  if (!config_.tie_word_embeddings)
    stage.parameters.push_back(config_.vocab_size * config_.hidden_size);
  return stage;
}

detail::Workload LlamaCosts::workload() const {
  return {.before = embedding(),
          .units = std::vector(config_.num_hidden_layers, block()),
          .after = head(),
          .copies_gradients = batch_.plain_layers || widens_};
}

detail::Workload llama_workload(const llama::Config& config, const MicroBatch& batch) {
  return batch.plain_layers ? plain_workload(config, batch) : fused_workload(config, batch);
}

}  // namespace tandem::cli
