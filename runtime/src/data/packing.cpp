#include "data/packing.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <queue>

namespace tandem::detail {
namespace {

// With 32 lengths between two powers of two, a GPU's allocator and its choices of kernels meet the
// same sizes again and again, and from 256 tokens on these are multiples of 8.
std::int64_t rounded_row_length(std::int64_t tokens) {
  constexpr std::int64_t kEmptyRow = 8;
  if (tokens == 0) return kEmptyRow;
  const auto unit = std::max<std::int64_t>(
      1, static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(tokens))) / 32);
  return (tokens + unit - 1) / unit * unit;
}

// Each sample, from the longest on, goes to the row that has the fewest tokens so far. The rows
// come back from the fullest on.
std::vector<PackedRow> deal_to_rows(std::span<const std::int64_t> lengths,
                                    std::span<const std::int64_t> longest_first,
                                    std::int64_t count) {
  std::vector<PackedRow> rows(count);
  using Load = std::pair<std::int64_t, std::int64_t>;  // tokens, and the row
  std::priority_queue<Load, std::vector<Load>, std::greater<>> emptiest;
  for (std::int64_t number = 0; number < count; ++number) emptiest.emplace(0, number);
  for (const auto sample : longest_first) {
    const auto number = emptiest.top().second;
    emptiest.pop();
    rows[number].parts.push_back({.sample = sample, .start = 0, .length = lengths[sample]});
    rows[number].tokens += lengths[sample];
    emptiest.emplace(rows[number].tokens, number);
  }
  std::ranges::stable_sort(rows, std::greater<>(), &PackedRow::tokens);
  return rows;
}

void lay_out_row(PackedRow& row, std::int64_t most_tokens) {
  std::ranges::sort(row.parts, {}, &PackedRow::Part::sample);
  std::int64_t end = 0;
  for (auto& part : row.parts) part.start = std::exchange(end, end + part.length);
  row.length = std::min(rounded_row_length(row.tokens), most_tokens);
}

}  // namespace

std::vector<PackedRow> pack_rows(std::span<const std::int64_t> lengths, const PackingRule& rule) {
  std::vector<std::int64_t> longest_first(lengths.size());
  std::iota(longest_first.begin(), longest_first.end(), 0);
  std::ranges::stable_sort(longest_first, std::greater<>(),
                           [&](std::int64_t sample) { return lengths[sample]; });

  const auto micro_batches_for = [&](std::int64_t items, std::int64_t in_a_row) {
    return std::max<std::int64_t>(
        1, (((items + in_a_row - 1) / in_a_row) + rule.ranks - 1) / rule.ranks);
  };
  const auto most_tokens = rule.micro_batch * rule.limit;
  // With this many, a sample always finds a row that has fewer than `micro_batch` others. The
  // emptiest row has no more tokens than that one, and so has room too.
  const auto enough = micro_batches_for(std::ssize(lengths), rule.micro_batch);
  const auto tokens = std::accumulate(lengths.begin(), lengths.end(), std::int64_t{0});
  auto count = rule.keeps_micro_batches ? enough : micro_batches_for(tokens, most_tokens);
  auto rows = deal_to_rows(lengths, longest_first, count * rule.ranks);
  while (rows.front().tokens > most_tokens && count < enough) {
    count = std::min(enough, count + 1 + (count / 32));
    rows = deal_to_rows(lengths, longest_first, count * rule.ranks);
  }

  // Ranks wait for each other in every micro-batch, so rows of like length run at the same time.
  // The first rank and the last take turns at the longest of them.
  for (std::int64_t number = 1; number < count; number += 2)
    std::ranges::reverse(std::span(rows).subspan(number * rule.ranks, rule.ranks));
  for (auto& row : rows) lay_out_row(row, most_tokens);
  return rows;
}

Packer::Rows Packer::rows(std::int64_t step,
                          const std::function<std::vector<std::int64_t>()>& lengths) {
  constexpr std::size_t kRemembered = 16;
  const std::scoped_lock lock(mutex_);
  for (const auto& [start, known] : recent_) {
    if (start == step) return known;
  }
  auto made = std::make_shared<const std::vector<PackedRow>>(pack_rows(lengths(), rule_));
  if (recent_.size() == kRemembered) recent_.pop_back();
  recent_.emplace_front(step, made);
  return made;
}

}  // namespace tandem::detail
