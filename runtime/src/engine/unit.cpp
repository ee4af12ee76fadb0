#include "engine/unit.h"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <utility>

#include "engine/engine_state.h"
#include "engine/slice.h"
#include "engine/tensor_uses.h"
#include "hash.h"

namespace tandem::detail {
namespace {

// Moves a parameter's gradient into the open buffer as soon as autograd has made it.
class GradientHook final : public torch::autograd::PostAccumulateGradHook {
 public:
  GradientHook(std::weak_ptr<Unit> unit, std::size_t index)
      : unit_(std::move(unit)), index_(index) {}

  std::shared_ptr<Unit> unit() const { return unit_.lock(); }

  void operator()(const at::Tensor& tensor) override {
    const at::Tensor gradient = std::exchange(tensor.mutable_grad(), at::Tensor());
    if (!gradient.defined()) return;
    const auto owner = unit();
    if (!owner) throw Error("[backward] a parameter got a gradient after its Engine was destroyed");
    auto& parameter = owner->parameters()[index_];
    owner->engine().check_gradient_is_due(*owner, parameter);
    owner->gradients().add(parameter, gradient);
  }

 private:
  std::weak_ptr<Unit> unit_;
  std::size_t index_;
};

Layout lay_out(const std::vector<Parameter>& parameters, const Sharding& sharding) {
  std::vector<Layout::Request> requests;
  requests.reserve(parameters.size());
  for (const auto& parameter : parameters) {
    requests.push_back(
        {parameter.tensor.numel(), static_cast<int>(c10::elementSize(parameter.dtype))});
  }
  return {requests, sharding.index, sharding.group.size};
}

std::uint64_t probe(const at::Tensor& flat) {
  constexpr std::int64_t kSamples = 256;
  const auto step = (flat.numel() / kSamples) | 1;
  const auto samples = flat.slice(0, 0, flat.numel(), step).to(at::kCPU, at::kFloat).contiguous();
  return hash_bytes({static_cast<const char*>(samples.const_data_ptr()), samples.nbytes()});
}

[[noreturn]] void refuse_change(const Parameter& parameter) {
  throw Error("[Engine] parameter '", parameter.name(),
              "' was changed behind the engine's back (by an in-place write, to() or torch::load), "
              "and the change would be lost. Initialise weights before shard and attach, change "
              "them later inside engine.edit, and leave the device and dtype to the engine");
}

[[noreturn]] void refuse_slice_write(const std::string& what, const char* how) {
  throw Error("[Engine] ", what, " was changed behind the engine's back (", how,
              "), so forward could use old weights. Write to slices in place, inside "
              "engine.edit_slices, and write engine.step(optimizer) for optimizer.step()");
}

void observe(const std::shared_ptr<Unit>& owner, const Parameter& parameter) {
  const std::weak_ptr weak = owner;
  observe_uses(parameter.tensor, [weak, &parameter](TensorUse use) {
    if (const auto unit = weak.lock(); unit && unit->has_engine())
      unit->engine().check_parameter_use(*unit, parameter, use);
  });
  observe_uses(parameter.slice, [weak, &parameter](TensorUse use) {
    if (const auto unit = weak.lock(); unit && unit->has_engine())
      unit->engine().check_slice_use(parameter, use);
  });
}

}  // namespace

void refuse_disturbed_root() {
  throw Error(
      "[Engine] a weight was changed behind the engine's back (through data() or a pointer), and "
      "the change would be lost. Initialise weights before shard and attach, and change them later "
      "inside engine.edit or engine.edit_slices");
}

void refuse_loss_on_slices() {
  throw Error(
      "[backward] the loss depends on engine.parameters(), which are one rank's slices and get no "
      "gradient that way. Compute a penalty from the module's own weights in forward, and return "
      "it; or call penalty.backward() on its own, between engine.finish_gradients() and the step");
}

std::shared_ptr<Unit> Unit::make(EngineState& engine, std::vector<Parameter> parameters,
                                 const UnitOptions& options) {
  auto unit = std::make_shared<Unit>(engine, std::move(parameters), options);
  for (std::size_t i = 0; i < unit->parameters_.size(); ++i) {
    observe(unit, unit->parameters_[i]);
    torch::autograd::impl::set_post_acc_grad_hooks(unit->parameters_[i].tensor,
                                                   std::make_unique<GradientHook>(unit, i));
  }
  return unit;
}

Unit::Unit(EngineState& engine, std::vector<Parameter> parameters, const UnitOptions& options)
    : engine_(&engine),
      options_(options),
      parameters_(std::move(parameters)),
      layout_(lay_out(parameters_, engine.sharding())),
      shard_(at::zeros({layout_.shard_length}, at::dtype(at::kFloat).device(engine.device()))),
      slices_(engine.device(), static_cast<std::int64_t>(shard_.nbytes())),
      binding_(engine.device(), layout_.bytes),
      gradients_(parameters_, layout_, engine.device()) {
  const at::NoGradGuard no_grad;
  slices_.show(shard_);
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    auto& parameter = parameters_[i];
    const auto& slot = parameter.slot = layout_.slots[i];
    const auto flat = parameter.tensor.reshape({-1});
    parameter.shape = parameter.tensor.sizes().vec();
    parameter.probe = probe(flat);
    parameter.slice =
        make_slice(slices_.storage(), shard_, slot.shard_start, slot.end - slot.begin);
    parameter.slice.copy_(flat.slice(0, slot.begin, slot.end));
    parameter.slice_version = parameter.slice._version();
    binding_.adopt(parameter.tensor, parameter.dtype, slot.byte_start);
  }
  binding_.set_refusal(
      "[Engine] these weights have been sharded and are not here. Initialise a module before "
      "engine.shard, and use it only after engine.attach, through the Sharded module");
}

