#pragma once

#include <cstdint>

#include "plan_llama.h"

// What the accounts of the plain and of the fused layers share.
namespace tandem::cli {

using detail::Footprint;
using detail::Pass;

constexpr double kFloat = 4;

inline double real(std::int64_t count) { return static_cast<double>(count); }

/// Adds up one pass.
class Ledger {
 public:
  /// A pointwise kernel's result: written once, and made from about two inputs of its size.
  void make(double bytes, double Footprint::* kind = &Footprint::activations) {
    pass_.traffic += 3 * bytes;
    hold(bytes, kind);
  }
  void move(double bytes) { pass_.traffic += bytes; }
  void multiply(double flops, double result_bytes,
                double Footprint::* kind = &Footprint::activations) {
    pass_.flops += flops;
    hold(result_bytes, kind);
  }
  void hold(double bytes, double Footprint::* kind = &Footprint::activations) {
    pass_.change.*kind += bytes;
    if (pass_.change.total() > pass_.rise.total()) pass_.rise = pass_.change;
  }
  void drop(double bytes, double Footprint::* kind = &Footprint::activations) {
    pass_.change.*kind -= bytes;
  }
  void borrow(double bytes) {
    make(bytes);
    drop(bytes);
  }
  /// Drops all that the pass has added, but for `bytes`.
  void keep_only(double bytes) { pass_.change = {.activations = bytes}; }
  const Pass& pass() const { return pass_; }

 private:
  Pass pass_;
};

/// Follows examples/llama/model.cpp, and autograd through it, tensor by tensor.
class LlamaCosts {
 public:
  LlamaCosts(const llama::Config& config, const MicroBatch& batch);
  virtual ~LlamaCosts() = default;

  detail::Workload workload() const;

 protected:
  /// Leaves the input alone, which the caller holds.
  virtual void block_forward(Ledger& ledger, bool training) const = 0;
  virtual void block_backward(Ledger& ledger) const = 0;
  virtual bool saves_input() const = 0;
  virtual Pass embedding_backward() const = 0;
  virtual Pass head_forward(bool training) const = 0;
  virtual Pass head_backward() const = 0;

  /// Of a tensor with `channels` for each token, in the compute dtype.
  double bytes(double channels) const { return tokens_ * channels * width_; }
  /// All projections are between the model's width and `channels`.
  double flops(double channels) const { return 2 * tokens_ * channels * hidden_; }
  double matrix(double channels) const { return channels * hidden_ * width_; }
  /// From the rotated query, key and value to the result of the output projection.
  void attend(Ledger& ledger, bool training) const;
  /// From the gradient of the kernel's result to those of the query, key and value.
  void attend_backward(Ledger& ledger) const;

  const llama::Config& config_;
  MicroBatch batch_;
  double tokens_;
  double width_;
  double hidden_;
  double queries_;
  double keys_;
  double inner_;
  double vocabulary_;
  /// Bytes of the residual stream.
  double stream_;
  /// Whether it computes in half precision on the CPU.
  bool widens_;

 private:
  detail::Stage embedding() const;
  detail::Stage block() const;
  detail::Stage head() const;
  double score_flops() const;
  /// What the attention kernel saves in place of the scores.
  double row_sums() const { return tokens_ * real(config_.num_attention_heads) * kFloat; }

  /// What attention returns under a mask, beside the blocks' own results.
  double joined_blocks() const { return mask_ > 0 ? bytes(queries_) : 0; }

  /// The queries that share a sliding window's mask, and its bytes. 0 if the kernel needs none.
  double masked_queries_;
  double mask_;
  /// The channels of the keys, and of the values, that the attention kernel gets.
  double kernel_keys_;
};

detail::Workload plain_workload(const llama::Config& config, const MicroBatch& batch);
detail::Workload fused_workload(const llama::Config& config, const MicroBatch& batch);

}  // namespace tandem::cli
