#include "kernels/choice.h"

#include <algorithm>
#include <mutex>
#include <set>
#include <sstream>
#include <vector>

#include "device/device.h"
#include "failure.h"
#include "io/environment.h"
#include "io/text.h"
#include "kernels/cuda/gpu.h"
#include "kernels/table.h"
#include "kernels/trials.h"
#include "progress.h"
#include "tandem/log.h"

namespace tandem::detail::kernels {
namespace {

enum class Setting : std::uint8_t { kAuto, kTandem, kLibtorch };

Setting read_setting() {
  const auto value = environment_variable("TANDEM_KERNELS");
  if (value.empty() || value == "auto") return Setting::kAuto;
  if (value == "tandem") return Setting::kTandem;
  if (value == "libtorch") return Setting::kLibtorch;
  throw Error("[kernels] TANDEM_KERNELS is '", value, "'; use auto, tandem or libtorch");
}

struct Fault {
  std::string cause;
  bool announced = false;
  bool shared = false;
};

struct Choice {
  std::recursive_mutex mutex;
  Setting setting = read_setting();
  std::set<std::string> checked;
  std::map<std::string, Fault> faults;
  /// The GPU's table for each dtype, without the experts' kernels and with them, once it is
  /// checked.
  std::map<std::pair<c10::ScalarType, bool>, Table> tables;

  void run_check(const std::string& name, const std::string& variant,
                 const std::function<void()>& check) {
    if (faults.contains(name) || !checked.insert(name + " " + variant).second) return;
    try {
      check();
    } catch (const std::exception&) {
      add_fault(name, cause_of(std::current_exception()));
    }
    note_progress();
  }

  void add_fault(const std::string& name, std::string cause) {
    std::ranges::replace(cause, '\n', ' ');
    faults.insert({name, {cause}});
    tables.clear();
  }

  void check_table(c10::Device device, c10::ScalarType dtype, bool with_experts) {
    for (const auto& operation : operations()) {
      if (operation.takes(device, dtype) && (with_experts || !operation.is_for_experts))
        run_check(operation.name, c10::toString(dtype), [&] { operation.check(device, dtype); });
    }
  }

