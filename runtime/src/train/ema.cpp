#include "tandem/train/ema.h"

#include <ATen/ATen.h>
#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "device/host_memory.h"
#include "engine/state_dict.h"

namespace tandem::train {
namespace {

// Bounds the temporaries, which would otherwise be as large as an embedding.
constexpr std::int64_t kAveragedAtOnce = 1 << 24;

// The names in a checkpoint have no slash.
std::string key_of(const char* kind, std::string name) {
  std::ranges::replace(name, '/', '.');
  return kind + name;
}

std::vector<std::pair<std::string, at::Tensor>> floating_buffers(const torch::nn::Module& model) {
  std::vector<std::pair<std::string, at::Tensor>> buffers;
  for (const auto& item : model.named_buffers()) {
    const auto is_same = [&](const auto& other) { return other.second.is_same(item.value()); };
    if (item.value().is_floating_point() && std::ranges::none_of(buffers, is_same))
      buffers.emplace_back(item.key(), item.value());
  }
  return buffers;
}

at::Tensor zero_average_of(const at::Tensor& slice) {
  if (auto* host = detail::HostMemory::owner_of(slice))
    return host->allocate(slice.numel(), at::kFloat, "the moving average");
  return at::zeros({slice.numel()}, at::device(slice.device()).dtype(at::kFloat));
}

template <typename Function>
void for_each_piece(const at::Tensor& own, const at::Tensor& average, const Function& function) {
  for (std::int64_t done = 0; done < average.numel(); done += kAveragedAtOnce)
    function(own.slice(0, done, done + kAveragedAtOnce),
             average.slice(0, done, done + kAveragedAtOnce));
}

void exchange_values(const at::Tensor& first, const at::Tensor& second) {
  const auto kept = first.clone();
  first.copy_(second);
  second.copy_(kept);
}

// With half a bf16 step added to its bits, a float's upper half is the nearest bf16. Exchanging
// only that half loses nothing of either tensor, and takes no third one to keep the weights in.
void exchange_with_bf16(const at::Tensor& own, const at::Tensor& average, bool is_swapped) {
  constexpr int kHalfStep = 0x8000;
  if (!is_swapped) {
    // A GPU's NaN has all its low bits set, and would carry over into zero.
    average.masked_fill_(average.isnan(), std::numeric_limits<float>::quiet_NaN());
    average.view(at::kInt).add_(kHalfStep);
  }
  exchange_values(own.view(at::kShort), average.view(at::kShort).view({-1, 2}).select(1, 1));
  if (is_swapped) average.view(at::kInt).sub_(kHalfStep);
}

}  // namespace

Ema::Ema(Engine& engine, const torch::nn::Module& model, const EmaOptions& options)
    : engine_(engine), options_(options) {
  if (!(options.decay >= 0) || options.decay >= 1)
    throw Error("[Ema] the decay is ", options.decay, "; use 0 to below 1, such as 0.9999");
  const auto on_device = at::device(engine.device());
  updates_ = at::zeros({}, on_device.dtype(at::kDouble));
  for (const auto& parameter : engine.named_parameters()) {
    if (!options.frozen && !parameter.slice.requires_grad()) {
      left_out_.push_back(parameter);
      continue;
    }
    averaged_.push_back({key_of("weight.", parameter.name), parameter.slice,
                         zero_average_of(parameter.slice), parameter});
  }

  // One flat tensor holds all buffers, so that hundreds of small ones take a few launches.
  auto buffers = floating_buffers(model);
  if (!options.buffers) buffers.clear();
  std::int64_t elements = 0;
  auto dtype = at::kFloat;
  for (const auto& [name, buffer] : buffers) {
    elements += buffer.numel();
    if (buffer.scalar_type() == at::kDouble) dtype = at::kDouble;
  }
  buffers_ = at::zeros({elements}, on_device.dtype(dtype));
  std::int64_t offset = 0;
  for (const auto& [name, buffer] : buffers) {
    averaged_.push_back({key_of("buffer.", name), buffer,
                         buffers_.narrow(0, offset, buffer.numel()).view(buffer.sizes())});
    offset += buffer.numel();
  }
  for (const auto& each : averaged_) keys_ += each.key + "\n";
}

bool Ema::has_started(const Averaged& each) const {
  return started_ == keys_ || started_.find("\n" + each.key + "\n") != std::string::npos;
}

// The weights are not copied sooner, since a resume or an import may yet replace them.
void Ema::start_missing() {
  if (started_ == keys_) return;
  for (const auto& each : averaged_) {
    if (!has_started(each)) each.average.copy_(each.own);
  }
  started_ = keys_;
}

void Ema::check_can_update() const {
  if (is_swapped_) {
    throw Error(
        "[Ema] update was called while the model has the averaged weights; call swap() on all "
        "ranks before training goes on");
  }
  for (const auto& parameter : left_out_) {
    if (!parameter.slice.requires_grad()) continue;
    throw Error("[Ema] '", parameter.name,
                "' was frozen when the average was made, and is trained now; set "
                "EmaOptions::frozen");
  }
  for (const auto& each : averaged_) {
    if (each.parameter.slice.defined() || each.own.sizes() == each.average.sizes()) continue;
    throw Error("[Ema] '", each.key, "' had shape ", each.average.sizes(), " and now has ",
                each.own.sizes(), "; keep its shape, or turn EmaOptions::buffers off");
  }
}

void Ema::update(const StepStats& step) {
  const at::NoGradGuard no_grad;
  check_can_update();
  const bool offloads = engine_.options().offload != Offload::kNone;
  if (offloads) detail::HostMemory::of(detail::StateDict(engine_).world()).wait_for_readers();
  start_missing();
  auto share = at::full_like(updates_, 1 - options_.decay);
  if (options_.warmup) share = at::maximum(share, 9 / (updates_ + 10));
  const auto is_taken = step.skipped_on_device().reshape({}) == 0;
  const auto weight = (share.masked_fill(updates_ == 0, 1) * is_taken).to(at::kFloat);
  const auto beside_slices = offloads ? weight.cpu() : weight;
  for (const auto& each : averaged_) {
    if (!each.parameter.slice.defined()) continue;
    for_each_piece(each.own, each.average, [&](const at::Tensor& own, const at::Tensor& average) {
      average.lerp_(own.to(at::kFloat), beside_slices);
    });
  }
  if (buffers_.numel() > 0) update_buffers(weight.to(buffers_.scalar_type()));
  updates_.add_(is_taken);
}

void Ema::update_buffers(const at::Tensor& weight) {
  std::vector<at::Tensor> parts;
  for (const auto& each : averaged_) {
    if (!each.parameter.slice.defined()) parts.push_back(each.own.reshape({-1}).to(weight.dtype()));
  }
  const auto now = at::cat(parts);
  // Interpolating would turn a mask's infinities, or what a skipped step left, into NaN.
  const auto stays = (buffers_ == now).logical_or(weight == 0);
  buffers_.copy_(at::where(stays, buffers_, buffers_.lerp(now, weight)));
}

void Ema::swap() {
  engine_.edit_slices([&] {
    for (auto& each : averaged_) {
      if (!has_started(each)) continue;
      if (each.parameter.slice.defined()) {
        for_each_piece(each.own, each.average,
                       [&](const at::Tensor& own, const at::Tensor& average) {
                         if (own.scalar_type() == at::kFloat) return exchange_values(own, average);
                         exchange_with_bf16(own, average, is_swapped_);
                       });
      } else if (is_swapped_) {
        each.own.copy_(std::exchange(each.set_aside, {}));
      } else {
        each.set_aside = each.own.clone();
        each.own.copy_(each.average);
      }
    }
  });
  is_swapped_ = !is_swapped_;
}

// Swapping back takes all ranks, and after an exception on one of them the others may be anywhere.
void Ema::with_average(const std::function<void()>& function) {
  if (is_swapped_) return function();
  swap();
  function();
  swap();
}

void Ema::track(Checkpoints& checkpoints, const std::string& name) {
  checkpoints.track(name + ".updates", updates_);
  checkpoints.track(name + ".started", started_);
  for (const auto& each : averaged_) {
    const auto entry = name + "." + each.key;
    if (each.parameter.slice.defined()) {
      checkpoints.track(entry, each.average, each.parameter);
    } else {
      checkpoints.track(entry, each.average);
    }
  }
}

std::int64_t Ema::updates() const { return updates_.item<std::int64_t>(); }

std::int64_t Ema::bytes() const {
  std::int64_t total = 0;
  for (const auto& each : averaged_) total += each.average.numel() * each.average.element_size();
  return total;
}

}  // namespace tandem::train
