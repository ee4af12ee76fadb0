// Runs the decoder's own forward on the planner's symbols, and reads other models' costs.
#include "tandem/models/costs.h"

#include <cmath>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "cost/profile.h"
#include "io/file.h"
#include "io/text.h"
#include "models/cost_files.h"
#include "models/decoder_forward.h"
#include "nn/costs.h"

namespace tandem::models {
namespace {

namespace cost = detail::cost;
using cost::real;
using cost::Symbol;
using cost::Symbols;

constexpr std::int64_t kLargestCostsFileMib = 64;

struct SymbolMaker {
  cost::Affine linear(const char* /*name*/, std::int64_t in, std::int64_t out,
                      bool has_bias) const {
    return {tape.parameter(out, in), has_bias ? tape.parameter(1, out) : Symbol()};
  }
  static cost::Affine tied(const char* /*name*/, const Symbol& matrix) { return {matrix}; }
  Symbol gain(const char* /*name*/, std::int64_t width) const { return tape.parameter(1, width); }
  Symbol embedding(const char* /*name*/, std::int64_t rows, std::int64_t width,
                   std::optional<std::int64_t> /*padding*/) const {
    return tape.parameter(rows, width);
  }

  cost::Tape& tape;
};

/// `Costs`, as a table for the decoder. A rotary table has the shape [length, head size].
template <typename Costs>
struct SymbolTable : Costs {
  using Tensor = Symbol;
  using Affine = cost::Affine;

  static Symbol split_heads(const Symbol& x, const Symbol& /*cos*/) { return x; }
  static Symbol attention(const Symbol& query, const Symbol& key, const Symbol& value,
                          const Symbol& cos, std::int64_t window) {
    return cost::attention(query, key, value,
                           {std::llround(cos.rows), std::llround(cos.columns), window});
  }
};

template <typename Table, auto kLoss>
void run_decoder(cost::Tape& tape, const DecoderConfig& config, std::int64_t seq_len) {
  SymbolMaker make{tape};
  std::vector<BlockWeights<cost::Affine>> blocks;
  const auto root =
      make_decoder_weights<cost::Affine>(config, make, [&](const char*, std::int64_t) {
        tape.add_unit([&] { blocks.push_back(make_block_weights<cost::Affine>(config, make)); });
      });

  Symbols tokens;
  Symbols targets;
  for (int i = 0; i < tape.micro_batches(); ++i) {
    for (auto* ids : {&tokens, &targets})
      ids->push_back(
          tape.tensor(real(tape.job().micro_batch) * real(seq_len), 1, sizeof(std::int64_t)));
  }
  const auto rotary_for = [&](const Symbol& /*tokens*/) {
    tape.add({.launches = 8});
    const auto cos = tape.tensor(real(seq_len), real(config.head_dim), tape.job().width);
    return RotaryTables<Symbol>{cos, cos.like()};
  };
  const auto call_block = [&](std::int64_t number, const Symbol& x,
                              const RotaryTables<Symbol>& rotary) {
    return tape.call_unit(static_cast<int>(number), x, [&, number, rotary](const Symbol& input) {
      return block_forward<Table>(config, blocks[number], input, rotary);
    });
  };
  auto losses = decoder_forward<Table>(config, root, tokens, rotary_for, call_block);
  tape.begin_head();
  for (std::size_t i = 0; i < losses.size(); ++i)
    losses[i] = kLoss(losses[i], root.head, targets[i]);
  tape.finish(losses);
}

void check_seq_len(const char* call, std::int64_t seq_len) {
  if (seq_len < 1) throw Error("[", call, "] seq_len is ", seq_len, "; use 1 or more");
}

bool names_format(std::string_view text, std::string_view format) {
  return text.find(detail::concat('"', format, '"')) != std::string_view::npos;
}

}  // namespace

ModelCosts decoder_costs(const DecoderConfig& config, std::int64_t seq_len, Layers layers) {
  check_config(config);
  check_seq_len("decoder_costs", seq_len);
  const auto workload = [config, seq_len](const cost::Job& job, bool cuda) {
    return cost::trace_workload(job, cuda, [&](cost::Tape& tape) {
      if (job.plain_layers) {
        using Table = PlainLayers<SymbolTable<cost::LibtorchCosts>>;
        run_decoder<Table, Table::linear_cross_entropy>(tape, config, seq_len);
      } else {
        using Table = SymbolTable<cost::FusedCosts>;
        run_decoder<Table, Table::deferred_cross_entropy>(tape, config, seq_len);
      }
    });
  };
  return {std::make_shared<cost::Model>(cost::Model{workload, seq_len, layers == Layers::kPlain})};
}

double flops_per_token(const DecoderConfig& config, std::int64_t seq_len) {
  return cost::flops_per_sample(*decoder_costs(config, seq_len).model) / real(seq_len);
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
