#include "checkpoint/export.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>
#include <sstream>
#include <utility>

#include "checkpoint/entries.h"
#include "checkpoint/health.h"
#include "checkpoint/tensors.h"
#include "checkpoint/weight_files.h"
#include "device/inline_collective.h"
#include "engine/state_dict.h"

namespace tandem {
namespace detail {
namespace {

constexpr const char* kRollbackRemedy =
    "go back to a healthy checkpoint, which `tandem checkpoint inspect` names";

using PieceSink = std::function<void(const at::Tensor&)>;

/// A tensor to export. `stream` passes its elements on, in order and in pieces.
struct ExportedTensor {
  TensorSpec spec;
  std::function<void(const PieceSink&)> stream;
  bool is_parameter = true;
};

/// Runs work on the files, in the process that writes them.
using OnDisk = std::function<void(const std::function<void()>&)>;

void check_export_options(const ExportOptions& options) {
  if (options.dtype != at::kFloat && options.dtype != at::kBFloat16 && options.dtype != at::kHalf)
    throw Error("[export_weights] dtype is ", options.dtype,
                "; use kFloat32, kBFloat16 or kFloat16");
  if (options.file_bytes < 1)
    throw Error("[export_weights] file_bytes is ", options.file_bytes, "; use 1 or more");
}

/// Buffers, such as masks, may hold infinities. It allocates nothing of the tensor's size.
bool has_valid_values(const at::Tensor& values, bool is_parameter) {
  if (!values.is_floating_point() || values.element_size() == 1 || values.numel() == 0) return true;
  const auto largest = values.max().item<double>();  // NaN if any element is
  if (!is_parameter) return !std::isnan(largest);
  return std::isfinite(largest) && std::isfinite(values.min().item<double>());
}

void check_values(const std::string& name, const at::Tensor& values, bool is_parameter) {
  if (has_valid_values(values, is_parameter)) return;
  throw Error("'", name, "' has values that are not finite; ", kRollbackRemedy);
}

void check_trained(const LossHistory& history) {
  if (!history.skipped_all()) return;
  throw Error(
      "every step was skipped, so the model has learned nothing: its losses or gradients were not "
      "finite, or no sample counted. Check the data, the starting weights and the dtype");
}

at::Tensor convert_piece(const at::Tensor& piece, const ExportedTensor& exported) {
  const auto on_host = piece.to(at::kCPU);
  auto result = on_host.to(dtype_of(exported.spec)).contiguous();
  if (has_valid_values(result, exported.is_parameter)) return result;
  check_values(exported.spec.name, on_host, exported.is_parameter);
  throw Error("'", exported.spec.name, "' has values too large for ",
              result.scalar_type() == at::kHalf ? "fp16; export in bf16 or" : "bf16; export in",
              " fp32");
}

void write_tensors(std::vector<ExportedTensor> tensors, const std::filesystem::path& folder,
                   const ExportOptions& options, const OnDisk& on_disk) {
  std::ranges::sort(tensors, {}, [](const ExportedTensor& exported) {
    return std::pair(-exported.spec.width(), std::string_view(exported.spec.name));
  });
  std::vector<TensorSpec> specs;
  specs.reserve(tensors.size());
  for (const auto& exported : tensors) specs.push_back(exported.spec);

  std::unique_ptr<WeightFiles> files;
  on_disk([&] {
    files = std::make_unique<WeightFiles>(folder, specs, options.file_bytes, options.files);
  });
  for (const auto& exported : tensors) {
    exported.stream([&](const at::Tensor& piece) {
      on_disk([&] {
        const auto bytes = convert_piece(piece, exported);
        files->append({static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()});
      });
    });
  }
  on_disk([&] {
    std::exchange(files, nullptr)->commit(std::string(c10::getDtypeNames(options.dtype).first));
  });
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

/// For each parameter, how many of its elements each rank sends.
std::vector<std::vector<std::int64_t>> slice_lengths(WorldState& world,
                                                     const std::vector<NamedSlice>& slices) {
  std::string own;
  for (const auto& slice : slices)
    own += concat(slice.is_first_replica ? slice.values.numel() : 0, " ");
  std::vector<std::vector<std::int64_t>> lengths(slices.size());
  for (const auto& text : world.host().all_gather("export_weights", own)) {
    std::istringstream numbers(text);
    for (auto& by_rank : lengths) numbers >> by_rank.emplace_back();
  }
  return lengths;
}

void stream_slices(WorldState& world, const at::Tensor& slice,
                   const std::vector<std::int64_t>& lengths, const PieceSink& sink) {
  for (int owner = 0; owner < world.size(); ++owner) {
    for (std::int64_t done = 0; done < lengths[owner]; done += kStagedElements) {
      const auto count = std::min(kStagedElements, lengths[owner] - done);
      const auto piece = at::empty({count}, slice.options());
      if (owner == world.rank()) piece.copy_(slice.narrow(0, done, count));
      inline_collective(world, "export_weights", [&](Communicator& communicator) {
        communicator.broadcast(piece.data_ptr(), piece.nbytes(), owner);
      });
      sink(piece);
    }
  }
}

}  // namespace

void export_checkpoint(StoredCheckpoint& checkpoint, const std::string& entry,
                       const std::filesystem::path& folder, ExportOptions options) {
  check_export_options(options);
  check_trained(EngineRecord::of(checkpoint.manifest(), entry).history);
  options.files = checkpoint.attached_files();
  const auto weights = weight_key(entry, "");
  const auto buffers = buffer_key(entry, "");
  std::vector<ExportedTensor> tensors;
  for (const auto& item : checkpoint.manifest().tensors) {
    const auto& tensor = item.second;
    if (tensor.name.starts_with(weights) && !tensor.per_rank) {
      const auto stream = [&](const PieceSink& sink) {
        for (std::int64_t done = 0; done < tensor.count(); done += kStagedElements) {
          const auto piece =
              at::empty({std::min(kStagedElements, tensor.count() - done)}, dtype_of(tensor));
          checkpoint.read(tensor, done, piece.numel(), piece.data_ptr());
          sink(piece);
        }
      };
      tensors.push_back(
          {spec_of(tensor.name.substr(weights.size()), options.dtype, tensor.shape), stream});
    } else if (tensor.name.starts_with(buffers)) {
      const auto stored = checkpoint.part(tensor.name, 0);
      const auto stream = [stored](const PieceSink& sink) {
        const auto whole = at::empty({stored.count()}, dtype_of(stored));
        fill(whole, stored);
        sink(whole);
      };
      tensors.push_back(
          {{tensor.name.substr(buffers.size()), stored.dtype, stored.shape}, stream, false});
    }
  }
  write_tensors(std::move(tensors), folder, options, [](const auto& work) { work(); });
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
    const auto slices = state.slices();
    const auto lengths = detail::slice_lengths(world, slices);
    std::vector<detail::ExportedTensor> tensors;
    tensors.reserve(slices.size());
    for (std::size_t i = 0; i < slices.size(); ++i) {
      tensors.push_back(
          {detail::spec_of(slices[i].name(), options.dtype, slices[i].shape),
           std::bind_front(detail::stream_slices, std::ref(world), slices[i].values, lengths[i])});
    }
    for (const auto& buffer : state.buffers()) {
      tensors.push_back(
          {detail::spec_of(buffer.name, buffer.tensor.scalar_type(), buffer.tensor.sizes()),
           [&](const detail::PieceSink& sink) { sink(buffer.tensor); }, false});
    }
    detail::write_tensors(std::move(tensors), folder, options, detail::on_first_rank(world, kCall));
  });
}

void check_weights(Engine& engine) {
  constexpr const char* kCall = "check_weights";
  const detail::StateDict state(engine);
  if (!state.is_sharded()) return;
  state.read(kCall, [&] {
    state.world().host().all_or_none(kCall, [&] {
      detail::check_trained(state.update_state().history);
      for (const auto& slice : state.slices())
        detail::check_values(slice.name(), slice.values, true);
      for (const auto& [name, tensor] : state.buffers()) detail::check_values(name, tensor, false);
    });
  });
}

void prepare_export(World& world, const std::filesystem::path& folder,
                    const ExportOptions& options) {
  detail::check_export_options(options);
  detail::on_first_rank(*world.state(), "prepare_export")(
      [&] { detail::WeightFiles::check_folder(folder, options.files); });
}

}  // namespace tandem
