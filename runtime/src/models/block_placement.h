#pragma once

#include <torch/nn/module.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>

#include "tandem/engine.h"

namespace tandem::models {

/// How a model takes in its blocks: as they are, or with an engine as units.
struct BlockPlacement {
  Engine* engine = nullptr;
  /// How many of the first are recomputed.
  std::int64_t recompute = 0;

  /// Registers the model's block `number` in `parent`, and returns a function that calls it.
  template <typename Signature, typename Block>
  std::function<Signature> add(torch::nn::Module& parent, std::shared_ptr<Block> block,
                               std::int64_t number) const {
    const auto add_as = [&](const auto& module) -> std::function<Signature> {
      parent.register_module(std::to_string(parent.children().size()), module);
      return [module](const auto&... tensors) { return module->forward(tensors...); };
    };
    if (engine == nullptr) return add_as(block);
    return add_as(engine->shard(std::move(block), {.recompute = number < recompute}).ptr());
  }
};

}  // namespace tandem::models
