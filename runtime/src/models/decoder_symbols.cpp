#include "models/decoder_symbols.h"

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "io/text.h"

namespace tandem::models {
namespace {

namespace cost = detail::cost;
using cost::Symbol;

/// The twin of `ParameterMaker`.
struct SymbolMaker {
  cost::Affine linear(const char* name, std::int64_t in, std::int64_t out, bool has_bias) const {
    cost::Affine layer;
    add([&] {
      layer.weight = parameter(name, ".weight", out, in);
      if (std::string_view(name) == kHeadName) tape.mark_embedding(layer.weight);
      if (has_bias) layer.bias = parameter(name, ".bias", 1, out);
      if (!tuned.adapted.contains(prefix + name)) return;
      layer.lora_a = parameter(name, ".lora_A.weight", tuned.lora_rank, in);
      layer.lora_b = parameter(name, ".lora_B.weight", out, tuned.lora_rank);
    });
    return layer;
  }
  static cost::Affine tied(const char* /*name*/, const Symbol& matrix) { return {matrix}; }
  Symbol router(const char* name, std::int64_t in, std::int64_t count) const {
    return parameter(name, ".weight", count, in);
  }
  Symbol experts(const char* name, std::int64_t count, std::int64_t in, std::int64_t out) const {
    return tape.experts(count, chosen, out, in, tuned.frozen.contains(prefix + name));
  }
  Symbol gain(const char* name, std::int64_t width) const {
    return parameter(name, ".weight", 1, width);
  }
  Symbol embedding(const char* name, std::int64_t rows, std::int64_t width,
                   std::optional<std::int64_t> /*padding*/) const {
    Symbol matrix;
    add([&] { matrix = parameter(name, ".weight", rows, width); });
    tape.mark_embedding(matrix);
    return matrix;
  }
  Symbol parameter(const char* name, const char* suffix, std::int64_t rows,
                   std::int64_t columns) const {
    return tape.parameter(rows, columns, tuned.frozen.contains(prefix + name + suffix));
  }
  void add(const std::function<void()>& build) const {
    if (!makes_units) return build();
    tape.add_unit(build, /*is_recomputable=*/false);
  }

  cost::Tape& tape;
  const TunedWeights& tuned;
  /// Of the names, such as "model.layers.3.".
  std::string prefix;
  /// Whether each embedding and linear layer is a unit.
  bool makes_units = false;
  /// How many experts a token goes to.
  std::int64_t chosen = 0;
};

}  // namespace

DecoderSymbols make_decoder_symbols(cost::Tape& tape, const DecoderConfig& config,
                                    const TunedWeights& tuned, bool has_embedding_units) {
  DecoderSymbols symbols{.has_embedding_units = has_embedding_units};
  const auto add_block = [&](const char* list, std::int64_t number) {
    const SymbolMaker make{.tape = tape,
                           .tuned = tuned,
                           .prefix = detail::concat(list, ".", number, "."),
                           .chosen = config.num_experts_per_tok};
    tape.add_unit([&] {
      symbols.blocks.push_back(make_block_weights<cost::Affine>(config, number, make));
      mark_joined_matrices(config, symbols.blocks.back(),
                           [&](const Symbol& weight, const std::vector<std::int64_t>& rows) {
                             tape.mark_joined(weight, rows);
                           });
      if (tape.job().plain_layers) return;
      for (const auto& joined : product_weights(symbols.blocks.back())) tape.allow_fp8(joined);
    });
  };
  const SymbolMaker make{tape, tuned, "", has_embedding_units};
  symbols.root = make_decoder_weights<cost::Affine>(config, make, add_block);
  return symbols;
}

}  // namespace tandem::models
