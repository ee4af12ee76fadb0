// What the layers of tandem::nn allocate.
#include <algorithm>

#include "nn/chunk.h"
#include "plan_costs.h"

namespace tandem::cli {
namespace {

class FusedCosts final : public LlamaCosts {
 public:
  using LlamaCosts::LlamaCosts;

 private:
  void block_forward(Ledger& ledger, bool training) const override;
  void block_backward(Ledger& ledger) const override;
  Pass embedding_backward() const override;
  Pass head_forward(bool training) const override;
  Pass head_backward() const override;
  bool saves_input() const override { return true; }

  /// Whether our own kernels run, which need no temporaries, in place of libtorch's.
  bool has_kernels() const { return batch_.cuda || !batch_.fp16; }
  double wide_stream() const { return tokens_ * hidden_ * kFloat; }
  double chunk() const { return std::min(tokens_, real(detail::chunk_tokens(batch_.cuda))); }

  void norm(Ledger& ledger) const;
  /// Makes the input's gradient.
  void norm_backward(Ledger& ledger) const;
  void weight_gradient(Ledger& ledger, double channels, bool adds) const;
  /// Turns the gradient of the `channels` into more of the stream's, and drops the saved input.
  void norm_linear_backward(Ledger& ledger, double channels) const;
  /// Leaves one chunk of logits.
  void run_chunks(Ledger& ledger) const;
};

void FusedCosts::norm(Ledger& ledger) const {
  if (!has_kernels()) ledger.borrow((3 * wide_stream()) + stream_);
  ledger.make(stream_);
}

void FusedCosts::norm_backward(Ledger& ledger) const {
  if (!has_kernels()) ledger.borrow((6 * wide_stream()) + (2 * stream_));
  ledger.make(stream_);
}

// The CPU multiplies half precision only into half precision, and widens that to add it.
void FusedCosts::weight_gradient(Ledger& ledger, double channels, bool adds) const {
  ledger.multiply(flops(channels), 0);
  if (widens_) ledger.borrow(matrix(channels) + (adds ? channels * hidden_ * kFloat : 0));
}

void FusedCosts::norm_linear_backward(Ledger& ledger, double channels) const {
  ledger.multiply(flops(channels), stream_);
  norm_backward(ledger);
  weight_gradient(ledger, channels, batch_.together > 1);
  ledger.drop(bytes(channels) + (3 * stream_));
}

void FusedCosts::block_forward(Ledger& ledger, bool training) const {
  const double joined = queries_ + (2 * keys_);
  norm(ledger);
  ledger.multiply(flops(joined), bytes(joined));
  ledger.drop(stream_);
  ledger.borrow(bytes(joined));  // the rotation
  attend(ledger, training);
  ledger.make(stream_);  // the residual sum
  norm(ledger);
  ledger.multiply(2 * flops(inner_), 2 * bytes(inner_));
  ledger.drop(2 * stream_);
  ledger.make(bytes(inner_));
  ledger.multiply(flops(inner_), stream_);
  ledger.drop(bytes(inner_));
  if (!training) ledger.keep_only(stream_);
}

void FusedCosts::block_backward(Ledger& ledger) const {
  ledger.multiply(flops(inner_), bytes(inner_));
  ledger.make(2 * bytes(inner_));
  if (!has_kernels()) ledger.borrow(bytes(inner_));
  weight_gradient(ledger, inner_, batch_.together > 1);
  ledger.drop(3 * bytes(inner_));
  norm_linear_backward(ledger, 2 * inner_);

  ledger.multiply(flops(queries_), bytes(queries_));
  weight_gradient(ledger, queries_, batch_.together > 1);
  attend_backward(ledger);
  const double joined = queries_ + (2 * keys_);
  ledger.borrow(bytes(joined));  // the rotation
  if (!config_.attention_bias && !config_.qkv_bias) return norm_linear_backward(ledger, joined);
  // With biases, the three take a product each, and the query's is the largest.
  ledger.multiply(2 * flops(2 * keys_), 0);
  norm_linear_backward(ledger, queries_);
  ledger.drop(2 * bytes(keys_));
}

void FusedCosts::run_chunks(Ledger& ledger) const {
  const double elements = chunk() * vocabulary_;
  ledger.multiply(flops(vocabulary_), elements * width_, &Footprint::logits);
  const double wide = has_kernels() ? 0 : elements * kFloat * (width_ < kFloat ? 2 : 1);
  ledger.hold(wide, &Footprint::logits);
  ledger.drop(wide, &Footprint::logits);
  // The scores are written, turned into odds and scaled.
  ledger.move(tokens_ * vocabulary_ * (has_kernels() ? 2 * width_ : (2 * width_) + (6 * kFloat)));
}

Pass FusedCosts::head_forward(bool training) const {
  Ledger ledger;
  norm(ledger);
  if (training) return ledger.pass();
  ledger.drop(stream_);
  run_chunks(ledger);
  return ledger.pass();
}

Pass FusedCosts::head_backward() const {
  Ledger ledger;
  ledger.multiply(flops(vocabulary_), stream_);
  run_chunks(ledger);
  weight_gradient(ledger, vocabulary_, batch_.accumulates || chunk() < tokens_);
  ledger.move(2 * kFloat * vocabulary_ * hidden_ * tokens_ / chunk());
  ledger.drop(chunk() * vocabulary_ * width_, &Footprint::logits);
  ledger.drop(stream_);
  norm_backward(ledger);
  ledger.drop(2 * stream_);
  return ledger.pass();
}

Pass FusedCosts::embedding_backward() const {
  Ledger ledger;
  ledger.borrow(width_ < kFloat ? wide_stream() : 0);
  ledger.drop(stream_);
  return ledger.pass();
}

}  // namespace

detail::Workload fused_workload(const llama::Config& config, const MicroBatch& batch) {
  return FusedCosts(config, batch).workload();
}

}  // namespace tandem::cli
