#pragma once

#include <cstdint>

#include "cost/tape.h"
#include "nn/row_costs.h"

// The costs of the calls of tandem/experts.h, under their names, if routing is even.
namespace tandem::detail::cost {

/// The last two weights are from `Tape::experts`.
struct ExpertLayer {
  Symbol router;
  Symbol gate_up;
  Symbol down;
  std::int64_t top_k = 1;
  GateKind gate = GateKind::kSilu;
};

/// A rank's rows, if each set of experts is chosen as often as any other.
struct EvenRouting {
  EvenRouting(const Symbol& x, const ExpertLayer& layer);

  /// Whether the experts are shared out among ranks.
  bool is_shared;
  double top_k;
  double tokens;
  /// Those that its tokens make.
  double choices;
  double own_experts;
  /// A token goes once to each rank that has any of its experts.
  double sent;
  /// The tokens that arrive, and their choices of its experts. Both grow with `Job::expert_load`.
  double received;
  double own_choices;
};

/// An all-to-all within an expert group, in which `rows` arrive. No derivative.
Symbol send_rows(const Symbol& x, double rows);
/// One product of each of a rank's experts with its rows.
Work expert_products(const Symbol& weights, const EvenRouting& routing, bool is_one_kernel);
/// The exchange of the counts of tokens within an expert group, which the host waits for.
void count_tokens(Tape& tape, const EvenRouting& routing);

struct ExpertSymbols {
  Symbol output;
  Symbol router_logits;
  Symbol stream;
};

/// Without a `gain` it is `nn::experts`.
ExpertSymbols add_norm_experts(const Symbol& x, const Symbol& branch, const Symbol& gain,
                               double gain_offset, const ExpertLayer& layer);
ExpertSymbols plain_experts(const Symbol& x, const ExpertLayer& layer);

/// `AuxiliaryLoss::add`, after the block whose result is `x`. Returns `x`, whose gradient passes
/// just when the logits get theirs.
Symbol count_routing(const Symbol& x, const Symbol& router_logits, bool has_loss);

}  // namespace tandem::detail::cost
