#include "engine/unit.h"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <utility>

#include "device/host_memory.h"
#include "engine/segments.h"
#include "engine/slice.h"

namespace tandem::detail {
namespace {

std::vector<Parameter> those_with(std::vector<Parameter> parameters, bool frozen) {
  std::erase_if(parameters, [&](const Parameter& each) { return each.frozen != frozen; });
  return parameters;
}

at::Tensor allocate_shard(std::int64_t length, const ShardSpec& spec) {
  if (spec.offloads()) return spec.host->allocate(length, spec.state_dtype, "master weights");
  return at::zeros({length}, at::dtype(spec.state_dtype).device(spec.device));
}

[[noreturn]] void throw_parameter_write(const Parameter& parameter) {
  throw Error("[Engine] parameter '", parameter.name(),
              "' was changed behind the engine's back (by an in-place write, to() or torch::load), "
              "and the change would be lost. Initialise weights before shard and attach, change "
              "them later inside engine.edit, and leave the device and dtype to the engine");
}

[[noreturn]] void throw_slice_write(const std::string& what, const char* how) {
  throw Error("[Engine] ", what, " was changed behind the engine's back (", how,
              "), so forward could use old weights. Write to slices in place, inside "
              "engine.edit_slices, and write engine.step(optimizer) for optimizer.step()");
}

}  // namespace

void throw_untracked_write() {
  throw Error(
      "[Engine] a weight was changed behind the engine's back (through data() or a pointer), and "
      "the change would be lost. Initialise weights before shard and attach, and change them later "
      "inside engine.edit or engine.edit_slices");
}

Unit::Unit(std::vector<Parameter> parameters, const ShardSpec& spec, const UnitOptions& options)
    : spec_(spec),
      options_(options),
      parameters_(those_with(parameters, false)),
      layout_(lay_out(parameters_, spec.sharding)),
      shard_(allocate_shard(layout_.shard_length, spec)),
      compute_shard_(layout_, spec_),
      slices_(shard_.device(), static_cast<std::int64_t>(shard_.nbytes())),
      binding_(spec.device, own_buffer_bytes(),
               own_buffer_bytes() < layout_.bytes
                   ? local_parts(resident_shard().view(at::kByte), layout_)
                   : at::Tensor()),
      gradients_(parameters_, layout_, spec_),
      frozen_(those_with(std::move(parameters), true), spec.sharding, spec.device) {
  const at::NoGradGuard no_grad;
  slices_.point_to(shard_);
  for (std::size_t i = 0; i < parameters_.size(); ++i) {
    auto& parameter = parameters_[i];
    const auto& slot = layout_.slots[i];
    parameter.slice =
        make_slice(slices_.storage(), shard_, slot.shard_start, slot.end - slot.begin);
    parameter.slice.copy_(take_slot(parameter, slot));
    parameter.slice_version = parameter.slice._version();
    binding_.adopt(parameter);
  }
  const std::string unattached =
      "[Engine] these weights have been sharded and are not here. Initialise a module before "
      "engine.shard, and use it only after engine.attach, through the Sharded module";
  set_errors(unattached, unattached);
}

void Unit::set_name(const std::string& name, int index, const std::string& label_suffix) {
  name_ = name;
  index_ = index;
  const auto label = [&](const char* what) { return what + name + label_suffix; };
  labels_ = {.call = label("a call of "),
             .gate = label("backward through "),
             .gather = label("the gather of "),
             .reduce = label("the reduction of ")};
  const auto unbound = concat(
      "[Engine] the weights of unit '", name,
      "' are not here: they exist only inside its forward. "
      "Call the Sharded module itself, not a part of it or its plain type; clone a view of weights "
      "that is to be kept; to read, write, save or load weights use engine.edit; compute a "
      "penalty on them in forward, or from engine.parameters() after finish_gradients; and leave "
      "the "
      "device and dtype to the engine");
  const auto opaque = concat(
      "[Engine] unit '", name,
      "' holds this weight in FP8, where only the linear layers of tandem::nn can use it, inside "
      "the unit's forward. To compute anything else from it, call tandem::forbid_fp8(weight) "
      "before "
      "engine.shard; to read, write, save or load it use engine.edit");
  set_errors(unbound, opaque);
  gradients_.set_unit(index);
}

void Unit::set_errors(const std::string& unbound, const std::string& opaque) {
  for (auto* binding : {&binding_, &frozen_.binding()}) {
    binding->set_unbound_error(unbound);
    binding->set_opaque_error(opaque);
  }
}

Parameter& Unit::parameter_of(const at::Tensor& tensor) {
  const auto is_it = [&](const Parameter& each) { return each.tensor.is_same(tensor); };
  const auto found = std::ranges::find_if(parameters_, is_it);
  return found != parameters_.end() ? *found : *std::ranges::find_if(frozen_.parameters(), is_it);
}

std::vector<Parameter*> Unit::all_parameters() {
  std::vector<Parameter*> all;
  all.reserve(parameters_.size() + frozen_.parameters().size());
  for (auto& parameter : parameters_) all.push_back(&parameter);
  for (auto& parameter : frozen_.parameters()) all.push_back(&parameter);
  return all;
}

std::int64_t Unit::buffered_length() const {
  return (binds_local_segments() ? gradients_.buffer_length() : layout_.length) +
         frozen_.layout().sent_length;
}

void Unit::refresh() const {
  // A copy between devices that also converts would do that on the CPU, in pageable memory.
  const auto length = shard_.numel();
  const auto piece = is_offloaded() ? kShardPiece : length;
  for (std::int64_t start = 0; start < length; start += piece)
    compute_shard_.store(start, shard_.slice(0, start, start + piece).to(spec_.device));
}

bool Unit::has_other_dtype(const Layout::Segment& segment) const {
  return !spec_.has_compute_shard() && spec_.dtype_of_width(segment.width) != spec_.state_dtype;
}

// Replicas compute with copies, or a write that no check has seen would make them differ for ever.
bool Unit::binds_local_segments() const {
  return !sharding().is_replicated() &&
         std::ranges::none_of(layout_.segments, [&](const auto& each) {
           return each.is_local() && has_other_dtype(each);
         });
}

bool Unit::needs_cast() const {
  return own_buffer_bytes() > layout_.sent_bytes ||
         std::ranges::any_of(layout_.segments,
                             [&](const auto& each) { return has_other_dtype(each); });
}

at::Tensor Unit::resident_part(const Layout::Segment& segment) const {
  return spec_.has_compute_shard() ? own_part(compute_shard_.bytes(), segment)
                                   : shard_.narrow(0, segment.shard_start, segment.part);
}

void Unit::cast(const at::Tensor& buffer) const {
  for (const auto& segment : layout_.segments) {
    if (segment.is_local() && binds_local_segments()) continue;
    buffer.narrow(0, segment.own_byte_start(), segment.part_bytes())
        .view(spec_.has_compute_shard() ? at::kByte : spec_.dtype_of_width(segment.width))
        .copy_(resident_part(segment));
  }
}

void Unit::gather(WorldState& world, const at::Tensor& buffer, bool in_place) const {
  for (const auto& segment : layout_.segments) {
    if (segment.is_local()) continue;
    gather_segment(world.collective(labels_.gather), segment, sharding(), buffer,
                   in_place ? at::Tensor() : resident_part(segment));
  }
}

void Unit::copy_frozen(const at::Tensor& buffer) const { frozen_.copy_to(frozen_part(buffer)); }

void Unit::gather_frozen(WorldState& world, const at::Tensor& buffer, bool in_place) const {
  frozen_.gather(world, labels_.gather, frozen_part(buffer), in_place);
}

at::Tensor Unit::frozen_part(const at::Tensor& buffer) const {
  const auto bytes = frozen_.buffer_bytes();
  return bytes > 0 ? buffer.narrow(0, own_buffer_bytes(), bytes) : at::Tensor();
}

void Unit::bind(const at::Tensor& buffer) {
  binding_.bind(buffer);
  if (!frozen_.empty()) frozen_.bind(frozen_part(buffer));
}

void Unit::unbind() {
  binding_.unbind();
  if (!frozen_.empty()) frozen_.binding().unbind();
}

void Unit::restore_views() {
  binding_.restore();
  frozen_.binding().restore();
}

bool Unit::shares_memory_with(const at::Tensor& tensor) const {
  return binding_.shares_memory_with(tensor) || frozen_.binding().shares_memory_with(tensor);
}

at::Tensor Unit::bound_weights_changed() const {
  return either_flag(binding_.changed(), frozen_.binding().changed());
}

void Unit::check_parameters() const {
  if (const auto index = binding_.first_modified()) throw_parameter_write(parameters_[*index]);
  if (const auto index = frozen_.binding().first_modified())
    throw_parameter_write(frozen_.parameters()[*index]);
}

bool Unit::read_flag(const at::Tensor& changed, bool may_wait) {
  if (!changed.defined()) return false;
  if (may_wait || spec_.device_kind == DeviceKind::kCpu || !std::exchange(has_waited_, true)) {
    return changed.item<bool>();
  }
  pending_write_flag_ = either_flag(pending_write_flag_, changed);
  return false;
}

void Unit::check_bound_weights(bool may_wait) {
  if (!read_flag(bound_weights_changed(), may_wait)) return;
  throw Error("[forward] unit '", name_,
              "' changed its weights through data() or a pointer, and the change would be lost. "
              "Compute with a changed copy, or change them inside engine.edit");
}

void Unit::check_slices(bool may_wait) {
  frozen_.check_still_frozen();
  for (const auto& parameter : parameters_) {
    const auto& slice = parameter.slice;
    const bool moved =
        !slices_.backs(slice) || slice.storage_offset() != parameter.slot.shard_start;
    if (moved || (slices_.is_watching() && slice._version() != parameter.slice_version)) {
      throw_slice_write(concat("the slice of '", parameter.name(), "'"),
                        moved ? "by set_data, to() or torch::load" : "by an in-place write");
    }
  }
  if (!is_offloaded() && read_flag(slices_.changed(), may_wait))
    throw_slice_write(concat("a slice of ", name_), "through data() or a pointer");
}

bool Unit::host_slices_changed() const {
  if (!is_offloaded()) return false;
  const auto changed = slices_.changed();
  return changed.defined() && changed.item<bool>();
}

void Unit::weights_changed() {
  for (auto& parameter : parameters_) parameter.slice_version = parameter.slice._version();
  slices_.watch();
  binding_.invalidate_graphs();
  frozen_.binding().invalidate_graphs();
}

}  // namespace tandem::detail
