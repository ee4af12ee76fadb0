#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

// Sharing a step's samples out among rows. It is a function of their lengths alone, so all ranks
// arrive at the same rows without communicating.
namespace tandem::detail {

/// One rank's micro-batch.
struct PackedRow {
  struct Part {
    /// Which of the step's samples it is.
    std::int64_t sample;
    std::int64_t start;
    std::int64_t length;
  };

  /// In the order of the step.
  std::vector<Part> parts;
  std::int64_t tokens = 0;
  /// With the padding at its end; at least 1.
  std::int64_t length = 0;
};

struct PackingRule {
  int ranks = 1;
  std::int64_t micro_batch = 1;
  /// No sample is longer, and no row is longer than `micro_batch` times this.
  std::int64_t limit = 1;
  /// Whether there are as many micro-batches as without packing, and not as few as possible.
  bool keeps_micro_batches = false;
};

/// The rows of micro-batch 0 by rank, then those of micro-batch 1, and so on.
std::vector<PackedRow> pack_rows(std::span<const std::int64_t> lengths, const PackingRule& rule);

/// Remembers the rows of the last few steps. Thread-safe.
class Packer {
 public:
  using Rows = std::shared_ptr<const std::vector<PackedRow>>;

  explicit Packer(const PackingRule& rule) : rule_(rule) {}

  /// The rows of the step that starts at position `step`, whose samples have `lengths()`.
  Rows rows(std::int64_t step, const std::function<std::vector<std::int64_t>()>& lengths);

 private:
  PackingRule rule_;
  std::mutex mutex_;
  std::deque<std::pair<std::int64_t, Rows>> recent_;
};

}  // namespace tandem::detail
