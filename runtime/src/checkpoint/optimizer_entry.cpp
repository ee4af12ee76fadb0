#include <ATen/ATen.h>

#include <unordered_map>

#include "checkpoint/entries.h"
#include "io/text.h"
#include "optim/state_codec.h"

namespace tandem::detail {
namespace {

StateCodec codec_of(const std::string& name, const torch::optim::Optimizer& optimizer) {
  if (auto codec = state_codec(optimizer)) return *std::move(codec);
  throw Error("[Checkpoints] optimizer '", name, "' is a ", c10::demangle(typeid(optimizer).name()),
              ", whose state is unknown; derive it from tandem::ElementwiseOptimizer, or track its "
              "tensors with track(name, slice, parameter)");
}

class OptimizerEntry {
 public:
  OptimizerEntry(std::string name, torch::optim::Optimizer& optimizer, NamedEngines engines)
      : name_(std::move(name)),
        optimizer_(optimizer),
        engines_(std::move(engines)),
        codec_(codec_of(name_, optimizer)),
        tensor_names_(state_names(codec_.schema)) {}

  // From the options, since there is no state before the first step.
  std::int64_t expected_bytes() const {
    constexpr std::int64_t kStepCount = sizeof(double);
    std::int64_t bytes = 0;
    for (const auto& [path, slice, group] : members()) {
      if (!slice.requires_grad) continue;
      auto tensors = std::ssize(codec_.schema.state);
      for (const auto& name : codec_.schema.optional_state)
        tensors += codec_.needs_state(name, optimizer_.param_groups()[group].options()) ? 1 : 0;
      bytes += (tensors * slice_bytes(slice, slice.values)) + kStepCount;
    }
    return bytes;
  }

  void save(Snapshot& snapshot) const {
    snapshot.add_value(name_ + "/algorithm", codec_.schema.algorithm);
    for (std::size_t i = 0; i < optimizer_.param_groups().size(); ++i)
      snapshot.add_value(concat(name_, "/lr/", i),
                         format_exact(optimizer_.param_groups()[i].options().get_lr()));
    for (const auto& [path, slice, group] : members()) {
      snapshot.add_value(key("group", path), concat(group));
      const auto found = optimizer_.state().find(slice.values.unsafeGetTensorImpl());
      if (found == optimizer_.state().end() || slice.values.numel() == 0) continue;
      const auto [tensors, steps] = codec_.read(*found->second);
      for (std::size_t i = 0; i < tensors.size(); ++i) {
        if (tensors[i].defined())
          snapshot.add_slice(key(tensor_names_[i], path), tensors[i], slice);
      }
      // All ranks with a part of the parameter have the same count. The one with the first part
      // writes it, as a scalar.
      if (codec_.schema.counts_steps && slice.begin == 0)
        snapshot.add_slice(key("step", path), steps, {.is_first_replica = slice.is_first_replica});
    }
  }

  void restore(Restore& from) const {
    const auto& algorithm = from.value(name_ + "/algorithm");
    if (algorithm != codec_.schema.algorithm)
      throw Error("optimizer '", name_, "' was ", algorithm, " and is now ",
                  codec_.schema.algorithm, ", which cannot take over its state; resume with ",
                  algorithm, ", or start a new run from the checkpoint's weights");
    for (const auto& [path, slice, group] : members()) {
      if (const auto saved = from.number<int>(key("group", path)); saved != group)
        throw Error("optimizer '", name_, "' had '", path, "' in group ", saved, ", and now in ",
                    group);
      plan_state(from, path, slice);
    }
    from.check_all_taken(name_ + "/");
    for (std::size_t i = 0; i < optimizer_.param_groups().size(); ++i) {
      from.defer([this, i, rate = from.number<double>(concat(name_, "/lr/", i))] {
        optimizer_.param_groups()[i].options().set_lr(rate);
      });
    }
  }

 private:
  struct Member {
    std::string path;
    NamedSlice slice;
    int group;
  };

  std::string key(const std::string& part, const std::string& path) const {
    return concat(name_, "/", part, "/", path);
  }

  // Not cached, since groups may be added.
  std::vector<Member> members() const {
    std::unordered_map<const void*, Member> known;
    for (const auto& [name, engine] : engines_) {
      for (const auto& slice : engine.slices())
        known[slice.values.unsafeGetTensorImpl()] = {name + "/" + slice.name(), slice};
    }
    std::vector<Member> all;
    for (int group = 0; group < std::ssize(optimizer_.param_groups()); ++group) {
      for (const auto& slice : optimizer_.param_groups()[group].params()) {
        const auto found = known.find(slice.unsafeGetTensorImpl());
        if (found == known.end()) {
          throw Error(
              "[Checkpoints] optimizer '", name_,
              "' holds a tensor that is not a slice of a tracked engine; track the engine first");
        }
        all.emplace_back(found->second).group = group;
      }
    }
    return all;
  }

  void plan_state(Restore& from, const std::string& path, const NamedSlice& slice) const {
    // A parameter that was never updated has no state. Any other has all that is not optional.
    bool has_state = from.has(key("step", path));
    for (const auto& name : tensor_names_) has_state = has_state || from.has(key(name, path));
    std::vector<Restore::Fill> fills(tensor_names_.size());
    for (std::size_t i = 0; i < fills.size() && has_state; ++i) {
      const auto name = key(tensor_names_[i], path);
      if (i < codec_.schema.state.size() || from.has(name))
        fills[i] = from.slice(name, slice.values.scalar_type(), slice.shape, slice.begin);
    }
    Restore::Fill fill_steps;
    if (has_state && codec_.schema.counts_steps)
      fill_steps = from.slice(key("step", path), at::kDouble, {}, 0);

    from.defer([this, values = slice.values, has_state, fills, fill_steps] {
      if (values.numel() == 0 || (!has_state && codec_.always_has_state)) return;
      optimizer_.state().erase(values.unsafeGetTensorImpl());
      if (!has_state) return;
      SliceState state{std::vector<at::Tensor>(fills.size())};
      for (std::size_t i = 0; i < fills.size(); ++i) {
        if (fills[i]) fills[i](state.tensors[i] = codec_.allocate(values, i));
      }
      if (fill_steps) fill_steps(state.steps = at::empty({}, at::kDouble));
      optimizer_.state()[values.unsafeGetTensorImpl()] = codec_.make(state, values);
    });
  }

  std::string name_;
  torch::optim::Optimizer& optimizer_;
  NamedEngines engines_;
  StateCodec codec_;
  std::vector<std::string> tensor_names_;
};

}  // namespace

Entry optimizer_entry(const std::string& name, torch::optim::Optimizer& optimizer,
                      const NamedEngines& engines) {
  const auto entry = std::make_shared<const OptimizerEntry>(name, optimizer, engines);
  return {.kind = "optimizer",
          .save = std::bind_front(&OptimizerEntry::save, entry),
          .restore = std::bind_front(&OptimizerEntry::restore, entry),
          .bytes = entry->expected_bytes()};
}

}  // namespace tandem::detail
