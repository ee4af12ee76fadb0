#include "tandem/group.h"

#include <utility>

#include "device/all_to_all.h"
#include "io/divisors.h"

namespace tandem {
namespace {

const std::shared_ptr<detail::WorldState>& agreed_on_shape(World& world, int size, int stride) {
  world.state()->host().require_same("ProcessGroup",
                                     {detail::concat("size ", size, " and stride ", stride)});
  return world.state();
}

}  // namespace

ProcessGroup::ProcessGroup(World& world, int size, int stride)
    : ProcessGroup(agreed_on_shape(world, size, stride), size, stride) {}

ProcessGroup::ProcessGroup(std::shared_ptr<detail::WorldState> world, int size, int stride)
    : world_(std::move(world)), size_(size), stride_(stride) {
  const int ranks = world_->size();
  if (stride < 1 || ranks % stride != 0) {
    throw Error("[ProcessGroup] stride ", stride, " does not divide the ", ranks, " ranks; use ",
                detail::divisors_text(ranks));
  }
  if (size < 1 || ranks / stride % size != 0) {
    throw Error("[ProcessGroup] size ", size,
                stride > 1 ? detail::concat(" times stride ", stride) : "", " does not divide the ",
                ranks, " ranks; use ", detail::divisors_text(ranks / stride));
  }
  member_ = detail::shape_of(*this).index(world_->rank());
  world_->create_group(detail::shape_of(*this));
}

int ProcessGroup::member(int number) const {
  if (number < 0 || number >= size_)
    throw Error("[ProcessGroup] there is no member ", number, "; use 0 to ", size_ - 1);
  return detail::shape_of(*this).member(world_->rank(), number);
}

}  // namespace tandem
