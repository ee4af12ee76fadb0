// Runs the decoder's own forward on the planner's symbols, and reads other models' costs.
#include "tandem/models/costs.h"

#include <array>
#include <cstddef>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "cost/profile.h"
#include "io/file.h"
#include "io/text.h"
#include "models/cost_files.h"
#include "models/decoder_forward.h"
#include "models/decoder_symbols.h"
#include "models/embedding_units.h"
#include "models/tuned_weights.h"
#include "nn/costs.h"
#include "nn/expert_costs.h"

namespace tandem::models {
namespace {

namespace cost = detail::cost;
using cost::real;
using cost::Symbol;
using cost::Symbols;

constexpr std::int64_t kLargestCostsFileMib = 64;

cost::ExpertLayer expert_layer(const SparseWeights<Symbol>& weights, const DecoderConfig& config) {
  return {weights.router, weights.gate_up, weights.down, config.num_experts_per_tok,
          config.hidden_act == Activation::kGelu ? cost::GateKind::kGelu : cost::GateKind::kSilu};
}

/// What the decoder's two tables on symbols share. They are the twins of tensor_tables.h.
template <typename Costs>
struct SymbolTable : Costs {
  using Tensor = Symbol;
  using Affine = cost::Affine;

  static Symbol scale(const Symbol& x, double /*factor*/) { return cost::LibtorchCosts::scale(x); }
  static Symbol rms_norm(const Symbol& x, const Norm<Symbol>& norm) {
    return Costs::rms_norm(x, norm.gain, norm.offset);
  }
  static Symbol attention(const Symbol& query, const Symbol& key, const Symbol& value,
                          const Positions<Symbol>& positions, const Heads<Symbol>& heads) {
    const double keys = real(heads.keys) * real(heads.size);
    return cost::split_attention(query.reshaped(real(heads.queries) * real(heads.size)),
                                 key.reshaped(keys), value.reshaped(keys),
                                 {positions.documents.front(), heads.size, heads.window});
  }
};

struct LibtorchSymbols : SymbolTable<cost::LibtorchCosts> {
  static Symbol activate(const Symbol& x, Activation /*activation*/) { return silu(x); }
  static Symbol split_heads(const Symbol& x, std::int64_t size) { return x.reshaped(real(size)); }
  static Routed<Symbol> experts(const Symbol& x, const SparseWeights<Symbol>& weights,
                                const DecoderConfig& config) {
    const auto result = cost::plain_experts(x, expert_layer(weights, config));
    return {result.output, result.router_logits};
  }
};

struct FusedSymbols : SymbolTable<cost::FusedCosts> {
  static std::array<Symbol, 2> add_norm_linear(const Symbol& x, const Symbol& branch,
                                               const Norm<Symbol>& norm,
                                               const std::vector<Affine>& layers) {
    return cost::FusedCosts::add_norm_linear(x, branch, norm.gain, norm.offset, layers);
  }
  static std::pair<Symbol, Routed<Symbol>> add_norm_experts(const Symbol& x, const Symbol& branch,
                                                            const Norm<Symbol>& norm,
                                                            const SparseWeights<Symbol>& weights,
                                                            const DecoderConfig& config) {
    const auto result =
        cost::add_norm_experts(x, branch, norm.gain, norm.offset, expert_layer(weights, config));
    return {result.stream, {result.output, result.router_logits}};
  }
  static std::array<Symbol, 3> rotary_heads(const Symbol& joined,
                                            const Positions<Symbol>& /*positions*/,
                                            const Heads<Symbol>& heads) {
    return cost::FusedCosts::rotary_heads(joined, {heads.keys, heads.size, heads.query_norm.gain,
                                                   heads.key_norm.gain, heads.query_norm.offset});
  }
  static Symbol gated_linear(const Symbol& gate_and_up, Activation activation,
                             const Affine& layer) {
    return activation == Activation::kGelu ? geglu_linear(gate_and_up, layer)
                                           : swiglu_linear(gate_and_up, layer);
  }
};

template <typename Table, auto kLoss>
void run_decoder(cost::Tape& tape, const DecoderConfig& config, const DecoderSymbols& weights,
                 std::int64_t seq_len) {
  const auto call_outer = [&](int unit, const Symbol& x, const cost::Tape::Forward& forward) {
    return weights.has_embedding_units ? tape.call_unit(unit, x, forward) : forward(x);
  };
  const int first_block = weights.has_embedding_units ? 1 : 0;

  const double part = real(tape.job().part_of(seq_len));
  Symbols tokens;
  Symbols targets;
  for (int i = 0; i < tape.micro_batches(); ++i) {
    for (auto* ids : {&tokens, &targets})
      ids->push_back(tape.tensor(real(tape.job().micro_batch) * part, 1, sizeof(std::int64_t)));
  }
  const auto positions_for = [&](std::size_t /*micro_batch*/, const Rope& /*rope*/) {
    tape.add({.launches = 8});
    const auto cos = tape.tensor(part, real(rotary_size(config)), tape.job().width);
    return Positions<Symbol>{cos, cos.like(), {seq_len}};  // each row is one document
  };
  const auto call_embedding = [&](const Symbol& ids, const cost::Tape::Forward& embed) {
    return call_outer(0, ids, embed);
  };
  const auto call_block = [&](std::int64_t number, std::size_t /*micro_batch*/, const Symbol& x,
                              const Positions<Symbol>& positions) {
    const int unit = first_block + static_cast<int>(number);
    // A second forward, in backward, finds nobody waiting for the logits.
    const auto logits = std::make_shared<Symbol>();
    auto y = tape.call_unit(
        unit, x, [&, number, positions, wanted = std::weak_ptr(logits)](const Symbol& input) {
          const auto result =
              block_forward<Table>(config, number, weights.blocks[number], input, positions);
          if (const auto place = wanted.lock()) *place = result.router_logits;
          return result.output;
        });
    if (!logits->defined()) return y;
    return cost::count_routing(y, *logits, config.router_aux_loss_coef > 0);
  };
  const auto loss = [&](const Symbol& hidden) {
    return kLoss(hidden, weights.root.head, config.final_logit_softcapping.value_or(0));
  };
  auto losses = decoder_forward<Table>(config, weights.root, tokens, positions_for, call_embedding,
                                       call_block);
  if (!weights.has_embedding_units) tape.begin_head();
  for (auto& each : losses)
    each = call_outer(first_block + static_cast<int>(weights.blocks.size()), each, loss);
  tape.begin_head();
  tape.finish(losses);
}

cost::Model decoder_model(const DecoderConfig& config, std::int64_t seq_len, Layers layers,
                          const Tuning& tuning, EmbeddingUnits choice) {
  const auto workload = [config, seq_len, choice, tuned = select_tuned(config, tuning)](
                            const cost::Job& job, bool cuda) {
    const bool has_units = makes_embedding_units(config, tuned, choice, job);
    return cost::trace_workload(job, cuda, [&](cost::Tape& tape) {
      const auto weights = make_decoder_symbols(tape, config, tuned, has_units);
      if (job.plain_layers) {
        using Table = PlainLayers<LibtorchSymbols>;
        run_decoder<Table, Table::linear_cross_entropy>(tape, config, weights, seq_len);
      } else {
        run_decoder<FusedSymbols, FusedSymbols::deferred_cross_entropy>(tape, config, weights,
                                                                        seq_len);
      }
    });
  };
  return {.workload = workload,
          .seq_len = seq_len,
          .plain_layers = layers == Layers::kPlain,
          .experts = sparse_layer_count(config) > 0 ? config.num_experts : 1,
          .heads = config.num_attention_heads};
}

void check_seq_len(const char* call, std::int64_t seq_len) {
  if (seq_len < 1) throw Error("[", call, "] seq_len is ", seq_len, "; use 1 or more");
}

bool names_format(std::string_view text, std::string_view format) {
  return text.find(detail::concat('"', format, '"')) != std::string_view::npos;
}

}  // namespace

ModelCosts decoder_costs(const DecoderConfig& config, std::int64_t seq_len, Layers layers,
                         const Tuning& tuning, EmbeddingUnits embedding_units) {
  check_config(config);
  check_embedding_units(config, embedding_units);
  check_seq_len("decoder_costs", seq_len);
  auto model = decoder_model(config, seq_len, layers, tuning, embedding_units);
  if (tuning.lora_rank == 0 && tuning.freeze.empty()) {
    model.with_lora = std::make_shared<cost::Model>(decoder_model(
        config, seq_len, layers, {.lora_rank = cost::kUsualLoraRank}, embedding_units));
  }
  return {std::make_shared<cost::Model>(std::move(model))};
}

double flops_per_token(const DecoderConfig& config, std::int64_t seq_len, const Tuning& tuning) {
  const auto costs = decoder_costs(config, seq_len, Layers::kFused, tuning, EmbeddingUnits::kNever);
  return cost::flops_per_sample(*costs.model) / real(seq_len);
}

// By its text, so that a file with broken JSON gets the error of the reader that it was meant for.
bool is_costs_file(const std::filesystem::path& path) {
  if (std::error_code ignored; !std::filesystem::is_regular_file(path, ignored)) return false;
  const auto text = detail::InputFile(path).head(1 << 20);
  return names_format(text, cost::kProfileFormat) || names_format(text, kOperationsFormat);
}

ModelCosts read_costs(const std::filesystem::path& file, std::int64_t seq_len) {
  check_seq_len("read_costs", seq_len);
  const auto text = detail::read_text(file, kLargestCostsFileMib);
  try {
    return {std::make_shared<cost::Model>(names_format(text, cost::kProfileFormat)
                                              ? cost::profiled_model(cost::parse_profile(text))
                                              : listed_model(text, seq_len))};
  } catch (const std::exception& error) {
    throw Error("'", file.string(), "': ", error.what());
  }
}

}  // namespace tandem::models
