#include "engine/segments.h"

#include <cstdint>

namespace tandem::detail {

at::Tensor local_parts(const at::Tensor& shard, const Layout& layout) {
  const auto bytes = layout.bytes - layout.sent_bytes;
  return bytes > 0 ? shard.narrow(0, shard.numel() - bytes, bytes) : at::Tensor();
}

void gather_segment(Communicator& communicator, const Layout::Segment& segment,
                    const Sharding& sharding, const at::Tensor& buffer, const at::Tensor& part) {
  auto* bytes = buffer.data_ptr<std::uint8_t>();
  communicator.all_gather(part.defined() ? part.const_data_ptr() : bytes + segment.own_byte_start(),
                          bytes + segment.byte_start, segment.part_bytes(), DType::kUInt8,
                          sharding.group_of(segment));
}

}  // namespace tandem::detail
