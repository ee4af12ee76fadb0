// Recognises a failed allocation, and describes the running job to the planner.
#include <c10/util/Exception.h>

#include <algorithm>
#include <new>
#include <string_view>

#include "cost/advice.h"
#include "cost/cluster.h"
#include "engine/engine_state.h"
#include "failure.h"
#include "io/environment.h"
#include "io/text.h"
#include "tandem/planning.h"
#include "trace/engine_job.h"
#include "trace/engine_weights.h"

namespace tandem {
namespace {

namespace cost = detail::cost;

enum class Shortage : std::uint8_t { kNone, kHost, kGpu, kBudget };

// The engine nests the errors of forward and backward in its own.
Shortage shortage_in(const std::exception_ptr& error) {
  if (!error) return Shortage::kNone;
  try {
    std::rethrow_exception(error);
  } catch (const c10::OutOfMemoryError& cause) {
    const bool is_hosts =
        std::string_view(cause.what()).find("DefaultCPUAllocator") != std::string_view::npos;
    return is_hosts ? Shortage::kHost : Shortage::kGpu;
  } catch (const std::bad_alloc&) {
    return Shortage::kHost;
  } catch (const std::exception& cause) {
    const auto says = [text = std::string_view(cause.what())](std::string_view words) {
      return text.find(words) != std::string_view::npos;
    };
    // That error has its own remedies, and may quote CUDA's failure to pin memory.
    if (says("[offload] too little host memory")) return Shortage::kNone;
    if (says("DefaultCPUAllocator") && says(" memory")) return Shortage::kHost;
    // CUDA and its libraries also allocate outside libtorch's allocator.
    if (says("CUDA error: out of memory") || says("_STATUS_ALLOC_FAILED") ||
        says("DEVICE_ALLOCATION_FAILED"))
      return Shortage::kGpu;
    if (says("memory budget of") && says("cannot be met")) return Shortage::kBudget;
    const auto* outer = dynamic_cast<const std::nested_exception*>(&cause);
    return outer != nullptr ? shortage_in(outer->nested_ptr()) : Shortage::kNone;
  } catch (...) {
    return Shortage::kNone;
  }
}

cost::Job running_job(const World& world, const RunSettings& settings) {
  const auto& options = settings.engine;
  const auto recompute = options.memory_budget > 0 ? cost::kMostUnits : settings.recompute;
  auto job = detail::engine_job(options, world.size());
  job.recompute = static_cast<int>(std::min<std::int64_t>(recompute, cost::kMostUnits));
  job.by_layer = settings.by_layer;
  job.plain_layers = settings.costs.model && settings.costs.model->plain_layers;
  job.libtorch_kernels = detail::environment_variable("TANDEM_KERNELS") == "libtorch";
  job.weight_copies = settings.weight_copies;
  job.context_size = settings.context_size;
  job.muon = settings.muon;
  const auto share = settings.global_batch > 0
                         ? (settings.global_batch + job.data_size() - 1) / job.data_size()
                         : settings.micro_batch;
  job.split(std::max<std::int64_t>(share, 1), settings.micro_batch);
  return job;
}

std::string advice_for(Shortage shortage, const std::string& message, const World& world,
                       const RunSettings& settings, const Engine* engine) {
  const bool has_gpu = world.device_kind() == DeviceKind::kCuda;
  auto job = running_job(world, settings);
  if (has_gpu && shortage == Shortage::kHost) {
    return detail::concat(
        "It is the host's memory that ran out, and not the GPU's. The host holds the loader's "
        "batches and cache, and ",
        job.offloads ? "the offloaded master weights and optimizer state of all its ranks."
                     : "a copy of the shards while a checkpoint is written.");
  }
  auto cluster = has_gpu ? cost::exhausted_gpu(world.device_name(), message, job.width == 2,
                                               world.local_size())
                         : cost::exhausted_host(world.local_size());
  job.has_grouped_mm = cluster.has_grouped_mm;
  const double budget = cost::real(settings.engine.memory_budget);
  if (shortage == Shortage::kBudget) {  // which counts tensors alone
    cluster.memory = budget;
    cluster.fixed_overhead = cluster.overhead_share = 0;
    cluster.memory_is_hosts = false;
  } else if (const double room = cluster.room_for_tensors(); budget > room && room > 0) {
    return detail::concat("--memory-budget is more than a rank has room for; lower it to ",
                          detail::format_bytes(room), ".");
  }

  const cost::Command command{.has_shard_size = settings.engine.shard_size > 0,
                              .has_fp8_min_width = job.fp8_min_width != cost::kUsualFp8MinWidth,
                              .has_micro_batch = settings.micro_batch > 0};
  if (const auto& model = settings.costs.model) return cost::advise(*model, job, cluster, command);
  if (engine == nullptr || !engine->state().passes().is_attached()) {
    return "The model was still being built. A rank then holds its shards, with one unit and the "
           "root whole in fp32, and last the gradients and buffers. Shard over more ranks, make "
           "smaller units and shard each as soon as it is built, or shrink the shards with "
           "--offload optimizer or with --state-dtype bf16, which changes the arithmetic.";
  }
  cost::Workload weights{.units = detail::engine_weights(engine->state())};
  weights.late_root = weights.units.back();
  weights.units.pop_back();
  return cost::advise(weights, job, cluster, command, detail::common_experts(engine->state()));
}

}  // namespace

std::optional<std::string> explain_out_of_memory(const std::exception_ptr& error,
                                                 const World& world, const RunSettings& settings,
                                                 const Engine* engine) try {
  const auto shortage = shortage_in(error);
  if (shortage == Shortage::kNone) return std::nullopt;
  const auto cause = detail::cause_of(error);
  const auto message = cause.substr(0, cause.find("\nframe #0"));  // the CPU's has a stack trace
  return detail::concat(message, "\n", advice_for(shortage, message, world, settings, engine));
} catch (...) {
  return std::nullopt;  // the first error is the one to tell, and memory may be short here too
}

}  // namespace tandem
