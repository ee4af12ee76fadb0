#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

namespace tandem::detail {

/// Which shapes cuDNN's attention gets. It builds a plan for each, in about 130 ms, and then saves
/// about half a millisecond a call. So the first shape gets one, and any other once it has come
/// often enough to have paid for it, up to a few.
class PlanPolicy {
 public:
  static constexpr int kCallsForAPlan = 256;
  static constexpr int kMostPlans = 8;

  bool admits(const std::vector<std::int64_t>& shape) {
    if (calls_.size() >= kMostShapes)
      std::erase_if(calls_, [](const auto& each) { return each.second < kCallsForAPlan; });
    auto& calls = calls_[shape];
    if (calls == kCallsForAPlan) return true;
    if (plans_ == kMostPlans || (plans_ > 0 && ++calls < kCallsForAPlan)) return false;
    calls = kCallsForAPlan;
    ++plans_;
    return true;
  }

 private:
  static constexpr std::size_t kMostShapes = 4096;

  std::map<std::vector<std::int64_t>, int> calls_;
  int plans_ = 0;
};

}  // namespace tandem::detail
