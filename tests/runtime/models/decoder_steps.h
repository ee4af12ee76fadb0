#pragma once

#include <torch/types.h>

#include <vector>

#include "support/job.h"
#include "tandem/engine.h"
#include "tandem/models/decoder.h"
#include "tandem/optim.h"

namespace tandem::test {

/// Two micro-batches of 2 × 9 tokens below 37, which differ by rank and step. Each token follows
/// from the one before, so a model can learn them.
inline std::vector<models::MicroBatch> counting_batches(at::Device place, int step) {
  std::vector<models::MicroBatch> batches;
  for (int i = 0; i < 2; ++i) {
    const auto start = (11 * step) + (7 * world().rank()) + (17 * i);
    const auto ids = ((torch::arange(20) * 5) + start).remainder(37).view({2, 10}).to(place);
    const auto targets = ids.slice(1, 1).clone();
    targets[i][3].fill_(-100);
    batches.push_back({ids.slice(1, 0, -1), targets, torch::ones({2}, place)});
  }
  return batches;
}

/// One step on those.
inline StepStats train_on_counting(Engine& engine, models::Decoder& model, AdamW& optimizer,
                                   int step, bool by_layer) {
  const auto batches = counting_batches(engine.device(), step);
  if (by_layer) {
    models::accumulate(engine, model, batches);
  } else {
    for (const auto& batch : batches) models::accumulate(engine, model, {batch});
  }
  return engine.step(optimizer);
}

}  // namespace tandem::test
