#include "muon/round.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <cmath>

#include "device/all_to_all.h"
#include "device/device.h"
#include "schedule/layout.h"

namespace tandem::detail {
namespace {

/// Views of some runs in their tensors and in a buffer. A GPU copies many in one launch.
struct RunViews {
  template <typename Runs>
  void add(const Runs& runs, at::TensorList tensors, const at::Tensor& buffer) {
    for (const auto& run : runs) {
      in_tensors.push_back(tensors[run.weight].narrow(0, run.start, run.count));
      in_buffer.push_back(buffer.narrow(0, run.place, run.count));
      if (run.scale == 1) continue;
      scaled.push_back(in_tensors.back());
      scales.emplace_back(run.scale);
    }
  }
  void fill_buffer() const {
    if (!in_buffer.empty()) at::_foreach_copy_(in_buffer, in_tensors);
  }
  void fill_tensors() const {
    if (!in_buffer.empty()) at::_foreach_copy_(in_tensors, in_buffer);
  }
  void scale_tensors() const {
    if (!scales.empty()) at::_foreach_mul_(scaled, scales);
  }

  std::vector<at::Tensor> in_tensors;
  std::vector<at::Tensor> in_buffer;
  /// Those of `in_tensors` whose scale is not 1.
  std::vector<at::Tensor> scaled;
  std::vector<at::Scalar> scales;
};

}  // namespace

double rms_scale(std::int64_t rows, std::int64_t columns) {
  return 0.2 * std::sqrt(static_cast<double>(std::max(rows, columns)));
}

void connect_for_rounds(WorldState& world) {
  std::vector<ByteRange> ranges(world.size());
  for (std::size_t rank = 0; rank < ranges.size(); ++rank) ranges[rank] = {rank, 1};
  const auto bytes = at::zeros({world.size()}, at::dtype(at::kByte).device(tensor_device(world)));
  all_to_all_bytes(world, "connecting Muon's ranks", bytes, ranges, at::empty_like(bytes), ranges);
}

MuonRound::MuonRound(const MatrixOwners& owners, const std::vector<Matrix>& matrices, int rank,
                     const std::vector<MatrixSlice>& slices) {
  const int ranks = owners.ranks();
  const int shard_size = owners.shard_size();
  std::vector<Runs> by_owner(ranks);
  std::vector<Runs> by_holder(shard_size);
  for (const auto& matrix : matrices) {
    const auto start = matrix.owner == rank ? add_to_batch(matrix) : 0;
    for (const auto& part : owners.parts_of(matrix)) {
      const bool stays = owners.stays(matrix, part);
      const auto in_owned = start + part.begin - matrix.begin;
      travels_ = travels_ || !stays;
      if (matrix.owner == rank && !stays)
        by_holder[part.holder].push_back({0, 1, in_owned, 0, part.count});
      if (part.holder != rank % shard_size) continue;
      const auto& slice = slices[matrix.weight];
      const Run run{matrix.weight, rms_scale(matrix.rows, matrix.columns) / slice.scale,
                    part.begin - slice.begin, in_owned, part.count};
      if (stays) {
        append(staying_, run);
      } else {
        by_owner[matrix.owner].push_back(run);
      }
    }
  }
  if (!travels_) return;

  out_ = {std::vector<ByteRange>(ranks), std::vector<ByteRange>(ranks)};
  for (int other = 0; other < ranks; ++other) {
    back_.held.push_back(pack(by_owner[other], held_length_));
    back_.staged.push_back(other < shard_size ? pack(by_holder[other], staged_length_)
                                              : back_.staged[other % shard_size]);
    for (const auto& run : by_owner[other]) append(returned_, run);
    if (other / shard_size != rank / shard_size) continue;
    out_.held[other] = back_.held[other];
    out_.staged[other] = back_.staged[other];
    for (const auto& run : by_owner[other]) append(sent_, run);
    for (const auto& run : by_holder[other % shard_size]) append(staged_, run);
  }
}

void MuonRound::append(Runs& runs, const Run& run) {
  const auto continues = [&](const Run& last) {
    return last.weight == run.weight && last.scale == run.scale &&
           last.start + last.count == run.start && last.place + last.count == run.place;
  };
  if (!runs.empty() && continues(runs.back())) {
    runs.back().count += run.count;
  } else {
    runs.push_back(run);
  }
}

ByteRange MuonRound::pack(Runs& runs, std::int64_t& length) {
  const auto start = length;
  for (auto& run : runs) {
    run.place = length;
    length += run.count;
  }
  return {start * sizeof(at::BFloat16), (length - start) * sizeof(at::BFloat16)};
}

std::int64_t MuonRound::add_to_batch(const Matrix& matrix) {
  if (batches_.empty() || !batches_.back().first.has_shape_of(matrix)) {
    owned_length_ = round_up(owned_length_, kAlignment);
    batches_.push_back({matrix, owned_length_, 0});
  }
  ++batches_.back().count;
  owned_length_ += matrix.elements();
  return owned_length_ - matrix.elements();
}

void MuonRound::run(WorldState& world, const std::vector<at::Tensor>& gradients,
                    const NewtonSchulzSettings& settings) const {
  const auto owned =
      at::empty({owned_length_}, at::dtype(at::kBFloat16).device(tensor_device(world)));
  collect(world, gradients, owned);
  for (const auto& [first, start, count] : batches_) {
    const auto batch = owned.narrow(0, start, count * first.elements());
    newton_schulz(batch.view({count, first.rows, first.columns}), settings);
  }
  hand_back(world, gradients, owned);
}

void MuonRound::collect(WorldState& world, const std::vector<at::Tensor>& gradients,
                        const at::Tensor& owned) const {
  const auto held = owned.new_empty({held_length_});
  RunViews directions;
  directions.add(staying_, gradients, owned);
  directions.add(sent_, gradients, held);
  directions.fill_buffer();
  if (!travels_) return;

  const auto staged = owned.new_empty({staged_length_});
  all_to_all_bytes(world, "Muon's matrices to their owners", held, out_.held, staged, out_.staged);
  RunViews arrived;
  arrived.add(staged_, owned, staged);
  arrived.fill_tensors();
}

void MuonRound::hand_back(WorldState& world, const std::vector<at::Tensor>& gradients,
                          const at::Tensor& owned) const {
  const auto held = owned.new_empty({held_length_});
  if (travels_) {
    const auto staged = owned.new_empty({staged_length_});
    RunViews leaving;
    leaving.add(staged_, owned, staged);
    leaving.fill_buffer();
    all_to_all_bytes(world, "Muon's matrices from their owners", staged, back_.staged, held,
                     back_.held);
  }
  RunViews results;
  results.add(staying_, gradients, owned);
  results.add(returned_, gradients, held);
  results.fill_tensors();
  results.scale_tensors();
}

}  // namespace tandem::detail
