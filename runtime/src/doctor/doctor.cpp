// Runs the checks in turn, and prints what they find.
#include <algorithm>
#include <condition_variable>
#include <functional>
#include <iomanip>
#include <iostream>
#include <mutex>
#include <thread>

#include "doctor/checks.h"
#include "failure.h"
#include "io/text.h"
#include "tandem/log.h"
#include "tandem/tool.h"

namespace tandem::detail::doctor {
namespace {

constexpr const char* kNetworkAdvice =
    "Hosts must reach each other on all ports, through one network. Name its interface with "
    "mpirun --mca btl_tcp_if_include NAME and NCCL_SOCKET_IFNAME=NAME; NCCL_DEBUG=INFO shows what "
    "NCCL tries. If GPUs of one host fail, see whether NCCL_P2P_DISABLE=1 helps";
constexpr const char* kDeviceAdvice =
    "See that no other job holds the devices, and that this libtorch supports them";
constexpr const char* kDiskAdvice =
    "See that the folder's file system is mounted on every host and answers there";

struct Check {
  const char* name;
  std::function<Findings()> run;
  /// Printed if it hangs or throws.
  const char* advice = kNetworkAdvice;
};

/// Logs a warning unless it is destroyed within `delay`. On a hang the watchdog ends the job from
/// its own thread, so advice has to be printed before that.
class DelayedWarning {
 public:
  DelayedWarning(std::string message, std::chrono::duration<double> delay)
      : thread_([message = std::move(message), delay](const std::stop_token& stop) {
          std::mutex mutex;
          std::unique_lock lock(mutex);
          std::condition_variable_any().wait_for(lock, stop, delay, [] { return false; });
          if (!stop.stop_requested() && !message.empty()) log::warning(message);
        }) {}

 private:
  std::jthread thread_;
};

DelayedWarning warn_if_slow(const char* check, const char* advice, const WorldOptions& options) {
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return {rank == 0 ? concat("still waiting for the check of the ", check, ". ", advice) : "",
          options.timeout / 2};
}

void print_finding(const char* check, const Finding& finding) {
  constexpr const char* kVerdicts[] = {"ok", "warning", "FAILED"};
  std::cout << std::left << std::setw(9) << kVerdicts[static_cast<int>(finding.verdict)]
            << std::setw(13) << check << finding.fact << '\n';
  if (!finding.advice.empty()) std::cout << std::setw(22) << "" << finding.advice << '\n';
  std::cout << std::flush;
}

int run_checks(const tool::DoctorRequest& request) {
  const auto start = std::chrono::steady_clock::now();
  log::set_level(log::Level::kWarning);  // or the world would list the ranks too
  World world = [&] {
    const auto warning = warn_if_slow("start-up", kNetworkAdvice, request.world);
    return World(MPI_COMM_WORLD, request.world);
  }();

  const Check checks[] = {
      {"ranks", [&] { return check_ranks(world); }},
      {"libraries", [&] { return check_libraries(world); }},
      {"collectives", [&] { return check_collectives(world); }},
      {"kernels", [&] { return check_kernels(world); }, kDeviceAdvice},
      {"training", [&] { return check_training(world); }, kDeviceAdvice},
      {"folder", [&] { return check_folder(world, request.folder); }, kDiskAdvice}};
  Findings all;
  for (const auto& check : checks) try {
      const auto warning = warn_if_slow(check.name, check.advice, request.world);
      for (const auto& finding : check.run()) {
        if (world.rank() == 0) print_finding(check.name, finding);
        all.push_back(finding);
      }
    } catch (const std::exception&) {
      throw Error("the check of the ", check.name,
                  " broke off: ", cause_of(std::current_exception()), "\n", check.advice);
    }

  const auto failures = std::ranges::count(all, Verdict::kFailure, &Finding::verdict);
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  if (world.rank() == 0) {
    std::cout << concat(failures, " failure(s) and ",
                        std::ranges::count(all, Verdict::kWarning, &Finding::verdict),
                        " warning(s), in ", format_fixed(taken.count(), 1), " s\n")
              << std::flush;
  }
  return failures > 0 ? 1 : 0;
}

}  // namespace
}  // namespace tandem::detail::doctor

int tandem::tool::run_doctor(const DoctorRequest& request) {
  return detail::doctor::run_checks(request);
}
