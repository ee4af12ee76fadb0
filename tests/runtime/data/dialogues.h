#pragma once

#include <torch/types.h>

#include <algorithm>
#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "support/job.h"
#include "support/net.h"
#include "tandem/collectives.h"
#include "tandem/dataset.h"
#include "tandem/error.h"

namespace tandem::test {

using Lengths = std::vector<std::int64_t>;

// Each starts with its index plus 1, and the first third of its targets do not count.
struct Dialogues final : Dataset {
  static constexpr std::int64_t kVocabulary = 53;

  explicit Dialogues(Lengths each) : lengths(std::move(each)) {}

  Tensor tokens(std::int64_t index) const {
    return ((torch::arange(lengths[index]).square() * 7) + index + 1).remainder(kVocabulary);
  }
  Tensor targets(std::int64_t index) const {
    auto all = ((tokens(index) * 3) + 1).remainder(kVocabulary);
    all.slice(0, 0, lengths[index] / 3).fill_(-100);
    return all;
  }

  std::int64_t size() const override { return std::ssize(lengths); }
  std::vector<Field> fields() const override {
    const auto limit = std::ranges::max(lengths);
    return {{"tokens", {limit}, torch::kLong, 0}, {"targets", {limit}, torch::kLong, -100}};
  }
  std::optional<std::int64_t> sample_length(std::int64_t index) const override {
    return promises ? promises(index) : lengths[index];
  }
  void read(std::int64_t index, const Sample& sample) const override {
    ++*reads;
    if (index == bad) throw Error("a bad dialogue");
    for (const auto* field : {"tokens", "targets"}) sample.set_length(field, lengths[index]);
    sample["tokens"].copy_(tokens(index));
    sample["targets"].copy_(targets(index));
  }

  Lengths lengths;
  std::int64_t bad = -1;
  std::function<std::optional<std::int64_t>(std::int64_t)> promises;
  std::shared_ptr<std::atomic<int>> reads = std::make_shared<std::atomic<int>>();
};

inline Lengths uneven_lengths() {
  return {3, 70, 1, 9, 41, 12, 2, 67, 5, 30, 8, 19, 4, 4, 55, 6, 23};
}

inline double sum_over_ranks(std::int64_t own) {
  const auto sum = torch::full({1}, static_cast<double>(own),
                               torch::dtype(torch::kDouble).device(device(world())));
  all_reduce(world(), sum);
  return sum.item<double>();
}

}  // namespace tandem::test
