#include "cost/cluster.h"

#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <limits>
#include <map>

#include "io/text.h"

namespace tandem::detail::cost {
namespace {

constexpr double kMiB = 1 << 20;
constexpr double kGiB = 1 << 30;

// Shares of the published peaks. Large products on an H200 reach the first, and its copies a little
// more than the second. The network's was fitted to five step times on A100s; the link's is
// assumed.
constexpr double kFlopsShare = 0.73;
constexpr double kMemoryShare = 0.8;
constexpr double kNetworkShare = 0.95;
constexpr double kLinkShare = 0.8;
// An H200's large products in FP8 reach 1250 of 1979 TFLOP/s, and its pinned copies 55 of 64 GB/s.
constexpr double kFp8FlopsShare = 0.63;
constexpr double kHostShare = 0.86;
// Its `_grouped_mm` reaches 570 of 989 TFLOP/s, for 128 experts with 512 rows each.
constexpr double kGroupedFlopsShare = 0.576;

// On an H200: the idle time of a step for each of its launches, and the time for each launch of a
// step that waits for the host. The second includes autograd's and the engine's own work.
constexpr double kGapSeconds = 3.2e-6;
constexpr double kLaunchSeconds = 17e-6;

// The bytes that the process has mapped besides its data, such as libraries' code; 0 if unknown.
double mapped_beside_data() {
  std::array<double, 6> pages{};  // all come first, and the data last
  std::ifstream statm("/proc/self/statm");
  for (auto& count : pages) statm >> count;
  return statm ? (pages.front() - pages.back()) * static_cast<double>(sysconf(_SC_PAGESIZE)) : 0;
}

double physical_memory() {
  return static_cast<double>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
}

}  // namespace

Cluster gpu_cluster(const Gpu& gpu, bool half_precision, int ranks_per_node) {
  return {.device = std::string(gpu.name),
          .cuda = true,
          .flops = kFlopsShare * (half_precision ? gpu.half_flops : gpu.float_flops),
          .memory_bandwidth = kMemoryShare * gpu.memory_bandwidth,
          .cycle_seconds = 2 * gpu.lanes / gpu.float_flops,
          .launch_seconds = kLaunchSeconds,
          .gap_seconds = kGapSeconds,
          .memory = gpu.memory_gib * kGiB,
          // Allowances: for the context, NCCL and workspaces, and for the allocator's gaps.
          .fixed_overhead = 2 * kGiB,
          .overhead_share = 0.05,
          .ranks_per_node = ranks_per_node,
          .intra_bandwidth = kLinkShare * gpu.link_bandwidth,
          .inter_bandwidth = kNetworkShare * gpu.network_bandwidth * ranks_per_node,
          .latency = 5e-6,
          .has_fp8 = gpu.has_fp8,
          .fp8_gain = 2 * kFp8FlopsShare / kFlopsShare,
          .has_grouped_mm = gpu.has_fp8,  // of the known GPUs, both came with Hopper
          .grouped_gain = kGroupedFlopsShare / kFlopsShare,
          .bf16_gain = half_precision ? 1 : gpu.half_flops / gpu.float_flops,
          .host_bandwidth = kHostShare * gpu.host_bandwidth};
}

Cluster cpu_cluster(int ranks_per_node) {
  return {.device = "cpu",
          .flops = 60e9,
          .memory_bandwidth = std::numeric_limits<double>::infinity(),
          .memory = physical_memory() / ranks_per_node,
          // Libtorch and MPI as loaded, and the freed memory that malloc keeps.
          .fixed_overhead = 500 * kMiB,
          .overhead_share = 0.2,
          .ranks_per_node = ranks_per_node,
          .intra_bandwidth = 3e9,
          .inter_bandwidth = 1.2e9,
          .latency = 100e-6,
          .host_bandwidth = 3e9,
          .memory_is_hosts = true};
}

Cluster exhausted_gpu(std::string_view device_name, std::string_view message, bool half_precision,
                      int ranks_per_node) {
  const Gpu* gpu = find_gpu(device_name);
  auto cluster =
      gpu_cluster(gpu != nullptr ? *gpu : known_gpus()[0], half_precision, ranks_per_node);
  cluster.host_memory = physical_memory() / ranks_per_node;
  constexpr std::string_view kBefore = "total capacity of ";
  if (const auto place = message.find(kBefore); place != std::string_view::npos) {
    const auto rest = message.substr(place + kBefore.size());
    if (const auto gib = to_number<double>(rest.substr(0, rest.find(" GiB"))))
      cluster.memory = *gib * kGiB;
  }
  return cluster;
}

Cluster exhausted_host(int ranks_per_node) {
  auto cluster = cpu_cluster(ranks_per_node);
  for (const auto resource : {RLIMIT_DATA, RLIMIT_AS}) {
    rlimit limit{};
    if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) continue;
    // These limits count mapped memory, also the stacks and the holes in the heap that are never
    // touched. A trainer's data was 686 MiB when idle, and 1343 MiB with 423 MiB of tensors.
    auto limited = cluster;
    limited.memory = static_cast<double>(limit.rlim_cur);
    limited.fixed_overhead = (700 * kMiB) + (resource == RLIMIT_AS ? mapped_beside_data() : 0);
    limited.overhead_share = 0.6;
    if (limited.room_for_tensors() < cluster.room_for_tensors()) cluster = limited;
  }
  return cluster;
}

Route::Route(const Cluster& cluster, int ranks, int size, int stride, Pattern pattern)
    : latency_(cluster.latency * (size - 1)), sent_((size - 1.0) / size) {
  const bool ring = pattern == Pattern::kRing;
  double sent_inside = 0;
  for (int first = 0; first < ranks; first += cluster.ranks_per_node) {
    std::map<int, int> members;  // on this node, by their group's first rank
    for (int rank = first; rank < std::min(first + cluster.ranks_per_node, ranks); ++rank) {
      ++members[rank - (rank / stride % size * stride)];
    }
    double leaving = 0;
    for (const auto& [group, here] : members) {
      if (here > 1) sent_inside = std::max(sent_inside, ring ? sent_ : (here - 1.0) / size);
      if (here < size) leaving += ring ? sent_ : 1.0 * here * (size - here) / size;
    }
    sent_by_node_ = std::max(sent_by_node_, leaving);
  }
  seconds_per_byte_ =
      std::max(sent_inside / cluster.intra_bandwidth, sent_by_node_ / cluster.inter_bandwidth);
}

}  // namespace tandem::detail::cost
