#include "engine/gradients.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "kernels/table.h"

namespace tandem::detail {
namespace {

// Each addition converts its operand into a temporary.
at::Tensor sum_rows_in_pieces(const at::Tensor& rows, const at::Tensor& sum) {
  constexpr std::int64_t kPiece = 1 << 16;
  sum.copy_(rows[0]);
  for (std::int64_t row = 1; row < rows.size(0); ++row) {
    for (std::int64_t start = 0; start < sum.numel(); start += kPiece)
      sum.slice(0, start, start + kPiece).add_(rows[row].slice(0, start, start + kPiece));
  }
  return sum;
}

}  // namespace

Gradients::Gradients(std::vector<Parameter>& parameters, const Layout& layout,
                     const ShardSpec& spec)
    : parameters_(parameters), layout_(layout), spec_(spec) {}

void Gradients::allocate() {
  by_position_.clear();
  for (auto& parameter : parameters_) {
    parameter.slice_gradient.reset();
    if (parameter.trained) by_position_.push_back(&parameter);
  }
  std::ranges::stable_sort(by_position_, {},
                           [](const Parameter* each) { return each->slot.start; });
  trained_ = by_position_.size() == parameters_.size() ? Trained::kAll : Trained::kSome;
  if (by_position_.empty()) trained_ = Trained::kNone;

  // If all are trained, the gradient mirrors the shard. Otherwise the trained slices are packed.
  const bool mirrors = trained_ == Trained::kAll;
  runs_.clear();
  std::int64_t length = mirrors ? layout_.shard_length : 0;
  std::vector<std::int64_t> starts;
  for (const auto* parameter : by_position_) {
    const auto& slot = parameter->slot;
    starts.push_back(mirrors ? slot.shard_start : length);
    if (mirrors || slot.begin == slot.end) continue;
    if (!bypasses_buffers(*parameter))
      runs_.push_back({slot.start + slot.begin - slot.first, length, slot.end - slot.begin});
    length += round_up(slot.end - slot.begin, kAlignment);
  }
  for (const auto& segment : layout_.segments) {
    if (mirrors && segment.start < buffer_length())
      runs_.push_back({segment.own_start, segment.shard_start, segment.part});
  }
  bypass_start_ =
      runs_.empty() ? 0 : round_up(runs_.back().shard_start + runs_.back().length, kAlignment);

  grad_shard_.reset();
  grad_shard_ = at::zeros({length}, at::dtype(spec_.state_dtype).device(spec_.device));
  for (std::size_t i = 0; i < by_position_.size(); ++i) {
    auto& parameter = *by_position_[i];
    parameter.slice_gradient =
        grad_shard_.narrow(0, starts[i], parameter.slice.numel()).variable_data();
  }
}

bool Gradients::bypasses_buffers(const Parameter& parameter) const {
  return parameter.slot.expert_size > 1 && spec_.sharding.same_experts.size == 1 && !rounds();
}

bool Gradients::is_written_in_shard(const Parameter& parameter) const {
  return buffer_.is_same(grad_shard_) || bypasses_buffers(parameter);
}

void Gradients::open(const at::Tensor& buffer) {
  buffer_ = buffer;
  for (auto& parameter : parameters_)
    parameter.written = parameter.used && is_written_in_shard(parameter);
}

std::int64_t Gradients::start_of(const Parameter& parameter) const {
  return is_written_in_shard(parameter) ? parameter.slice_gradient.storage_offset()
                                        : parameter.slot.start;
}

at::Tensor Gradients::claim(Parameter& parameter) {
  parameter.written = parameter.used = true;
  return (is_written_in_shard(parameter) ? grad_shard_ : buffer_)
      .narrow(0, start_of(parameter), parameter.slot.count)
      .view(parameter.local_shape());
}

void Gradients::add(Parameter& parameter, const at::Tensor& gradient) {
  const auto dense = gradient.is_sparse() ? gradient.to_dense() : gradient;
  if (parameter.written) {
    claim(parameter).add_(dense);
  } else {
    claim(parameter).copy_(dense);
  }
}

// Padding counts in the norm, so it is zeroed too.
void Gradients::zero_gaps(bool in_shard, std::int64_t begin, std::int64_t end) const {
  const auto zero_up_to = [&](std::int64_t stop) {
    if (begin < stop) (in_shard ? grad_shard_ : buffer_).slice(0, begin, stop).zero_();
  };
  for (const auto* parameter : by_position_) {
    if (!parameter->written || is_written_in_shard(*parameter) != in_shard) continue;
    zero_up_to(start_of(*parameter));
    begin = std::max(begin, start_of(*parameter) + parameter->slot.count);
  }
  zero_up_to(end);
}

void Gradients::close() {
  const bool is_shard_open = buffer_.is_same(grad_shard_);
  zero_gaps(true, is_shard_open ? 0 : bypass_start_, grad_shard_.numel());
  if (trained_ == Trained::kAll && !is_shard_open) {
    zero_gaps(false, 0, buffer_length());
  } else {
    // Of a buffer, only the trained slices are stored.
    for (const auto* parameter : by_position_) {
      if (!parameter->written && !is_written_in_shard(*parameter))
        buffer_.narrow(0, parameter->slot.start, parameter->slot.count).zero_();
    }
  }
  buffer_.reset();
}

void Gradients::reduce(WorldState& world, const std::string& label, const at::Tensor& buffer,
                       bool to_shard) const {
  auto* data = buffer.data_ptr<float>();
  for (const auto& segment : layout_.segments) {
    if (segment.is_local()) continue;
    float* part =
        to_shard ? grad_shard_.data_ptr<float>() + segment.shard_start : data + segment.own_start;
    world.collective(label).reduce_scatter(data + segment.start, part, segment.part,
                                           spec_.sharding.group_of(segment));
  }
}

void Gradients::begin_stores(bool is_first_of_step) {
  if (!rounds()) return;
  if (is_first_of_step) {
    const auto place = kernels::mix_keys(unit_, spec_.sharding.index);
    rounding_key_ = kernels::mix_keys(spec_.step_key(), place);
  }
  rounding_key_ = kernels::mix_keys(rounding_key_, kernels::key_of("gradients"));
}

void Gradients::store(const Run& run, const at::Tensor& from, bool add) const {
  const auto to = grad_shard_.narrow(0, run.shard_start, run.length);
  if (rounds()) {
    kernels::table_for(to).round_to_bf16(from, to, add, {rounding_key_, run.shard_start});
  } else if (add) {
    to.add_(from);
  } else {
    to.copy_(from);
  }
}

void Gradients::store_reduced(const at::Tensor& buffer, bool add) {
  begin_stores(!add);
  for (const auto& run : runs_) store(run, buffer.narrow(0, run.buffer_start, run.length), add);
}

void Gradients::sum_replicas(WorldState& world, const std::string& label) const {
  sum_replicas(world, label, grad_shard_);
}

void Gradients::widen(const at::Tensor& buffer) const {
  buffer.narrow(0, 0, grad_shard_.numel()).copy_(grad_shard_);
}

void Gradients::sum_replicas(WorldState& world, const std::string& label,
                             const at::Tensor& buffer) const {
  world.collective(label).sum(buffer.data_ptr<float>(), grad_shard_.numel(),
                              spec_.sharding.replicas);
}

void Gradients::round_sum(const at::Tensor& buffer) {
  const auto length = grad_shard_.numel();
  begin_stores(false);
  if (length > 0) store({0, 0, length}, buffer.narrow(0, 0, length), false);
}

void Gradients::pack(const at::Tensor& buffer, const at::Tensor& packed) const {
  packed.narrow(0, 0, layout_.sent_length).copy_(buffer.narrow(0, 0, layout_.sent_length));
}

void Gradients::all_to_all(WorldState& world, const std::string& label, const at::Tensor& packed,
                           const at::Tensor& buffer) const {
  for (const auto& segment : layout_.segments) {
    if (segment.is_local()) continue;
    world.collective(label).all_to_all(
        packed.const_data_ptr<at::BFloat16>() + segment.start,
        static_cast<at::BFloat16*>(buffer.data_ptr()) + segment.start,
        segment.part * sizeof(at::BFloat16), spec_.sharding.group_of(segment));
  }
}

void Gradients::unpack(const at::Tensor& buffer, bool add) {
  begin_stores(!add);
  const auto arrived = buffer.view(at::kBFloat16);
  for (const auto& run : runs_) {
    const auto& segment = *std::ranges::find_if(layout_.segments, [&](const auto& each) {
      return run.buffer_start < each.own_start + each.part;
    });
    if (segment.is_local()) {
      store(run, buffer.narrow(0, run.buffer_start, run.length), add);
      continue;
    }
    const int ranks = segment.ranks;
    const auto rows = arrived.narrow(0, segment.start, ranks * segment.part)
                          .view({ranks, segment.part})
                          .narrow(1, run.buffer_start - segment.own_start, run.length);
    auto scratch = buffer.narrow(0, layout_.sent_length / 2, run.length);
    if (!spec_.device.is_cpu()) {
      store(run, at::sum_out(scratch, rows, {0}, false, at::kFloat), add);
      continue;
    }
    // The CPU's kernel would first allocate all rows in fp32.
    if (rounds()) {
      store(run, sum_rows_in_pieces(rows, scratch), add);
      continue;
    }
    for (int rank = 0; rank < ranks; ++rank) store(run, scratch.copy_(rows[rank]), add || rank > 0);
  }
}

}  // namespace tandem::detail
