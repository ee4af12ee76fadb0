#pragma once

#include <torch/nn/module.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tandem/engine.h"

// LoRA adapters as the folders that peft loads.
namespace tandem::models {

struct ModelSource;

struct AdapterOptions {
  /// The folder of the base model, or its name at Hugging Face, for peft to load it from.
  std::string base_model;
  /// peft's name for the kind of model, such as "CAUSAL_LM"; empty for any other.
  std::string task_type;
  /// Returns the name that a layer has in Python, if that is not its name here.
  std::function<std::string(const std::string&)> rename;
  /// fp32, bf16 or fp16.
  at::ScalarType dtype = at::kFloat;
  /// The contents, by name, of files to write beside the adapters, such as the tokenizer's. A
  /// config.json is left out, since transformers would then look for the base in this folder.
  std::map<std::string, std::string> files;
  /// peft generates with the stop tokens of the base. If generation_config.json among `files` has
  /// others than these, the export says how to use them.
  std::optional<std::vector<std::int64_t>> base_stop_tokens;
  /// The base's branch, tag or commit at Hugging Face; empty for the main one.
  std::string revision;
};

/// For a decoder that starts from `source`. With random weights it has no `base_model`. Local.
AdapterOptions adapter_options(const ModelSource& source);

/// Writes the adapters of `model`, which is attached to `engine`, with their adapter_config.json.
/// It throws where `check_adapter`, `prepare_adapter_export` or `export_weights` would, and then
/// leaves an earlier export as it is. All ranks call it.
void export_adapter(Engine& engine, const torch::nn::Module& model,
                    const std::filesystem::path& folder, const AdapterOptions& options = {});

/// Throws if `model` has no adapters, or if anything else in it trains. Local.
void check_adapter(const Engine& engine, const torch::nn::Module& model);

/// Makes `folder`, and throws now if it holds a whole model, or files that are from no earlier
/// export and would be replaced. All ranks call it.
void prepare_adapter_export(World& world, const std::filesystem::path& folder,
                            const AdapterOptions& options = {});

}  // namespace tandem::models
