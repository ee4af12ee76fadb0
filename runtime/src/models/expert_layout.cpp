#include "tandem/models/expert_layout.h"

#include <array>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "io/json.h"
#include "io/text.h"

namespace tandem::models {
namespace {

/// What a family's files call a block's sparse layer, and each expert's matrices.
struct SeparateNames {
  std::string_view model_type;
  std::string_view layer;
  std::string_view gate;
  std::string_view up;
  std::string_view down;
};

constexpr std::array<SeparateNames, 2> kSeparateNames = {{
    {"qwen3_moe", "mlp", "gate_proj", "up_proj", "down_proj"},
    {"mixtral", "block_sparse_moe", "w1", "w3", "w2"},
}};

std::vector<WeightPart> expert_parts(const SeparateNames& names, const std::string& name,
                                     at::IntArrayRef shape) {
  constexpr std::string_view kLayer = ".mlp.";
  const auto place = name.rfind(kLayer);
  if (place == std::string::npos) return {};
  const auto layer = detail::concat(name.substr(0, place), ".", names.layer, ".");
  const auto rest = name.substr(place + kLayer.size());
  if (rest == "gate.weight" && layer + rest != name) return {{layer + rest, shape.vec()}};

  std::vector<std::string_view> matrices;
  if (rest == "experts.gate_up_proj") matrices = {names.gate, names.up};
  if (rest == "experts.down_proj") matrices = {names.down};
  std::vector<WeightPart> parts;
  for (std::int64_t expert = 0; shape.size() == 3 && expert < shape[0]; ++expert) {
    for (const auto matrix : matrices) {
      parts.push_back({detail::concat(layer, "experts.", expert, ".", matrix, ".weight"),
                       {shape[1] / std::ssize(matrices), shape[2]}});
    }
  }
  return parts;
}

}  // namespace

WeightParts separate_experts(const Texts& files) {
  const auto config = files.find("config.json");
  if (config == files.end()) return {};
  const auto json = detail::parse_json_or_null(config->second);
  if (!json.contains("model_type")) return {};
  for (const auto& names : kSeparateNames) {
    if (json["model_type"] == std::string(names.model_type))
      return std::bind_front(expert_parts, names);
  }
  return {};
}

}  // namespace tandem::models
