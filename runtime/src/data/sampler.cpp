#include "data/sampler.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "io/checksum.h"

namespace tandem::detail {
namespace {

std::int64_t divide_up(std::int64_t count, std::int64_t part) { return (count + part - 1) / part; }

}  // namespace

// A Feistel network permutes the next power of four; following its cycle leads back into range.
std::int64_t permute(std::int64_t index, std::int64_t size, std::uint64_t key) {
  constexpr int kRounds = 8;
  // Halves of fewer bits would reach only some of the permutations of a small set.
  const int half = std::max(3, (static_cast<int>(std::bit_width<std::uint64_t>(size - 1)) + 1) / 2);
  const std::uint64_t mask = (std::uint64_t{1} << half) - 1;
  do {
    std::uint64_t left = static_cast<std::uint64_t>(index) >> half;
    std::uint64_t right = index & mask;
    for (int round = 0; round < kRounds; ++round) {
      left = std::exchange(right, left ^ (combine(key + round, right) & mask));
    }
    index = static_cast<std::int64_t>((left << half) | right);
  } while (index >= size);
  return index;
}

std::int64_t Sampler::step_start(std::int64_t position) const {
  const std::int64_t left = size - (position % size);
  return last_batch == LastBatch::kDrop && left < global_batch ? position + left : position;
}

std::int64_t Sampler::samples(std::int64_t step) const {
  return last_batch == LastBatch::kFill ? std::min(global_batch, size - (step % size))
                                        : global_batch;
}

std::int64_t Sampler::next_step(std::int64_t step) const {
  return step_start(step + samples(step));
}

std::int64_t Sampler::micro_batches(std::int64_t step) const {
  if (packer) return std::ssize(*packed_rows(step)) / ranks;
  return divide_up(samples(step), micro_batch * ranks);
}

Sampler::Place Sampler::next(Place place) const {
  if (place.number + 1 < micro_batches(place.step)) return {place.step, place.number + 1};
  return {next_step(place.step), 0};
}

std::int64_t Sampler::rows(Place place) const {
  if (packer) return std::max<std::int64_t>(1, std::ssize(packed_row(place)->parts));
  return std::min(micro_batch, divide_up(global_batch, ranks) - (place.number * micro_batch));
}

Sampler::Pick Sampler::pick(Place place, std::int64_t row) const {
  const std::int64_t offset = (place.number * micro_batch * ranks) + (rank * rows(place)) + row;
  const std::int64_t real = samples(place.step);
  auto picked = at(place.step + (offset % real));
  picked.filler = offset >= real;
  return picked;
}

Packer::Rows Sampler::packed_rows(std::int64_t step) const {
  return packer->rows(step, [&] { return lengths(step); });
}

std::shared_ptr<const PackedRow> Sampler::packed_row(Place place) const {
  const auto all = packed_rows(place.step);
  return {all, &all->at((place.number * ranks) + rank)};
}

std::vector<std::int64_t> Sampler::lengths(std::int64_t step) const {
  std::vector<std::int64_t> each(samples(step));
  for (std::int64_t i = 0; i < std::ssize(each); ++i)
    each[i] = length_of(order->at(step + i, order_seed()));
  return each;
}

std::int64_t Sampler::computed_tokens(std::int64_t step,
                                      const std::vector<std::int64_t>& each) const {
  const auto in_all_parts = [&](std::int64_t length) {
    return divide_up(length, context_size) * context_size;
  };
  std::int64_t tokens = 0;
  if (packer) {
    const auto all = packed_rows(step);
    for (const auto& row : *all) tokens += in_all_parts(row.length);
    return tokens;
  }
  // Micro-batch after micro-batch and rank after rank, as `pick` deals them.
  std::int64_t offset = 0;
  for (std::int64_t batch = 0; batch < micro_batches(step) * ranks; ++batch) {
    const auto count = rows({step, batch / ranks});
    std::int64_t longest = 0;
    for (const auto end = offset + count; offset < end; ++offset)
      longest = std::max(longest, each[offset % std::ssize(each)]);
    tokens += count * in_all_parts(longest);
  }
  return tokens;
}

Sampler::Pick Sampler::at(std::int64_t position) const {
  const std::int64_t index = order->at(position, order_seed());
  const std::uint64_t key = combine(seed, position / size);
  return {.position = position,
          .index = index,
          .seed = combine(~key, order->repeats() ? position : index),
          .filler = false};
}

void Sampler::read_ahead(Place place) const {
  order->read_ahead(place.step + (place.number * micro_batch * ranks), order_seed());
}

}  // namespace tandem::detail
