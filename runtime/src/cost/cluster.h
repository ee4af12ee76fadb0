#pragma once

#include <cstdint>
#include <limits>
#include <string>
#include <string_view>

#include "cost/gpus.h"

namespace tandem::detail::cost {

/// Devices and links. Rates are those that a job sustains, per second, and not peaks.
struct Cluster {
  std::string device;
  bool cuda = false;
  /// Of matrix products.
  double flops = 0;
  /// Infinite where `flops` has been measured on the whole model.
  double memory_bandwidth = 0;
  /// Seconds for one of `Work::cycles`, with all multiprocessors at work.
  double cycle_seconds = 0;
  /// What each launch costs: the host, which queues it, and the device, which idles between
  /// kernels.
  double launch_seconds = 0;
  double gap_seconds = 0;
  /// Bytes per rank.
  double memory = 0;
  /// What a rank needs besides its tensors: so many bytes, and this share of their peak.
  double fixed_overhead = 0;
  double overhead_share = 0;

  int ranks_per_node = 1;
  /// What a rank can send to the others of its node, and a whole node to other nodes.
  double intra_bandwidth = 0;
  double inter_bandwidth = 0;
  /// Seconds for each peer in a collective.
  double latency = 0;

  /// Whether the device itself multiplies in FP8, and the rate of that as a multiple of `flops`.
  bool has_fp8 = false;
  double fp8_gain = 1;
  /// Whether `_grouped_mm` is one kernel in bf16. Otherwise each expert takes its own products.
  bool has_grouped_mm = false;
  /// The rates of `_grouped_mm`, and of products in bf16, as multiples of `flops`.
  double grouped_gain = 1;
  double bf16_gain = 1;
  /// Of a rank's copies from pinned memory, and of those to it at the same time.
  double host_bandwidth = std::numeric_limits<double>::infinity();
  /// The bytes that a rank may offload.
  double host_memory = std::numeric_limits<double>::infinity();
  /// Whether they count against `memory` too, as those of a CPU rank do.
  bool memory_is_hosts = false;

  /// The most bytes of tensors that fit.
  double room_for_tensors() const { return (memory - fixed_overhead) / (1 + overhead_share); }
};

Cluster gpu_cluster(const Gpu& gpu, bool half_precision, int ranks_per_node);
/// Nodes with this host's memory, and nominal rates.
Cluster cpu_cluster(int ranks_per_node);

/// For the process at hand, when an allocation has failed. A GPU's memory is that which libtorch's
/// `message` names, and one that is not known has an A100's rates.
Cluster exhausted_gpu(std::string_view device_name, std::string_view message, bool half_precision,
                      int ranks_per_node);
/// A rank's memory is its share of the host's, or the process's limit if that leaves less room.
Cluster exhausted_host(int ranks_per_node);

/// What one collective costs, in all groups at once, by the bytes of the whole array.
class Route {
 public:
  enum class Pattern : std::uint8_t {
    kRing,    // each part passes from neighbour to neighbour, and so leaves a node once
    kDirect,  // each rank sends each peer a part
  };

  /// A group is `size` ranks that lie `stride` apart. Nodes hold consecutive ranks.
  Route(const Cluster& cluster, int ranks, int size, int stride, Pattern pattern);

  double seconds(double bytes) const { return latency_ + (bytes * seconds_per_byte_); }
  /// By each rank.
  double sent(double bytes) const { return bytes * sent_; }
  /// By the busiest node, to other nodes.
  double sent_by_node(double bytes) const { return bytes * sent_by_node_; }

 private:
  double latency_;
  double sent_;
  double sent_by_node_ = 0;
  double seconds_per_byte_ = 0;
};

}  // namespace tandem::detail::cost