std::shared_ptr<Unit> Unit::owner_of(const at::Tensor& tensor) {
  if (torch::autograd::impl::get_autograd_meta(tensor) == nullptr) return nullptr;
  const auto& hook = torch::autograd::impl::post_acc_grad_hooks(tensor);
  const auto* ours = dynamic_cast<const GradientHook*>(hook.get());
  return ours != nullptr ? ours->unit() : nullptr;
}

EngineState& Unit::engine() const {
  if (engine_ == nullptr) {
    throw Error("[Engine] unit '", name_, "' was used after its Engine was destroyed");
  }
  return *engine_;
}

void Unit::identify(const std::string& name, int index) {
  name_ = name;
  index_ = index;
  const auto label = [&](const char* what) { return engine().label(what + name); };
  labels_ = {.call = label("a call of "),
             .gate = label("backward through "),
             .gather = label("the gather of "),
             .reduce = label("the reduction of ")};
  binding_.set_refusal(concat(
      "[Engine] the weights of unit '", name,
      "' are not here: they exist only inside its forward. "
      "Call the Sharded module itself, not a part of it or its plain type; clone a view of weights "
      "that is to be kept; to read, write, save or load weights use engine.edit; and leave the "
      "device and dtype to the engine"));
}

at::Tensor Unit::own_bytes(const at::Tensor& buffer, const Layout::Segment& segment) const {
  const auto before = (segment.own_start - segment.start) * segment.width;
  return buffer.narrow(0, segment.byte_start + before, segment.part * segment.width);
}

void Unit::cast(const at::Tensor& buffer, at::ScalarType dtype) const {
  for (const auto& segment : layout_.segments) {
    own_bytes(buffer, segment)
        .view(segment.width == sizeof(float) ? at::kFloat : dtype)
        .copy_(shard_.narrow(0, segment.shard_start, segment.part));
  }
}

void Unit::gather(WorldState& world, const Sharding& sharding, const at::Tensor& buffer,
                  bool in_place) const {
  for (const auto& segment : layout_.segments) {
    auto* whole = buffer.data_ptr<std::uint8_t>() + segment.byte_start;
    const auto bytes = segment.part * segment.width;
    const void* part = shard_.const_data_ptr<float>() + segment.shard_start;
    if (in_place) part = whole + (sharding.index * bytes);
    world.collective(labels_.gather).all_gather(part, whole, bytes, DType::kUInt8, sharding.group);
  }
}

void Unit::check_parameters() const {
  if (const auto index = binding_.first_disturbed()) refuse_change(parameters_[*index]);
}

bool Unit::is_set(const at::Tensor& changed, bool may_wait) {
  if (!changed.defined()) return false;
  if (may_wait || engine().world().device_kind() == DeviceKind::kCpu ||
      !std::exchange(has_waited_, true)) {
    return changed.item<bool>();
  }
  unread_writes_ = unread_writes_.defined() ? unread_writes_ | changed : changed;
  return false;
}

void Unit::check_bound_weights(bool may_wait) {
  if (!is_set(binding_.changed(), may_wait)) return;
  throw Error("[forward] unit '", name_,
              "' changed its weights through data() or a pointer, and the change would be lost. "
              "Compute with a changed copy, or change them inside engine.edit");
}

void Unit::check_slices(bool may_wait) {
  for (const auto& parameter : parameters_) {
    const auto& slice = parameter.slice;
    const bool moved =
        !slices_.backs(slice) || slice.storage_offset() != parameter.slot.shard_start;
    if (moved || (slices_.is_watching() && slice._version() != parameter.slice_version)) {
      refuse_slice_write(concat("the slice of '", parameter.name(), "'"),
                         moved ? "by set_data, to() or torch::load" : "by an in-place write");
    }
  }
  if (is_set(slices_.changed(), may_wait))
    refuse_slice_write(concat("a slice of ", name_), "through data() or a pointer");
}

void Unit::weights_changed() {
  for (auto& parameter : parameters_) parameter.slice_version = parameter.slice._version();
  slices_.watch();
  binding_.outdate();
}

}  // namespace tandem::detail
