#pragma once

#include <optional>
#include <string>

#include "flags.h"
#include "model.h"
#include "report.h"
#include "tandem/data_loader.h"
#include "tandem/engine.h"
#include "tandem/optim.h"

// From flags to the library's objects. All ranks make these calls.
namespace llama {

struct Data {
  tandem::DataLoader training;
  std::optional<tandem::DataLoader> validation;
  std::int64_t tokens_per_step;
  bool is_text;
};

Data open_data(tandem::World& world, const Flags& flags, const Config& config);

tandem::EngineOptions engine_options(const tandem::World& world, const Flags& flags);

/// Builds the model a block at a time, shards it, and loads its weights if it has any.
Llama build_sharded(tandem::Engine& engine, const ModelSource& source, const Flags& flags);

/// Only matrices and embeddings decay.
tandem::AdamW make_optimizer(const tandem::Engine& engine, double weight_decay);

/// A line on the model and the ranks.
std::string describe_run(const tandem::World& world, const tandem::Engine& engine);

/// Fills in the peaks of memory.
void measure_memory(tandem::World& world, StepMetrics& metrics);

}  // namespace llama
