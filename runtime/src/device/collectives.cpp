#include "tandem/collectives.h"

#include <ATen/ATen.h>
#include <ATen/record_function.h>

#include "cost/gpus.h"
#include "device/device.h"
#include "device/inline_collective.h"

namespace tandem {
namespace detail {

void inline_collective(WorldState& world, std::string_view operation,
                       const std::function<void(Communicator&)>& issue) {
  if (world.size() == 1) return;
  const Stream compute = compute_stream(world);
  const Stream communication = world.backend().communication_stream();
  const auto event = world.backend().make_event();
  event->record(compute);
  event->block(communication);
  issue(world.collective(operation));
  event->record(communication);
  event->block(compute);
}

}  // namespace detail

namespace {

using detail::DType;

// Checks that all ranks have the same shape and dtype, and returns a dense tensor on the device.
at::Tensor stage(World& world, const std::string& call, const at::Tensor& tensor,
                 at::ScalarType (*wire_type)(at::ScalarType)) {
  if (!tensor.defined() || tensor.layout() != at::kStrided) {
    throw Error("[", call, "] the tensor is undefined or not dense");
  }
  RECORD_USER_SCOPE("tandem::collective");  // which the engine's ClippingCheck looks for
  world.state()->host().require_same(
      call, {detail::concat("a ", tensor.scalar_type(), " tensor of shape ", tensor.sizes())});
  return tensor.detach().to(device(world), wire_type(tensor.scalar_type())).contiguous();
}

void deliver(const at::Tensor& tensor, const at::Tensor& result) {
  tensor.detach().copy_(result);  // costs nothing if they are the same memory
}

at::ScalarType unchanged(at::ScalarType type) { return type; }

at::ScalarType widened(at::ScalarType type) {
  if (c10::isComplexType(type)) throw Error("[all_reduce] complex tensor; pass view_as_real of it");
  if (c10::isFloatingType(type)) return type == at::kDouble ? at::kDouble : at::kFloat;
  return at::kLong;
}

}  // namespace

at::Device device(const World& world) { return detail::tensor_device(*world.state()); }

std::optional<double> peak_flops(const World& world, at::ScalarType dtype) {
  return detail::peak_flops(world.device_name(), c10::elementSize(dtype) == 2);
}

void all_reduce(World& world, const at::Tensor& tensor, ReduceOp op) {
  using detail::Reduction;
  constexpr const char* kNames[] = {"sum", "mean", "max", "min"};
  constexpr Reduction kReductions[] = {Reduction::kSum, Reduction::kSum, Reduction::kMax,
                                       Reduction::kMin};
  const auto call = detail::concat("all_reduce(", kNames[static_cast<int>(op)], ")");
  if (op == ReduceOp::kMean && tensor.defined() && !tensor.is_floating_point()) {
    throw Error("[", call, "] the tensor is ", tensor.scalar_type(), "; use a floating-point one");
  }
  const auto data = stage(world, call, tensor, widened);
  DType type = DType::kInt64;
  if (data.is_floating_point()) type = data.element_size() == 8 ? DType::kFloat64 : DType::kFloat32;
  detail::inline_collective(*world.state(), call, [&](detail::Communicator& communicator) {
    communicator.all_reduce(data.data_ptr(), data.numel(), type, kReductions[static_cast<int>(op)]);
  });
  if (op == ReduceOp::kMean) data.div_(world.size());
  deliver(tensor, data);
}

at::Tensor all_gather(World& world, const at::Tensor& tensor) {
  const auto data = stage(world, "all_gather", tensor, unchanged);
  auto shape = data.sizes().vec();
  shape.insert(shape.begin(), world.size());
  const auto whole = at::empty(shape, data.options());
  const auto own = whole[world.rank()].copy_(data);
  if (own.numel() > 0) {
    detail::inline_collective(*world.state(), "all_gather",
                              [&](detail::Communicator& communicator) {
                                communicator.all_gather(own.const_data_ptr(), whole.data_ptr(),
                                                        own.nbytes(), DType::kUInt8);
                              });
  }
  return whole.to(tensor.device());
}

void broadcast(World& world, const at::Tensor& tensor, int root) {
  if (root < 0 || root >= world.size()) {
    throw Error("[broadcast] root is ", root, "; use 0 to ", world.size() - 1);
  }
  const auto call = detail::concat("broadcast(root ", root, ")");
  const auto data = stage(world, call, tensor, unchanged);
  detail::inline_collective(*world.state(), call, [&](detail::Communicator& communicator) {
    communicator.broadcast(data.data_ptr(), data.nbytes(), root);
  });
  deliver(tensor, data);
}

}  // namespace tandem
