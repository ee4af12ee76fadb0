#pragma once

#include <string>

#include "tandem/engine.h"
#include "tandem/optim.h"
#include "training/flags.h"
#include "training/report.h"

// From flags to the library's objects. All ranks make these calls.
namespace training {

/// For "fp32", "bf16" or "fp16".
at::ScalarType dtype_named(const std::string& name);

tandem::EngineOptions engine_options(const tandem::World& world, const Flags& flags);

/// Only parameters of two or more dimensions decay.
tandem::AdamW make_optimizer(const tandem::Engine& engine, double weight_decay);

/// Two lines on the model, the ranks and their memory with AdamW.
std::string describe_run(tandem::World& world, const tandem::Engine& engine);

/// Fills in the peaks of memory, with the work that is queued, and without waiting for it.
void measure_memory(tandem::World& world, StepMetrics& metrics);

}  // namespace training
