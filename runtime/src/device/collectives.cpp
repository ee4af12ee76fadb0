#include "tandem/collectives.h"

#include <ATen/ATen.h>
#include <ATen/record_function.h>

#include "cost/gpus.h"
#include "device/all_to_all.h"
#include "device/device.h"
#include "device/group_agreement.h"
#include "device/group_name.h"
#include "device/inline_collective.h"

namespace tandem {
namespace {

using detail::DType;

ProcessGroup all_ranks(World& world) { return {world.state(), world.size(), 1}; }

// Checks that all members have the same shape and dtype, and returns a dense tensor on the device.
at::Tensor stage(const ProcessGroup& group, const std::string& call, const at::Tensor& tensor,
                 at::ScalarType (*wire_type)(at::ScalarType)) {
  if (!tensor.defined() || tensor.layout() != at::kStrided) {
    throw Error("[", call, "] the tensor is undefined or not dense");
  }
  RECORD_USER_SCOPE("tandem::collective");  // which the engine's ClippingCheck looks for
  auto& world = *group.state();
  const auto text = detail::concat("a ", tensor.scalar_type(), " tensor of shape ", tensor.sizes());
  if (group.size() == world.size()) {
    world.host().require_same(call, {text});
  } else if (group.size() > 1) {
    const auto difference =
        detail::difference_within_groups(group, detail::name_with_shape(call, group), text);
    if (!difference.empty()) throw Error("[", call, "] the ranks differ: ", difference);
  }
  return tensor.detach()
      .to(detail::tensor_device(world), wire_type(tensor.scalar_type()))
      .contiguous();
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

DType reduced_type(std::string_view operation, const at::Tensor& tensor) {
  if (!tensor.is_contiguous()) throw Error("[", operation, "] the tensor is not contiguous");
  switch (tensor.scalar_type()) {
    case at::kInt: return DType::kInt32;
    case at::kLong: return DType::kInt64;
    case at::kFloat: return DType::kFloat32;
    case at::kDouble: return DType::kFloat64;
    default:
      throw Error("[", operation, "] the tensor is ", tensor.scalar_type(),
                  "; use int32, int64, fp32 or fp64");
  }
}

}  // namespace

void detail::unchecked_all_reduce(const ProcessGroup& group, std::string_view operation,
                                  const at::Tensor& tensor, Reduction reduction) {
  const DType type = reduced_type(operation, tensor);
  const auto issue = [&](Communicator& communicator) {
    communicator.all_reduce(tensor.data_ptr(), tensor.numel(), type, reduction, shape_of(group));
  };
  inline_collective(*group.state(), operation, issue, shape_of(group));
}

at::Tensor detail::unchecked_all_gather(const ProcessGroup& group, std::string_view operation,
                                        const at::Tensor& tensor) {
  auto shape = tensor.sizes().vec();
  shape.insert(shape.begin(), group.size());
  auto whole = at::empty(shape, tensor.options());
  const auto own = whole[group.rank()].copy_(tensor.detach());
  // Even an empty one is issued, since other groups' may not be.
  const auto issue = [&](Communicator& communicator) {
    communicator.all_gather(own.const_data_ptr(), whole.data_ptr(), own.nbytes(), DType::kUInt8,
                            shape_of(group));
  };
  inline_collective(*group.state(), operation, issue, shape_of(group));
  return whole;
}

at::Device device(const World& world) { return detail::tensor_device(*world.state()); }

std::optional<double> peak_flops(const World& world, at::ScalarType dtype) {
  return detail::peak_flops(world.device_name(), c10::elementSize(dtype) == 2);
}

void all_reduce(const ProcessGroup& group, const at::Tensor& tensor, ReduceOp op) {
  using detail::Reduction;
  constexpr const char* kNames[] = {"sum", "mean", "max", "min"};
  constexpr Reduction kReductions[] = {Reduction::kSum, Reduction::kSum, Reduction::kMax,
                                       Reduction::kMin};
  const auto call = detail::concat("all_reduce(", kNames[static_cast<int>(op)], ")");
  if (op == ReduceOp::kMean && tensor.defined() && !tensor.is_floating_point()) {
    throw Error("[", call, "] the tensor is ", tensor.scalar_type(), "; use a floating-point one");
  }
  const auto data = stage(group, call, tensor, widened);
  detail::unchecked_all_reduce(group, call, data, kReductions[static_cast<int>(op)]);
  if (op == ReduceOp::kMean) data.div_(group.size());
  deliver(tensor, data);
}

void all_reduce(World& world, const at::Tensor& tensor, ReduceOp op) {
  all_reduce(all_ranks(world), tensor, op);
}

at::Tensor all_gather(const ProcessGroup& group, const at::Tensor& tensor) {
  const auto data = stage(group, "all_gather", tensor, unchanged);
  return detail::unchecked_all_gather(group, "all_gather", data).to(tensor.device());
}

at::Tensor all_gather(World& world, const at::Tensor& tensor) {
  return all_gather(all_ranks(world), tensor);
}

void broadcast(World& world, const at::Tensor& tensor, int root) {
  if (root < 0 || root >= world.size()) {
    throw Error("[broadcast] root is ", root, "; use 0 to ", world.size() - 1);
  }
  const auto call = detail::concat("broadcast(root ", root, ")");
  const auto data = stage(all_ranks(world), call, tensor, unchanged);
  detail::inline_collective(*world.state(), call, [&](detail::Communicator& communicator) {
    communicator.broadcast(data.data_ptr(), data.nbytes(), root);
  });
  deliver(tensor, data);
}

}  // namespace tandem
