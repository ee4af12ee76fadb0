#include "tandem/models/adapter.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <string_view>
#include <system_error>

#include "engine/state_dict.h"
#include "io/json.h"
#include "io/text.h"
#include "models/model_files.h"
#include "tandem/expert_weights.h"
#include "tandem/log.h"
#include "tandem/lora.h"
#include "tandem/models/model_source.h"
#include "tandem/weights.h"
#include "world_state.h"

namespace tandem::models {
namespace {

constexpr const char* kAdapterConfig = "adapter_config.json";
constexpr const char* kAdapterWeights = "adapter_model.safetensors";
constexpr const char* kStopTokensFile = "generation_config.json";

using AdaptedLayers = std::vector<nn::AdaptedLayer>;

std::string name_in_python(const std::string& name, const AdapterOptions& options) {
  return options.rename ? options.rename(name) : name;
}

std::string last_part_of(const std::string& name) { return name.substr(name.rfind('.') + 1); }

/// From the names of the adapters' parameters to those in peft's file.
Texts adapter_tensors(const AdaptedLayers& layers, const AdapterOptions& options) {
  Texts names;
  for (const auto& each : layers) {
    for (const char* matrix : {".lora_A.weight", ".lora_B.weight"})
      names[each.name + matrix] = "base_model.model." + name_in_python(each.name, options) + matrix;
  }
  return names;
}

// peft adapts every module whose name ends with a target. Other tools expect short ones, such as
// "q_proj", but those are right only if all such modules have adapters. A base whose names differ
// from ours may have modules that we do not know of, such as a vision tower's.
std::set<std::string> target_modules(const torch::nn::Module& model, const AdaptedLayers& layers,
                                     const AdapterOptions& options) {
  std::set<std::string> adapted;
  for (const auto& each : layers) adapted.insert(each.name);
  std::set<std::string> ambiguous;
  for (const auto& module : model.named_modules("", /*include_self=*/false)) {
    if (!adapted.contains(module.key())) ambiguous.insert(last_part_of(module.key()));
  }
  // It also takes these for the matrices of all experts.
  if (std::ranges::any_of(model.parameters(), holds_experts))
    ambiguous.insert({"gate_proj", "up_proj", "down_proj"});
  std::set<std::string> targets;
  for (const auto& name : adapted) {
    const bool needs_whole = options.rename || ambiguous.contains(last_part_of(name));
    targets.insert(needs_whole ? name_in_python(name, options) : last_part_of(name));
  }
  return targets;
}

// Some readers of the file take only whole numbers for it.
detail::OrderedJson alpha_of(const nn::Affine& layer) {
  const double alpha = layer.lora_scale * static_cast<double>(layer.lora_a.size(0));
  const std::int64_t whole = std::llround(alpha);
  const bool is_whole =
      static_cast<double>(whole) / static_cast<double>(layer.lora_a.size(0)) == layer.lora_scale;
  return is_whole ? detail::OrderedJson(whole) : detail::OrderedJson(alpha);
}

std::string adapter_config(const torch::nn::Module& model, const AdaptedLayers& layers,
                           const AdapterOptions& options) {
  using detail::OrderedJson;
  const auto text_or_null = [](const std::string& text) {
    return text.empty() ? OrderedJson() : OrderedJson(text);
  };
  const auto& first = layers.front().layer;
  OrderedJson config = {{"peft_type", "LORA"},
                        {"task_type", text_or_null(options.task_type)},
                        {"base_model_name_or_path", text_or_null(options.base_model)},
                        {"revision", text_or_null(options.revision)},
                        {"r", first.lora_a.size(0)},
                        {"lora_alpha", alpha_of(first)},
                        {"lora_dropout", 0.0},
                        {"target_modules", target_modules(model, layers, options)},
                        {"bias", "none"},
                        {"fan_in_fan_out", false},
                        {"inference_mode", true}};
  for (const auto& [name, layer] : layers) {
    const auto pattern = "^" + name_in_python(name, options);
    if (layer.lora_a.size(0) != first.lora_a.size(0))
      config["rank_pattern"][pattern] = layer.lora_a.size(0);
    if (alpha_of(layer) != alpha_of(first)) config["alpha_pattern"][pattern] = alpha_of(layer);
  }
  return detail::dump_json(config, 2) + "\n";
}

ExportOptions adapter_export(const AdapterOptions& options, const std::string& config) {
  ExportOptions result{.dtype = options.dtype,
                       .files = options.files,
                       .merge_adapters = false,
                       .file_name = kAdapterWeights};
  result.files.erase("config.json");
  result.files[kAdapterConfig] = config;
  return result;
}

void refuse_whole_model(detail::WorldState& world, const std::filesystem::path& folder) {
  world.host().all_or_none("export_adapter", [&] {
    if (world.rank() != 0) return;
    for (const char* name : {"config.json", "model.safetensors", "model.safetensors.index.json"}) {
      if (std::error_code absent; !std::filesystem::exists(folder / name, absent)) continue;
      throw Error("'", folder.string(), "' holds ", name,
                  ", which is a whole model's; give the adapter a folder of its own");
    }
  });
}

// eos_token_id is absent, null, a token or a list of them.
std::vector<std::int64_t> stop_tokens_in(std::string_view settings) {
  const auto json = detail::parse_json_or_null(settings);
  std::vector<std::int64_t> tokens;
  if (!json.contains("eos_token_id")) return tokens;
  for (const auto& token : json["eos_token_id"]) {
    if (token.is_number_integer()) tokens.push_back(token.get<std::int64_t>());
  }
  return tokens;
}

void mention_stop_tokens(const std::filesystem::path& folder, const AdapterOptions& options) {
  const auto settings = options.files.find(kStopTokensFile);
  if (!options.base_stop_tokens || settings == options.files.end()) return;
  for (const auto token : stop_tokens_in(settings->second)) {
    if (std::ranges::count(*options.base_stop_tokens, token) > 0) continue;
    log::info(detail::concat("the base model does not stop at token ", token,
                             ", as the data does. With peft, call generate with generation_config="
                             "GenerationConfig.from_pretrained('",
                             folder.string(), "')"));
    return;
  }
}

}  // namespace

AdapterOptions adapter_options(const ModelSource& source) {
  AdapterOptions options{.task_type = "CAUSAL_LM", .files = source.files};
  if (!source.weights) return options;
  options.base_model = source.name;
  std::error_code absent;
  if (const auto at = source.name.find('@');
      at != std::string::npos && !std::filesystem::exists(source.name, absent)) {
    options.base_model = source.name.substr(0, at);
    options.revision = source.name.substr(at + 1);
  }
  if (source.is_multimodal) {
    options.rename = [source](const std::string& layer) {
      return source.name_in_transformers(layer);
    };
  }
  const auto settings = *source.weights / kStopTokensFile;
  options.base_stop_tokens = stop_tokens_in(read_model_file(
      std::filesystem::exists(settings, absent) ? settings : *source.weights / "config.json"));
  return options;
}

void check_adapter(const Engine& engine, const torch::nn::Module& model) {
  const auto adapters = adapter_tensors(nn::adapted_layers(model), {});
  if (adapters.empty()) {
    throw Error(
        "[export_adapter] the model has no LoRA adapters; add them (--lora-rank, or nn::add_lora), "
        "or export the whole model");
  }
  const auto refuse = [](const std::string& name) {
    throw Error("[export_adapter] '", name,
                "' changes in training, but peft would take it from the base; freeze it, or export "
                "the whole model");
  };
  for (const auto& parameter : engine.named_parameters()) {
    if (!adapters.contains(parameter.name)) refuse(parameter.name);
  }
  for (const auto& module : model.named_modules("", /*include_self=*/false)) {
    if (module.value()->is_training() &&
        module.value()->named_buffers(false).contains("running_mean"))
      refuse(module.key() + ".running_mean");
  }
}

void prepare_adapter_export(World& world, const std::filesystem::path& folder,
                            const AdapterOptions& options) {
  refuse_whole_model(*world.state(), folder);
  prepare_export(world, folder, adapter_export(options, ""));
}

void export_adapter(Engine& engine, const torch::nn::Module& model,
                    const std::filesystem::path& folder, const AdapterOptions& options) {
  const detail::StateDict state(engine);
  if (!state.is_sharded()) return;
  state.check_idle("export_adapter");
  check_adapter(engine, model);
  refuse_whole_model(state.world(), folder);
  const auto layers = nn::adapted_layers(model);
  auto what = adapter_export(options, adapter_config(model, layers, options));
  what.rename = [names = adapter_tensors(layers, options)](const std::string& name) {
    const auto found = names.find(name);
    return found == names.end() ? std::nullopt : std::optional(found->second);
  };
  export_weights(engine, folder, what);
  if (state.world().rank() == 0) mention_stop_tokens(folder, options);
}

}  // namespace tandem::models
