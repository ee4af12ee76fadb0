// From the names in a model's folder to the decoder's.
#include <string>
#include <string_view>

#include "tandem/models/decoder.h"
#include "tandem/models/expert_layout.h"
#include "tandem/weights.h"

namespace tandem::models {
namespace {

// A multimodal checkpoint has the text model below one of these.
std::string without_language_model(const std::string& stored) {
  for (const std::string_view outer : {"language_model.", "model.language_model."}) {
    if (!stored.starts_with(outer)) continue;
    const auto inner = stored.substr(outer.size());
    return inner.starts_with("model.") || inner.starts_with("lm_head.") ? inner : "model." + inner;
  }
  return stored;
}

bool is_for_vision(std::string_view stored) {
  constexpr std::string_view kModel = "model.";
  if (stored.starts_with(kModel)) stored.remove_prefix(kModel.size());
  return stored.starts_with("vision_tower.") || stored.starts_with("multi_modal_projector.");
}

// transformers takes Mixtral's name for the layer in either layout.
std::string with_mlp(std::string stored) {
  constexpr std::string_view kSparse = ".block_sparse_moe.";
  const auto place = stored.find(kSparse);
  if (place != std::string::npos) stored.replace(place, kSparse.size(), ".mlp.");
  return stored;
}

}  // namespace

void load_weights(Engine& engine, const ModelSource& source) {
  if (!source.weights) return;
  ImportOptions options{.parts = separate_experts(source.files)};
  options.ignore = [&](const std::string& name) {
    // Older files store the rotary table, which follows from the configuration.
    return name.ends_with("rotary_emb.inv_freq") || (source.is_multimodal && is_for_vision(name));
  };
  if (source.is_multimodal) options.rename = without_language_model;
  if (options.parts) options.rename = with_mlp;
  import_weights(engine, *source.weights, options);
}

}  // namespace tandem::models
