#include "checkpoint/export.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <map>
#include <sstream>
#include <utility>

#include "checkpoint/base.h"
#include "checkpoint/entries.h"
#include "checkpoint/exported.h"
#include "checkpoint/health.h"
#include "checkpoint/tensors.h"
#include "checkpoint/weight_files.h"
#include "device/device.h"
#include "device/inline_collective.h"
#include "engine/state_dict.h"

namespace tandem {
namespace detail {
namespace {

void check_export_options(const ExportOptions& options) {
  if (options.dtype != at::kFloat && options.dtype != at::kBFloat16 && options.dtype != at::kHalf)
    throw Error("[export_weights] dtype is ", options.dtype,
                "; use kFloat32, kBFloat16 or kFloat16");
  if (options.file_bytes < 1)
    throw Error("[export_weights] file_bytes is ", options.file_bytes, "; use 1 or more");
  if (!options.file_name.empty() && !options.file_name.ends_with(".safetensors")) {
    throw Error("[export_weights] file_name is '", options.file_name,
                "'; use a name that ends in .safetensors");
  }
}

void check_trained(const LossHistory& history) {
  if (!history.skipped_all()) return;
  throw Error(
      "every step was skipped, so the model has learned nothing: its losses or gradients were not "
      "finite, or no sample counted. Check the data, the starting weights and the dtype");
}

OnDisk on_first_rank(WorldState& world, const char* call) {
  return [&world, call](const std::function<void()>& work) {
    world.host().all_or_none(call, [&] {
      if (world.rank() != 0) return;
      const auto paused = world.pause_timeout();
      work();
    });
  };
}

using HeldRanges = std::vector<Manifest::Range>;

/// For each parameter, what each rank sends of it, in the order of the elements.
std::vector<HeldRanges> held_ranges(WorldState& world, const std::vector<NamedSlice>& slices) {
  std::string own;
  for (const auto& slice : slices) {
    const auto count = slice.is_first_replica ? slice.values.numel() : 0;
    own += concat(slice.begin, " ", slice.begin + count, " ");
  }
  std::vector<HeldRanges> all(slices.size());
  int rank = 0;
  for (const auto& text : world.host().all_gather("export_weights", own)) {
    std::istringstream numbers(text);
    for (auto& ranges : all) {
      Manifest::Range range{rank, 0, 0};
      numbers >> range.begin >> range.end;
      if (range.end > range.begin) ranges.push_back(range);
    }
    ++rank;
  }
  for (auto& ranges : all) std::ranges::sort(ranges, {}, &Manifest::Range::begin);
  return all;
}

void stream_slices(WorldState& world, const at::Tensor& slice, const HeldRanges& ranges,
                   const PieceSink& sink) {
  for (const auto& range : ranges) {
    const auto length = range.end - range.begin;
    for (std::int64_t done = 0; done < length; done += kStagedElements) {
      const auto count = std::min(kStagedElements, length - done);
      const auto piece = at::empty({count}, slice.options().device(tensor_device(world)));
      if (range.rank == world.rank()) piece.copy_(slice.narrow(0, done, count));
      inline_collective(world, "export_weights", [&](Communicator& communicator) {
        communicator.broadcast(piece.data_ptr(), piece.nbytes(), range.rank);
      });
      sink([&] { return at::Tensor(piece); });
    }
  }
}

// The frozen parameters of a checkpoint, from the files in `instead`, or else where its run read
// them.
std::vector<ExportedTensor> frozen_tensors(const Manifest::Base& base,
                                           const std::filesystem::path& instead,
                                           const WeightParts& parts, at::ScalarType dtype) {
  const std::string remedy = "pass the weights that the run started from as --base";
  const std::string own_export =
      "Export with the program that trained it: the same command, with --eval-only --export FOLDER";
  std::map<std::string, StoredTensors> opened;
  std::vector<ExportedTensor> tensors;
  for (const auto& [name, frozen] : base.frozen) {
    const auto path = instead.empty() ? frozen.path : instead.string();
    if (path.empty()) {
      throw Error("the checkpoint does not hold '", name,
                  "', which was frozen and came from no file. ", own_export);
    }
    if (!opened.contains(path)) try {
        opened.emplace(path, open_safetensors(path));
      } catch (const Error& error) {
        throw Error("the checkpoint does not hold the frozen weights, and their files cannot be ",
                    "read: ", error.what(), "; ", remedy);
      }
    auto& stored = opened.at(path);
    const auto own_parts = parts_of(parts, name, frozen.shape);
    const auto found = take_stored(stored, stored.contains(frozen.name) ? frozen.name : name,
                                   at::kFloat, frozen.shape, own_parts);
    for (const auto& part : found) stored.emplace(part.name, part);  // others may have read it too
    if (found.empty() && frozen.name.empty() && !frozen.path.empty() && own_parts.empty()) {
      throw Error("the frozen '", name, "' was read in parts that only its program knows. ",
                  own_export);
    }
    if (found.empty()) throw Error("'", path, "' lacks the frozen weight '", name, "'; ", remedy);
    tensors.push_back(
        {spec_of(name, dtype, frozen.shape), stream_from_base(found, frozen.fingerprint, remedy)});
  }
  return tensors;
}

}  // namespace

void export_checkpoint(StoredCheckpoint& checkpoint, const std::string& entry,
                       const std::filesystem::path& folder, ExportOptions options,
                       const std::filesystem::path& base_path, const WeightParts& base_parts) {
  check_export_options(options);
  check_trained(EngineRecord::of(checkpoint.manifest(), entry).history);
  options.files = checkpoint.attached_files();
  const auto weights = weight_key(entry, "");
  const auto buffers = buffer_key(entry, "");
  auto base = checkpoint.manifest().base_of(entry);
  auto tensors = frozen_tensors(base, base_path, base_parts, options.dtype);
  if (!base_path.empty()) {
    for (auto& [name, frozen] : base.frozen) frozen.path = std::filesystem::absolute(base_path);
  }
  for (const auto& item : checkpoint.manifest().tensors) {
    const auto& tensor = item.second;
    if (tensor.name.starts_with(weights) && !tensor.per_rank) {
      const auto stream = [&](const PieceSink& sink) {
        for (std::int64_t done = 0; done < tensor.count(); done += kStagedElements) {
          const auto piece =
              at::empty({std::min(kStagedElements, tensor.count() - done)}, dtype_of(tensor));
          checkpoint.read(tensor, done, piece.numel(), piece.data_ptr());
          sink([&] { return at::Tensor(piece); });
        }
      };
      tensors.push_back(
          {spec_of(tensor.name.substr(weights.size()), options.dtype, tensor.shape), stream});
    } else if (tensor.name.starts_with(buffers)) {
      const auto stored = checkpoint.part(tensor.name, 0);
      const auto stream = [stored](const PieceSink& sink) {
        const auto whole = at::empty({stored.count()}, dtype_of(stored));
        fill(whole, stored);
        sink([&] { return at::Tensor(whole); });
      };
      tensors.push_back(
          {{tensor.name.substr(buffers.size()), stored.dtype, stored.shape}, stream, false});
    }
  }
  write_export(std::move(tensors), base, folder, options, [](const auto& work) { work(); });
}

}  // namespace detail

void export_weights(Engine& engine, const std::filesystem::path& folder,
                    const ExportOptions& options) {
  constexpr const char* kCall = "export_weights";
  const detail::StateDict state(engine);
  auto& world = state.world();
  if (!state.is_sharded()) return;
  detail::check_export_options(options);
  state.read(kCall, [&] {
    world.host().all_or_none(kCall, [&] { detail::check_trained(state.update_state().history); });
    const auto base = detail::describe_base(state, kCall);
    const auto slices = state.all_slices();
    const auto ranges = detail::held_ranges(world, slices);
    std::vector<detail::ExportedTensor> tensors;
    tensors.reserve(slices.size());
    for (std::size_t i = 0; i < slices.size(); ++i) {
      const auto& slice = slices[i];
      detail::PieceStream stream =
          std::bind_front(detail::stream_slices, std::ref(world), slice.values, ranges[i]);
      if (const auto* origin = slice.origin; origin != nullptr && !origin->exact.empty()) {
        stream = detail::stream_from_base(
            origin->exact, base.frozen.at(slice.name()).fingerprint,
            "put that file back as it was, and export from the run's checkpoint");
      }
      tensors.push_back({detail::spec_of(slice.name(), options.dtype, slice.shape), stream});
    }
    for (const auto& buffer : state.buffers()) {
      tensors.push_back(
          {detail::spec_of(buffer.name, buffer.tensor.scalar_type(), buffer.tensor.sizes()),
           [&](const detail::PieceSink& sink) { sink([&] { return buffer.tensor; }); }, false});
    }
    detail::write_export(std::move(tensors), base, folder, options,
                         detail::on_first_rank(world, kCall));
  });
}

void check_weights(Engine& engine) {
  constexpr const char* kCall = "check_weights";
  const detail::StateDict state(engine);
  if (!state.is_sharded()) return;
  state.read(kCall, [&] {
    state.world().host().all_or_none(kCall, [&] {
      detail::check_trained(state.update_state().history);
      for (const auto& slice : state.all_slices())
        detail::check_values(slice.name(), slice.values, true);
      for (const auto& [name, tensor] : state.buffers()) detail::check_values(name, tensor, false);
    });
  });
}

void prepare_export(World& world, const std::filesystem::path& folder,
                    const ExportOptions& options) {
  detail::check_export_options(options);
  detail::on_first_rank(*world.state(), "prepare_export")(
      [&] { detail::WeightFiles::check_folder(folder, options.files, options.file_name); });
}

}  // namespace tandem
