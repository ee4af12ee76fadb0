#include "checkpoint/entries.h"

#include <ATen/ATen.h>

#include <cstring>

#include "checkpoint/tensors.h"
#include "device/device.h"
#include "engine/random_state.h"
#include "hash.h"

namespace tandem::detail {
namespace {

constexpr const char* kGenerators[] = {"/cpu", "/cuda"};

/// Gives access to a count that is protected in libtorch.
struct SchedulerSteps : torch::optim::LRScheduler {
  static unsigned& of(LRScheduler& scheduler) { return scheduler.*&SchedulerSteps::step_count_; }
};

std::int64_t bytes_of(const at::Tensor& tensor) { return tensor.numel() * tensor.element_size(); }

void plan_own(Restore& restore, const std::string& key, const at::Tensor& tensor) {
  restore.defer(std::bind_front(restore.own(key, tensor.scalar_type(), tensor.sizes()), tensor));
}

void note_own_values(Restore& restore) {
  if (!restore.same_ranks()) restore.note("each rank gets rank 0's buffers and tracked values");
}

void plan_weights(Restore& restore, const std::string& name, StateDict engine) {
  std::vector<std::pair<Restore::Fill, at::Tensor>> fills;
  for (const auto& slice : engine.slices()) {
    fills.emplace_back(restore.slice(weight_key(name, slice.name()), slice.values.scalar_type(),
                                     slice.shape, slice.begin),
                       slice.values);
    const auto saved = dtype_of(restore.manifest().tensors.at(weight_key(name, slice.name())));
    if (saved == at::kFloat && slice.values.scalar_type() == at::kBFloat16)
      restore.note("it was saved in fp32, so its state is rounded to the nearest bf16");
  }
  for (const auto& [path, tensor] : engine.buffers()) {
    fills.emplace_back(restore.own(buffer_key(name, path), tensor.scalar_type(), tensor.sizes()),
                       tensor);
    note_own_values(restore);
  }
  restore.check_all_taken(weight_key(name, ""));
  restore.check_all_taken(buffer_key(name, ""));
  restore.defer([engine, fills] {
    engine.write("resume", [&] {
      for (const auto& [fill, tensor] : fills) fill(tensor);
    });
  });
}

// Only a run that rounds saves the count. For the others, the step keeps earlier bits from
// recurring.
std::int64_t saved_updates(const Restore& restore, const std::string& name) {
  const auto key = name + "/updates";
  const auto& manifest = restore.manifest();
  return manifest.values.contains(key) ? restore.number<std::int64_t>(key) : manifest.step;
}

NamedSlice find_slice(const NamedEngines& engines, const NamedParameter& parameter) {
  for (const auto& [name, engine] : engines) {
    if (auto slice = engine.find(parameter.slice)) return *std::move(slice);
  }
  throw Error("[Checkpoints] '", parameter.name,
              "' is not a parameter of a tracked engine; track the engine first");
}

}  // namespace

std::int64_t slice_bytes(const NamedSlice& slice, const at::Tensor& tensor) {
  return slice.is_first_replica && !is_written_in_place(tensor) ? bytes_of(tensor) : 0;
}

Entry engine_entry(const std::string& name, StateDict engine) {
  const bool scales = engine.options().compute_dtype == at::kHalf;
  const auto save = [name, scales, engine](Snapshot& snapshot) {
    for (const auto& slice : engine.slices())
      snapshot.add_slice(weight_key(name, slice.name()), slice.values, slice);
    for (const auto& [path, tensor] : engine.buffers())
      snapshot.add_own(buffer_key(name, path), tensor);
    const auto& state = engine.update_state();
    snapshot.add_value(name + "/skipped_in_a_row", concat(state.skipped_in_a_row));
    if (engine.options().state_dtype != at::kFloat)
      snapshot.add_value(name + "/updates", concat(state.updates));
    if (!scales) return;
    snapshot.add_own(name + "/loss_scale", state.loss_scale);
    snapshot.add_own(name + "/steps_at_scale", state.steps_at_scale);
  };
  const auto restore = [name, scales, engine](Restore& from) {
    plan_weights(from, name, engine);
    if (from.weights_only()) return;
    auto& state = engine.update_state();
    from.defer([&state, skipped = from.number<int>(name + "/skipped_in_a_row")] {
      state.skipped_in_a_row = skipped;
    });
    from.defer([&state, updates = saved_updates(from, name)] { state.updates = updates; });
    if (scales && from.has(name + "/loss_scale")) {
      plan_own(from, name + "/loss_scale", state.loss_scale);
      plan_own(from, name + "/steps_at_scale", state.steps_at_scale);
    } else if (scales) {
      from.note("it was not saved in fp16, so the loss scale starts anew");
    }
  };
  Entry entry{kEngineKind, save, restore};
  for (const auto& slice : engine.slices()) entry.bytes += slice_bytes(slice, slice.values);
  for (const auto& [path, tensor] : engine.buffers()) entry.bytes += bytes_of(tensor);
  return entry;
}

Entry scheduler_entry(const std::string& name, torch::optim::LRScheduler& scheduler) {
  auto& steps = SchedulerSteps::of(scheduler);
  const auto key = name + "/steps";
  return {"scheduler",
          [key, &steps](Snapshot& snapshot) { snapshot.add_value(key, concat(steps)); },
          [key, &steps](Restore& from) {
            from.defer([&steps, saved = from.number<std::int64_t>(key)] { steps = saved; });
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
      from.defer([random] { random.restore(); });
      return;
    }
    from.note(concat("it was saved on ", from.manifest().ranks, " rank(s)",
                     from.same_ranks() ? " with other generators" : "",
                     ", so random streams, such as dropout's, are seeded anew"));
    const auto seed =
        combine(hash_bytes(from.own_bytes(name + kGenerators[0])), from.manifest().step);
    from.defer([device, own = combine(seed, world.rank())] { RandomState::seed(device, own); });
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
            from.defer([&text, saved = from.own_bytes(key)] { text = saved; });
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
  const auto like = find_slice(engines, parameter);
  const auto key = name + "/value";
  const auto save = [key, slice, like](Snapshot& snapshot) {
    snapshot.add_slice(key, slice, like);
  };
  const auto restore = [key, slice, like](Restore& from) {
    from.defer(
        std::bind_front(from.slice(key, slice.scalar_type(), like.shape, like.begin), slice));
  };
  return {.kind = "slice", .save = save, .restore = restore, .bytes = slice_bytes(like, slice)};
}

}  // namespace tandem::detail