  void announce(bool logs) {
    for (auto& [name, fault] : faults) {
      if (setting == Setting::kTandem) {
        throw Error("[kernels] TANDEM_KERNELS=tandem allows no fallback, but ", name,
                    " failed its check: ", fault.cause);
      }
      if (!std::exchange(fault.announced, true) && logs) {
        log::warning(concat("[kernels] ", name,
                            " failed its check, so a slower call of libtorch's ",
                            "takes its place: ", fault.cause));
      }
    }
  }
};

Choice& choice() {
  static auto* const instance = new Choice;
  return *instance;
}

bool has_cpu_loops(c10::ScalarType dtype) { return dtype == at::kFloat || dtype == at::kBFloat16; }

Table checked_table(c10::Device device, c10::ScalarType dtype, bool with_experts) {
  auto& chosen = choice();
  const std::scoped_lock lock(chosen.mutex);
  if (chosen.setting == Setting::kLibtorch) return libtorch_table();
  if (!is_gpu(device))
    return device.is_cpu() && has_cpu_loops(dtype) ? cpu_table() : libtorch_table();
  if (dtype != at::kFloat && dtype != at::kBFloat16 && dtype != at::kHalf) {
    note_fallback(device, "Tandem's kernels take only fp32, bf16 and fp16");
    return libtorch_table();
  }
  if (const auto known = chosen.tables.find({dtype, with_experts}); known != chosen.tables.end())
    return known->second;
  chosen.check_table(device, dtype, with_experts);
  chosen.announce(true);
  auto table = cuda_table();
  for (const auto& operation : operations()) {
    if (chosen.faults.contains(operation.name) || !operation.runs_on(device) ||
        (operation.is_for_experts && !with_experts)) {
      operation.copy_entry(table, libtorch_table());
    }
  }
  return chosen.tables[{dtype, with_experts}] = table;
}

}  // namespace

bool has_fp8(c10::Device device) {
  return !is_gpu(device) ||
         cuda::Gpu::at(gpu_index(device)).capability() >= cuda::kLeastFp8Capability;
}

Table table_for(const at::Tensor& like) { return table_for(like.device(), like.scalar_type()); }

Table table_for(c10::Device device, c10::ScalarType dtype) {
  return checked_table(device, dtype, false);
}

Table expert_table_for(const at::Tensor& like) {
  return checked_table(like.device(), like.scalar_type(), true);
}

void agree(WorldState& world, c10::ScalarType dtype, c10::ScalarType state_dtype) {
  const char* call = "choosing the kernels";
  world.host().all_or_none(call, [] { choice(); });
  auto& chosen = choice();
  const std::scoped_lock lock(chosen.mutex);
  std::uint8_t declined = chosen.setting == Setting::kLibtorch ? 1 : 0;
  world.host().merge_flags(call, {&declined, 1});
  if (declined != 0) {
    world.host().all_or_none(call, [&] {
      if (chosen.setting == Setting::kTandem)
        throw Error("[kernels] TANDEM_KERNELS is tandem on some ranks and libtorch on others");
    });
    chosen.setting = Setting::kLibtorch;
    return;
  }
  if (world.device_kind() != DeviceKind::kCuda) return;
  {
    const auto paused = world.pause_timeout();
    for (const auto each : {at::kFloat, dtype, state_dtype})
      chosen.check_table(tensor_device(world), each, false);
  }
  share_faults(world);
}

bool has_unshared_faults() {
  const std::scoped_lock lock(choice().mutex);
  return std::ranges::any_of(choice().faults, [](const auto& each) { return !each.second.shared; });
}

void share_faults(WorldState& world) {
  auto& chosen = choice();
  const std::scoped_lock lock(chosen.mutex);
  std::string own;
  for (const auto& [name, fault] : chosen.faults) {
    const auto where = fault.shared ? "" : concat("on rank ", world.rank(), ", ");
    own += concat(name, "\n", where, fault.cause, "\n");
  }
  const auto all = world.host().all_gather("sharing the kernels' faults", own);
  const auto earlier = std::exchange(chosen.faults, {});
  for (const auto& text : all) {
    std::istringstream lines(text);
    for (std::string name, cause; std::getline(lines, name) && std::getline(lines, cause);)
      chosen.add_fault(name, cause);
  }
  for (auto& [name, fault] : chosen.faults) {
    fault.shared = true;
    fault.announced = earlier.contains(name) && earlier.at(name).announced;
  }
  chosen.announce(world.rank() == 0);
}

std::map<std::string, std::string> faults() {
  const std::scoped_lock lock(choice().mutex);
  std::map<std::string, std::string> causes;
  for (const auto& [name, fault] : choice().faults) causes[name] = fault.cause;
  return causes;
}

bool passes(const std::string& name, const std::string& variant,
            const std::function<void()>& check) {
  auto& chosen = choice();
  const std::scoped_lock lock(chosen.mutex);
  chosen.run_check(name, variant, check);
  chosen.announce(true);
  return !chosen.faults.contains(name);
}

void note_fallback(c10::Device device, const char* why) {
  if (!is_gpu(device)) return;
  const std::scoped_lock lock(choice().mutex);
  if (choice().setting == Setting::kTandem)
    throw Error("[kernels] TANDEM_KERNELS=tandem allows no fallback, but ", why);
}

std::string describe(c10::Device device, c10::ScalarType dtype) {
  auto& chosen = choice();
  const std::scoped_lock lock(chosen.mutex);
  if (chosen.setting == Setting::kLibtorch) return "libtorch's kernels, as TANDEM_KERNELS asks";
  if (!is_gpu(device)) {
    return has_cpu_loops(dtype) ? "Tandem's kernels for the CPU"
                                : "libtorch's kernels, since Tandem has none for fp16 on the CPU";
  }
  std::vector<const char*> failed;
  bool any_passed = false;
  for (const auto& operation : operations()) {
    if (chosen.faults.contains(operation.name)) {
      failed.push_back(operation.name);
    } else if (!operation.is_for_experts &&
               (operation.takes(device, at::kFloat) || operation.takes(device, dtype))) {
      any_passed = true;
    }
  }
  if (!any_passed) return "libtorch's kernels, since none of our own passed its check on this GPU";
  if (!failed.empty())
    return concat("libtorch's kernels for ", join(failed, ", "),
                  ", where ours failed a check, and ours elsewhere");
  return concat("Tandem's kernels, compiled for sm_", cuda::Gpu::at(gpu_index(device)).capability(),
                " and checked against libtorch");
}

}  // namespace tandem::detail::kernels
