#include "engine/offloaded_update.h"

#include <algorithm>
#include <map>
#include <utility>

#include "schedule/layout.h"

namespace tandem::detail {
namespace {

std::vector<at::Tensor> state_in_use(const SlicePiece& slice) {
  auto state = slice.tensors.state;
  std::erase_if(state, [](const at::Tensor& each) { return !each.defined(); });
  return state;
}

std::int64_t most_state_in_use(const std::vector<OptimizerWork>& work) {
  std::int64_t most = 0;
  for (const auto& each : work) {
    for (const auto& slice : each.slices)
      most = std::max<std::int64_t>(most, std::ssize(state_in_use(slice)));
  }
  return most;
}

}  // namespace

OffloadBuffer::OffloadBuffer(const std::vector<Unit*>& units, std::int64_t chunk_length,
                             std::int64_t state_tensors)
    : rows(1 + state_tensors), width(units.back()->shard().element_size()) {
  for (const auto* unit : units)
    row_length = std::max(row_length, std::min(chunk_length, unit->layout().shard_length));
}

OffloadedUpdate::OffloadedUpdate(WorldState& world, const std::vector<Unit*>& units,
                                 std::vector<OptimizerWork> work, std::int64_t chunk_length,
                                 UpdateStep step)
    : world_(world),
      work_(std::move(work)),
      step_(std::move(step)),
      dtype_(units.back()->shard().scalar_type()),
      buffer_(units, chunk_length, most_state_in_use(work_)) {
  for (auto* unit : units) units_.push_back({unit, unit->shard(), cut_into_chunks(*unit)});
}

std::vector<OffloadedUpdate::Chunk> OffloadedUpdate::cut_into_chunks(Unit& unit) const {
  if (unit.parameters().empty()) return {};
  std::map<std::int64_t, Chunk> by_start;
  for (std::size_t optimizer = 0; optimizer < work_.size(); ++optimizer) {
    for (const auto& slice : work_[optimizer].slices) {
      const auto& weights = slice.tensors.weights;
      if (!weights.is_alias_of(unit.parameters().front().slice)) continue;
      for (std::int64_t start = 0; start < weights.numel();) {
        const auto position = weights.storage_offset() + start;
        const auto column = position % buffer_.row_length;
        const auto length = std::min(buffer_.row_length - column, weights.numel() - start);
        by_start[position - column].pieces.push_back({optimizer, &slice, start, length, column});
        start += length;
      }
    }
  }

  std::vector<Chunk> chunks;
  for (auto& [start, chunk] : by_start) {
    chunk.start = start;
    std::ranges::sort(chunk.pieces, {}, &Piece::column);
    const auto& last = chunk.pieces.back();
    chunk.first_column = chunk.pieces.front().column;
    chunk.columns = round_up(last.column + last.length, kAlignment) - chunk.first_column;
    plan_copies(chunk, unit.shard());
    chunks.push_back(std::move(chunk));
  }
  return chunks;
}

void OffloadedUpdate::plan_copies(Chunk& chunk, const at::Tensor& shard) const {
  const auto copy_of = [this](const at::Tensor& host, std::int64_t start, std::int64_t length,
                              std::int64_t place) {
    return Copy{static_cast<std::byte*>(host.data_ptr()) + (start * buffer_.width),
                place * buffer_.width, length * buffer_.width};
  };
  if (moves_weights()) {
    chunk.copies = {
        copy_of(shard, chunk.start + chunk.first_column, chunk.columns, chunk.first_column)};
  }
  for (std::int64_t row = 1; row < buffer_.rows; ++row) {
    at::Tensor previous;
    for (const auto& piece : chunk.pieces) {
      const auto state = state_in_use(*piece.slice);
      if (row > std::ssize(state)) continue;
      const auto& host = state[row - 1];
      const auto copy =
          copy_of(host, piece.start, piece.length, (row * buffer_.row_length) + piece.column);
      // One copy takes neighbours with only padding between them, in both places.
      const auto last = previous.defined() ? chunk.copies.back() : Copy{};
      const auto distance = round_up(last.bytes, kAlignment * buffer_.width);
      if (previous.defined() && previous.is_alias_of(host) && copy.host - last.host == distance &&
          copy.offset - last.offset == distance) {
        chunk.copies.back().bytes = distance + copy.bytes;
      } else {
        chunk.copies.push_back(copy);
      }
      previous = host;
    }
  }
}

std::vector<int> OffloadedUpdate::chunks() const {
  std::vector<int> counts;
  counts.reserve(units_.size());
  for (const auto& unit : units_) counts.push_back(static_cast<int>(unit.chunks.size()));
  return counts;
}

void OffloadedUpdate::upload(int unit, int chunk, const at::Tensor& buffer, Stream stream) const {
  for (const auto& [host, offset, bytes] : units_[unit].chunks[chunk].copies)
    world_.backend().copy(buffer.data_ptr<std::uint8_t>() + offset, host, bytes, stream);
}

void OffloadedUpdate::download(int unit, int chunk, const at::Tensor& buffer, Stream stream) const {
  for (const auto& [host, offset, bytes] : units_[unit].chunks[chunk].copies)
    world_.backend().copy(host, buffer.const_data_ptr<std::uint8_t>() + offset, bytes, stream);
}

void OffloadedUpdate::update(int unit, int chunk, const at::Tensor& buffer) const {
  const auto& own = units_[unit].chunks[chunk];
  const auto elements = buffer.narrow(0, 0, buffer_bytes()).view(dtype_);
  std::vector<std::vector<SlicePiece>> pieces(work_.size());
  for (const auto& piece : own.pieces) {
    auto part = piece.slice->narrow(piece.start, piece.length);
    std::int64_t row = 0;
    const auto next_row = [&] {
      return elements.narrow(0, (row++ * buffer_.row_length) + piece.column, piece.length);
    };
    part.tensors.weights = next_row();
    for (auto& state : part.tensors.state) {
      if (state.defined()) state = next_row();
    }
    pieces[piece.optimizer].push_back(std::move(part));
  }
  for (std::size_t i = 0; i < work_.size(); ++i)
    update_pieces(*work_[i].optimizer, std::move(pieces[i]), step_);
  if (!moves_weights()) return;
  units_[unit].unit->refresh_range(own.start + own.first_column,
                                   elements.narrow(0, own.first_column, own.columns));
}

}  // namespace tandem::detail
