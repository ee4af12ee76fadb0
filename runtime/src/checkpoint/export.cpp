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
#include "engine/engine_state.h"

namespace tandem {
namespace detail {
namespace {

constexpr const char* kRemedy =
    "go back to a healthy checkpoint, which `tandem checkpoint inspect` names";

using Take = std::function<void(const at::Tensor&)>;

/// A tensor to export. `stream` passes its elements on, in order and in pieces.
struct Source {
  TensorSpec spec;
  std::function<void(const Take&)> stream;
  bool is_parameter = true;
};

/// Runs a piece of work on the files, wherever those are written.
using OnDisk = std::function<void(const std::function<void()>&)>;

void check(const ExportOptions& options) {
  if (options.dtype != at::kFloat && options.dtype != at::kBFloat16 && options.dtype != at::kHalf)
    throw Error("[export_weights] dtype is ", options.dtype,
                "; use kFloat32, kBFloat16 or kFloat16");
  if (options.file_bytes < 1)
    throw Error("[export_weights] file_bytes is ", options.file_bytes, "; use 1 or more");
}

/// Infinities are ordinary in buffers, such as masks. It takes no memory of the tensor's size.
bool is_sound(const at::Tensor& values, bool is_parameter) {
  if (!values.is_floating_point() || values.element_size() == 1 || values.numel() == 0) return true;
  const auto largest = values.max().item<double>();  // NaN if any element is
  if (!is_parameter) return !std::isnan(largest);
  return std::isfinite(largest) && std::isfinite(values.min().item<double>());
}

void check_sound(const std::string& name, const at::Tensor& values, bool is_parameter) {
  if (is_sound(values, is_parameter)) return;
  throw Error("'", name, "' has values that are not finite; ", kRemedy);
}

void check_trained(const LossHistory& history) {
  if (!history.skipped_all()) return;
  throw Error(
      "every step was skipped, so the model has learned nothing: its losses or gradients were not "
      "finite, or no sample counted. Check the data, the starting weights and the dtype");
}

at::Tensor converted(const at::Tensor& piece, const Source& source) {
  const auto on_host = piece.to(at::kCPU);
  auto result = on_host.to(dtype_of(source.spec)).contiguous();
  if (is_sound(result, source.is_parameter)) return result;
  check_sound(source.spec.name, on_host, source.is_parameter);
  throw Error("'", source.spec.name, "' has values too large for ",
              result.scalar_type() == at::kHalf ? "fp16; export in bf16 or" : "bf16; export in",
              " fp32");
}

void write_sources(std::vector<Source> sources, const std::filesystem::path& folder,
                   const ExportOptions& options, const OnDisk& on_disk) {
  std::ranges::sort(sources, {}, [](const Source& source) {
    return std::pair(-source.spec.width(), std::string_view(source.spec.name));
  });
  std::vector<TensorSpec> specs;
  specs.reserve(sources.size());
  for (const auto& source : sources) specs.push_back(source.spec);

  std::unique_ptr<WeightFiles> files;
  on_disk([&] {
    files = std::make_unique<WeightFiles>(folder, specs, options.file_bytes, options.files);
  });
  for (const auto& source : sources) {
    source.stream([&](const at::Tensor& piece) {
      on_disk([&] {
        const auto bytes = converted(piece, source);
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
      const auto excuse = world.excuse();
      work();
    });
  };
}

/// For each parameter, the length of each rank's slice.
std::vector<std::vector<std::int64_t>> slice_lengths(EngineState& engine) {
  std::string own;
  for (const auto* parameter : engine.model().parameters())
    own += concat(engine.sharding().is_first_replica ? parameter->slice.numel() : 0, " ");
  std::vector<std::vector<std::int64_t>> lengths(engine.model().parameters().size());
  for (const auto& text : engine.world().host().all_gather("export_weights", own)) {
    std::istringstream numbers(text);
    for (auto& by_rank : lengths) numbers >> by_rank.emplace_back();
  }
  return lengths;
}

void stream_slices(WorldState& world, const at::Tensor& slice,
                   const std::vector<std::int64_t>& lengths, const Take& take) {
  for (int owner = 0; owner < world.size(); ++owner) {
    for (std::int64_t done = 0; done < lengths[owner]; done += kStagedElements) {
      const auto count = std::min(kStagedElements, lengths[owner] - done);
      const auto piece = at::empty({count}, slice.options());
      if (owner == world.rank()) piece.copy_(slice.narrow(0, done, count));
      inline_collective(world, "export_weights", [&](Communicator& communicator) {
        communicator.broadcast(piece.data_ptr(), piece.nbytes(), owner);
      });
      take(piece);
    }
  }
}

}  // namespace

void export_checkpoint(StoredCheckpoint& checkpoint, const std::string& entry,
                       const std::filesystem::path& folder, ExportOptions options) {
  check(options);
  check_trained(EngineRecord::of(checkpoint.manifest(), entry).history);
  options.files = checkpoint.attached_files();
  const auto weights = weight_key(entry, "");
  const auto buffers = buffer_key(entry, "");
  std::vector<Source> sources;
  for (const auto& item : checkpoint.manifest().tensors) {
    const auto& tensor = item.second;
    if (tensor.name.starts_with(weights) && !tensor.per_rank) {
      const auto stream = [&](const Take& take) {
        for (std::int64_t done = 0; done < tensor.count(); done += kStagedElements) {
          const auto piece =
              at::empty({std::min(kStagedElements, tensor.count() - done)}, dtype_of(tensor));
          checkpoint.read(tensor, done, piece.numel(), piece.data_ptr());
          take(piece);
        }
      };
      sources.push_back(
          {spec_of(tensor.name.substr(weights.size()), options.dtype, tensor.shape), stream});
    } else if (tensor.name.starts_with(buffers)) {
      const auto stored = checkpoint.part(tensor.name, 0);
      const auto stream = [stored](const Take& take) {
        const auto whole = at::empty({stored.count()}, dtype_of(stored));
        fill(whole, stored);
        take(whole);
      };
      sources.push_back(
          {{tensor.name.substr(buffers.size()), stored.dtype, stored.shape}, stream, false});
    }
  }
  write_sources(std::move(sources), folder, options, [](const auto& work) { work(); });
}

}  // namespace detail

void export_weights(Engine& engine, const std::filesystem::path& folder,
                    const ExportOptions& options) {
  constexpr const char* kCall = "export_weights";
  auto& state = engine.state();
  auto& world = state.world();
  if (!state.shards()) return;
  detail::check(options);
  state.change_weights(kCall, [&] {
    state.guarded([&] { state.totals().judge_all(); });
    world.host().all_or_none(kCall, [&] { detail::check_trained(state.totals().history()); });
    const auto lengths = detail::slice_lengths(state);
    std::vector<detail::Source> sources;
    for (std::size_t i = 0; i < lengths.size(); ++i) {
      const auto* parameter = state.model().parameters()[i];
      sources.push_back(
          {detail::spec_of(parameter->name(), options.dtype, parameter->shape),
           std::bind_front(detail::stream_slices, std::ref(world), parameter->slice, lengths[i])});
    }
    for (const auto& buffer : state.model().unsharded()) {
      sources.push_back(
          {detail::spec_of(buffer.name, buffer.tensor.scalar_type(), buffer.tensor.sizes()),
           [&](const detail::Take& take) { take(buffer.tensor); }, false});
    }
    detail::write_sources(std::move(sources), folder, options, detail::on_first_rank(world, kCall));
    return false;
  });
}

void check_weights(Engine& engine) {
  constexpr const char* kCall = "check_weights";
  auto& state = engine.state();
  if (!state.shards()) return;
  state.change_weights(kCall, [&] {
    state.guarded([&] { state.totals().judge_all(); });
    state.world().host().all_or_none(kCall, [&] {
      detail::check_trained(state.totals().history());
      for (const auto* parameter : state.model().parameters())
        detail::check_sound(parameter->name(), parameter->slice, true);
      for (const auto& [name, tensor] : state.model().unsharded())
        detail::check_sound(name, tensor, false);
    });
    return false;
  });
}

void prepare_export(World& world, const std::filesystem::path& folder,
                    const ExportOptions& options) {
  detail::check(options);
  detail::on_first_rank(*world.state(), "prepare_export")(
      [&] { detail::WeightFiles::check_folder(folder, options.files); });
}

}  // namespace tandem
