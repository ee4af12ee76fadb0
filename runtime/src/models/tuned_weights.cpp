#include "models/tuned_weights.h"

#include <cmath>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "io/text.h"
#include "models/decoder_weights.h"
#include "nn/lora_targets.h"
#include "tandem/error.h"
#include "tandem/name_patterns.h"

namespace tandem::models {
namespace {

constexpr std::int64_t kMostLoraRank = 1 << 16;

/// Lists a decoder's full names, in place of making its weights.
struct NameMaker {
  struct Layer {
    std::string weight;
  };

  Layer linear(const char* name, std::int64_t /*in*/, std::int64_t /*out*/, bool has_bias) {
    layers.push_back(prefix + name);
    if (has_bias) parameters.push_back(layers.back() + ".bias");
    return {weight(name)};
  }
  Layer tied(const char* name, const std::string& matrix) {
    tied_layer = prefix + name;
    tied_to = matrix;
    return {matrix};
  }
  std::string router(const char* name, std::int64_t /*in*/, std::int64_t /*count*/) {
    sparse_parts.push_back(prefix + name);
    return weight(name);
  }
  std::string experts(const char* name, std::int64_t /*count*/, std::int64_t /*in*/,
                      std::int64_t /*out*/) {
    sparse_parts.push_back(prefix + name);
    return parameters.emplace_back(prefix + name);
  }
  std::string gain(const char* name, std::int64_t /*width*/) { return weight(name); }
  std::string embedding(const char* name, std::int64_t /*rows*/, std::int64_t /*width*/,
                        std::optional<std::int64_t> /*padding*/) {
    return weight(name);
  }
  std::string weight(const char* name) {
    return parameters.emplace_back(prefix + name + ".weight");
  }

  std::string prefix;
  std::vector<std::string> parameters;
  /// The linear ones that own their weights.
  std::vector<std::string> layers;
  /// The routers and the stacked experts.
  std::vector<std::string> sparse_parts;
  /// A tied head, and the weight that it shares.
  std::string tied_layer;
  std::string tied_to;
};

NameMaker list_names(const DecoderConfig& config) {
  NameMaker names;
  make_decoder_weights<NameMaker::Layer>(config, names, [&](const char* list, std::int64_t number) {
    names.prefix = detail::concat(list, ".", number, ".");
    make_block_weights<NameMaker::Layer>(config, number, names);
    names.prefix.clear();
  });
  return names;
}

void check_tuning(const Tuning& tuning) {
  if (tuning.lora_rank < 0 || tuning.lora_rank > kMostLoraRank) {
    throw Error("--lora-rank is ", tuning.lora_rank, "; use 1 to ", kMostLoraRank,
                ", or 0 for no LoRA");
  }
  if (tuning.lora_rank == 0) {
    if (!tuning.lora_alpha && tuning.lora_targets.empty()) return;
    throw Error(tuning.lora_alpha ? "--lora-alpha" : "--lora-targets", " needs --lora-rank");
  }
  if (!(tuning.alpha() > 0) || std::isinf(tuning.alpha()))
    throw Error("--lora-alpha is ", tuning.alpha(), "; use a positive number");
}

void refuse_sparse_targets(const NameMaker& names, const Tuning& tuning) {
  constexpr std::string_view kJoined = "gate_up_proj";
  auto parts = names.sparse_parts;
  // Folders, and recipes for other trainers, name the two halves.
  for (const auto& name : names.sparse_parts) {
    if (!name.ends_with(kJoined)) continue;
    for (const auto* half : {"gate_proj", "up_proj"})
      parts.push_back(name.substr(0, name.size() - kJoined.size()) + half);
  }
  for (const auto& pattern : tuning.lora_targets) {
    NamePatterns target("--lora-targets", {pattern});
    for (const auto& part : parts) {
      if (!target.match(part)) continue;
      throw Error("--lora-targets '", pattern, "' matches '", part,
                  "', but experts and routers take no adapters; name only linear layers, as in "
                  "'self_attn', or leave the flag out for all of those in the blocks");
    }
  }
}

std::vector<std::string> lora_targets(const NameMaker& names, const Tuning& tuning) {
  if (tuning.lora_rank == 0) return {};
  refuse_sparse_targets(names, tuning);
  NamePatterns targets("--lora-targets", tuning.lora_targets.empty()
                                             ? std::vector<std::string>{detail::kDefaultLoraTarget}
                                             : tuning.lora_targets);
  if (!names.tied_layer.empty() && targets.match(names.tied_layer)) {
    throw Error("--lora-targets matches '", names.tied_layer, "', whose weight is also '",
                names.tied_to, "', so its adapter could not be merged; leave it out");
  }
  std::vector<std::string> layers;
  for (const auto& layer : names.layers) {
    if (targets.match(layer)) layers.push_back(layer);
  }
  try {
    targets.check_all_matched();
  } catch (const Error& error) {
    throw Error(error.what(), ". Only linear layers take adapters, by default all in the blocks");
  }
  return layers;
}

}  // namespace

TunedWeights select_tuned(const DecoderConfig& config, const Tuning& tuning) {
  check_tuning(tuning);
  const auto names = list_names(config);
  TunedWeights tuned{.lora_rank = tuning.lora_rank};
  NamePatterns patterns("--freeze", tuning.freeze);
  for (const auto& name : names.parameters) {
    if (patterns.match(name)) tuned.frozen.insert(name);
  }
  if (!names.tied_layer.empty() && patterns.match(names.tied_layer + ".weight"))
    tuned.frozen.insert(names.tied_to);
  bool trains = tuning.lora_rank == 0 && tuned.frozen.size() < names.parameters.size();

  for (const auto& layer : lora_targets(names, tuning)) {
    const bool holds_a = patterns.match(layer + ".lora_A.weight");
    // With B held at 0, an adapter could never add anything.
    if (patterns.match(layer + ".lora_B.weight") || tuned.frozen.contains(layer + ".weight"))
      continue;
    tuned.adapted.insert(layer);
    if (holds_a) tuned.frozen.insert(layer + ".lora_A.weight");
    trains = true;
  }
  patterns.check_all_matched();
  if (!trains) throw Error("--freeze leaves nothing to train; use narrower patterns");
  if (tuning.lora_rank > 0) tuned.frozen.insert(names.parameters.begin(), names.parameters.end());
  return tuned;
}

}  // namespace tandem::models
