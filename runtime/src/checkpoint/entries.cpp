#include "checkpoint/entries.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cstring>

#include "device/device.h"
#include "engine/engine_state.h"
#include "engine/random_state.h"
#include "hash.h"

namespace tandem::detail {
namespace {

constexpr const char* kGenerators[] = {"/cpu", "/cuda"};

/// Reaches a count that libtorch shows only to subclasses.
struct SchedulerSteps : torch::optim::LRScheduler {
  static unsigned& of(LRScheduler& scheduler) { return scheduler.*&SchedulerSteps::step_count_; }
};

std::int64_t bytes_of(const at::Tensor& tensor) { return tensor.numel() * tensor.element_size(); }

void plan_own(Restore& restore, const std::string& key, const at::Tensor& tensor) {
  restore.then(std::bind_front(restore.own(key, tensor.scalar_type(), tensor.sizes()), tensor));
}

void note_own_values(Restore& restore) {
  if (!restore.same_ranks()) restore.note("each rank gets rank 0's buffers and tracked values");
}

void plan_weights(Restore& restore, const std::string& name, EngineState& engine) {
  std::vector<std::pair<Restore::Fill, at::Tensor>> fills;
  for (const auto* parameter : engine.model().parameters()) {
    fills.emplace_back(restore.slice(weight_key(name, parameter->name()), at::kFloat,
                                     parameter->shape, parameter->slot.begin),
                       parameter->slice);
  }
  for (const auto& [path, tensor] : engine.model().unsharded()) {
    fills.emplace_back(restore.own(buffer_key(name, path), tensor.scalar_type(), tensor.sizes()),
                       tensor);
    note_own_values(restore);
  }
  restore.check_all_taken(weight_key(name, ""));
  restore.check_all_taken(buffer_key(name, ""));
  restore.then([&engine, fills] {
    engine.load("resume", [&] {
      for (const auto& [fill, tensor] : fills) fill(tensor);
    });
  });
}

}  // namespace

std::int64_t slice_bytes(const EngineState& engine, const at::Tensor& slice) {
  return engine.sharding().is_first_replica ? bytes_of(slice) : 0;
}

Entry engine_entry(const std::string& name, EngineState& engine) {
  const bool scales = engine.options().compute_dtype == at::kHalf;
  const auto save = [name, scales, &engine](Snapshot& snapshot) {
    for (const auto* parameter : engine.model().parameters()) {
      snapshot.add_slice(engine, weight_key(name, parameter->name()), parameter->slice,
                         parameter->shape, parameter->slot.begin);
    }
    for (const auto& [path, tensor] : engine.model().unsharded())
      snapshot.add_own(buffer_key(name, path), tensor);
    snapshot.add_value(name + "/skipped_in_a_row", concat(engine.totals().skipped_in_a_row()));
    if (!scales) return;
    snapshot.add_own(name + "/loss_scale", engine.totals().loss_scale());
    snapshot.add_own(name + "/steps_at_scale", engine.totals().steps_at_scale());
  };
  const auto restore = [name, scales, &engine](Restore& from) {
    plan_weights(from, name, engine);
    if (from.weights_only()) return;
    from.then([&engine, skipped = from.number<int>(name + "/skipped_in_a_row")] {
      engine.totals().skipped_in_a_row() = skipped;
    });
    if (scales && from.has(name + "/loss_scale")) {
      plan_own(from, name + "/loss_scale", engine.totals().loss_scale());
      plan_own(from, name + "/steps_at_scale", engine.totals().steps_at_scale());
    } else if (scales) {
      from.note("it was not saved in fp16, so the loss scale starts anew");
    }
  };
  Entry entry{kEngineKind, save, restore};
  for (const auto* parameter : engine.model().parameters())
    entry.bytes += slice_bytes(engine, parameter->slice);
  for (const auto& [path, tensor] : engine.model().unsharded()) entry.bytes += bytes_of(tensor);
  return entry;
}

Entry scheduler_entry(const std::string& name, torch::optim::LRScheduler& scheduler) {
  auto& steps = SchedulerSteps::of(scheduler);
  const auto key = name + "/steps";
  return {"scheduler",
          [key, &steps](Snapshot& snapshot) { snapshot.add_value(key, concat(steps)); },
          [key, &steps](Restore& from) {
            from.then([&steps, saved = from.number<std::int64_t>(key)] { steps = saved; });
          }};
}

Entry random_entry(const std::string& name, WorldState& world) {
  const auto device = tensor_device(world);
  const auto save = [name, device](Snapshot& snapshot) {
    RandomState random(device);
    for (std::size_t i = 0; i < random.states().size(); ++i)
      snapshot.add_own(name + kGenerators[i], random.states()[i]);
  };
  const auto restore = [name, device, &world](Restore& from) {
    RandomState random(device);
    bool exact = from.same_ranks();
    for (std::size_t i = 0; i < random.states().size() && exact; ++i) {
      const auto key = name + kGenerators[i];
      const auto bytes = from.has(key) ? from.own_bytes(key) : "";
      exact = bytes.size() == random.states()[i].nbytes();
      if (exact) std::memcpy(random.states()[i].data_ptr(), bytes.data(), bytes.size());
    }
    if (exact) {
      from.then([random] { random.restore(); });
      return;
    }
    from.note(concat("it was saved on ", from.manifest().ranks, " rank(s)",
                     from.same_ranks() ? " with other generators" : "",
                     ", so random streams, such as dropout's, are seeded anew"));
    const auto seed =
        combine(hash_bytes(from.own_bytes(name + kGenerators[0])), from.manifest().step);
    from.then([device, own = combine(seed, world.rank())] { RandomState::seed(device, own); });
  };
  return {"generators", save, restore};
}

Entry text_entry(const std::string& name, std::string& text) {
  const auto key = name + "/value";
  return {"text",
          [key, &text](Snapshot& snapshot) {
            snapshot.add_own(key, at::from_blob(text.data(), {std::ssize(text)}, at::kByte));
          },
          [key, &text](Restore& from) {
            from.then([&text, saved = from.own_bytes(key)] { text = saved; });
            note_own_values(from);
          }};
}

Entry tensor_entry(const std::string& name, const at::Tensor& tensor) {
  const auto key = name + "/value";
  return {.kind = "tensor",
          .save = [key, tensor](Snapshot& snapshot) { snapshot.add_own(key, tensor); },
          .restore =
              [key, tensor](Restore& from) {
                plan_own(from, key, tensor);
                note_own_values(from);
              },
          .bytes = bytes_of(tensor)};
}

Entry slice_entry(const std::string& name, const at::Tensor& slice, const NamedParameter& parameter,
                  const NamedEngines& engines) {
  const auto owner = std::ranges::find_if(engines, [&](const auto& named) {
    return std::ranges::any_of(named.second->model().parameters(), [&](const Parameter* each) {
      return each->slice.is_same(parameter.slice);
    });
  });
  if (owner == engines.end())
    throw Error("[Checkpoints] '", parameter.name,
                "' is no parameter of a tracked engine; track the engine first");
  const auto key = name + "/value";
  const auto save = [key, slice, parameter, engine = owner->second](Snapshot& snapshot) {
    snapshot.add_slice(*engine, key, slice, parameter.shape, parameter.begin);
  };
  const auto restore = [key, slice, parameter](Restore& from) {
    from.then(std::bind_front(
        from.slice(key, slice.scalar_type(), parameter.shape, parameter.begin), slice));
  };
  return {.kind = "slice",
          .save = save,
          .restore = restore,
          .bytes = slice_bytes(*owner->second, slice)};
}

}  // namespace tandem::detail
