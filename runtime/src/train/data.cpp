#include "tandem/train/data.h"

#include <algorithm>
#include <string>

#include "train/saved_run.h"
#include "world_state.h"

namespace tandem::train {
namespace {

std::int64_t batches_in(std::int64_t samples, std::int64_t batch) {
  return (samples + batch - 1) / batch;
}

// The default depends on the ranks, but a run that resumes on others has to keep its batch.
std::int64_t global_batch_of(World& world, const Flags& flags) {
  if (flags.global_batch) return *flags.global_batch;
  // The loader refuses a context size that does not divide the ranks.
  const int groups = world.size() / std::clamp(flags.context_size, 1, world.size());
  auto batch = batches_in(flags.default_batch, groups) * groups;
  if (flags.out.empty() || flags.eval_only) return batch;
  if (world.rank() == 0) batch = detail::saved_global_batch(flags.out).value_or(batch);
  return std::stoll(world.state()->host().broadcast("make_loaders", std::to_string(batch)));
}

// Samples of one length have no padding to save.
bool packs(const Data& data, const Dataset& dataset) {
  return data.loader.pack && std::ranges::any_of(dataset.fields(), [](const Field& field) {
           return field.padding.has_value();
         });
}

}  // namespace

Loaders make_loaders(World& world, const Flags& flags, const Data& data) {
  if (!data.training) throw Error("[make_loaders] the training data is null; pass a data set");
  const auto batch = global_batch_of(world, flags);
  if (batch < 1) throw Error("[make_loaders] the global batch is ", batch, "; use 1 or more");
  if (const auto length = flags.epochs.value_or(flags.steps); length < 1) {
    throw Error("[make_loaders] ", flags.epochs ? "epochs" : "steps", " is ", length,
                "; use 1 or more");
  }

  auto options = data.loader;
  options.global_batch = batch;
  options.micro_batch = flags.micro_batch;
  options.context_size = flags.context_size;
  options.shuffle = !flags.no_shuffle;
  options.seed = static_cast<std::uint64_t>(flags.seed);
  options.steps =
      flags.epochs ? batches_in(*flags.epochs * data.training->size(), batch) : flags.steps;
  options.last_batch = LastBatch::kWrap;
  options.uneven_shares = options.uneven_shares || flags.resumes();
  options.pack = packs(data, *data.training);
  // Layer by layer all micro-batches are held at once, so fewer would save little, and a step with
  // more of them than the first could break a memory budget.
  options.keep_micro_batches = options.keep_micro_batches || flags.accumulate_by == "layer";
  using Pointer = std::shared_ptr<const Dataset>;
  Loaders loaders{options.steps, batch, DataLoader(world, Pointer(data.training), options)};
  if (!data.validation) return loaders;

  options.pack = packs(data, *data.validation);
  options.shuffle = false;
  options.sample_weights.clear();
  options.steps = std::min(flags.eval_batches, batches_in(data.validation->size(), batch));
  options.last_batch = LastBatch::kFill;
  loaders.validation.emplace(world, Pointer(data.validation), options);
  return loaders;
}

}  // namespace tandem::train
