#include "engine/parameter.h"

#include <ATen/ATen.h>

#include "engine/sharding.h"
#include "hash.h"

namespace tandem::detail {
namespace {

std::uint64_t sample_hash(const at::Tensor& flat) {
  constexpr std::int64_t kSamples = 256;
  const auto step = (flat.numel() / kSamples) | 1;
  const auto samples = flat.slice(0, 0, flat.numel(), step).to(at::kCPU, at::kFloat).contiguous();
  return hash_bytes({static_cast<const char*>(samples.const_data_ptr()), samples.nbytes()});
}

}  // namespace

std::vector<std::int64_t> Parameter::local_shape() const {
  auto local = shape;
  if (slot.expert_size > 1) local.front() /= slot.expert_size;
  return local;
}

Layout lay_out(const std::vector<Parameter>& parameters, const Sharding& sharding) {
  std::vector<Layout::Request> requests;
  requests.reserve(parameters.size());
  for (const auto& parameter : parameters)
    requests.push_back({parameter.tensor.numel(), parameter.gathered_width(), parameter.experts});
  return {requests, sharding.index, sharding.group.size, sharding.expert_group.size};
}

at::Tensor own_part(const at::Tensor& shard, const Layout::Segment& segment) {
  return shard.narrow(0, segment.shard_byte_start, segment.part_bytes());
}

at::Tensor take_slot(Parameter& parameter, const Layout::Slot& slot) {
  const auto flat = parameter.tensor.reshape({-1});
  parameter.slot = slot;
  parameter.shape = parameter.tensor.sizes().vec();
  parameter.initial_hash = sample_hash(flat);
  return flat.slice(0, slot.begin, slot.end);
}

}  // namespace tandem::detail
