#include <ATen/core/grad_mode.h>

#include <algorithm>
#include <chrono>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "cost/profile.h"
#include "device/device.h"
#include "device/memory_meter.h"
#include "engine/engine_state.h"
#include "io/output_file.h"
#include "tandem/planning.h"
#include "trace/engine_weights.h"

namespace tandem {
namespace detail {
namespace {

const char* dtype_flag_of(const EngineOptions& options) {
  if (options.fp8) return "fp8";
  if (options.compute_dtype == at::kFloat) return "fp32";
  return options.compute_dtype == at::kHalf ? "fp16" : "bf16";
}

}  // namespace

/// Turns an engine's events into a profile. Memory is read on the host as the work is queued, and
/// times come from stamps on the compute stream.
class StepProfiler {
 public:
  StepProfiler(Engine& engine, std::int64_t samples);
  ~StepProfiler() { driver_.observe({}); }
  StepProfiler(const StepProfiler&) = delete;
  StepProfiler& operator=(const StepProfiler&) = delete;

  /// Waits for the stamps.
  const cost::Profile& result();

 private:
  using Span = cost::Profile::Span;
  struct Timing {
    Span* span;
    Stamp begin;
    Stamp end;
  };
  /// Of a call. Weak, so that it shows when the model lets go.
  struct InputStorage {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    double bytes;
  };
  struct CallState {
    const Unit* unit;
    std::map<const c10::StorageImpl*, InputStorage> inputs;
    bool awaits_gate = false;
  };

  void on_event(const PassEvent& event);
  void begin_call(const Unit& unit, at::TensorList inputs);
  void note_outputs(at::TensorList outputs);
  void end_call(bool recomputed);
  void note_freed_inputs();
  void enter_gate(const Unit& unit);
  void note_gradient(const at::Tensor& gradient);
  void begin_span(Span& span);
  void end_span();
  double live() const { return cost::real(meter_->live()); }
  Stamp stamp() const { return driver_.world().backend().stamp(compute_stream(driver_.world())); }

  EngineState& engine_;
  PassDriver& driver_;
  /// Until backward has ended.
  std::unique_ptr<MemoryMeter> meter_;
  cost::Profile profile_;
  std::vector<CallState> calls_;
  std::vector<Timing> timings_;
  /// The open span, and the live bytes that its figures count from.
  Span* span_ = nullptr;
  double base_ = 0;
  double live_at_return_ = 0;
  double output_bytes_ = 0;
  /// If the span's last peak ended with the gradient of a vector: the live bytes then.
  std::optional<double> live_at_bias_;
};

StepProfiler::StepProfiler(Engine& engine, std::int64_t samples)
    : engine_(engine.state()), driver_(engine.state().passes()) {
  if (samples < 1) throw Error("[StepProfile] samples is ", samples, "; use 1 or more");
  driver_.check_idle("StepProfile");
  profile_.measurement = {.device = driver_.world().backend().device_name(),
                          .cuda = driver_.world().device_kind() == DeviceKind::kCuda,
                          .dtype = dtype_flag_of(engine.options()),
                          .samples = samples,
                          .expert_size = engine.options().expert_size};
  meter_ = std::make_unique<MemoryMeter>(engine.device());
  begin_span(profile_.before);
  driver_.observe([this](const PassEvent& event) { on_event(event); });
}

void StepProfiler::on_event(const PassEvent& event) {
  if (!meter_) return;
  using Kind = PassEvent::Kind;
  switch (event.kind) {
    case Kind::kPause: end_span(); break;
    case Kind::kCall: begin_call(*event.unit, event.tensors); break;
    case Kind::kReturn: note_outputs(event.tensors); break;
    case Kind::kCallEnd: end_call(event.recomputed); break;
    case Kind::kBackward:
      note_freed_inputs();
      begin_span(profile_.head);
      break;
    case Kind::kGate: enter_gate(*event.unit); break;
    case Kind::kGradient: note_gradient(event.tensors[0]); break;
    case Kind::kBackwardEnd:
      end_span();
      meter_.reset();
      profile_.units = engine_weights(engine_);
      profile_.root = profile_.units.back();
      profile_.units.pop_back();
      break;
  }
}

void StepProfiler::begin_call(const Unit& unit, at::TensorList inputs) {
  auto& call = calls_.emplace_back(CallState{&unit});
  for (const auto& input : inputs) {
    if (!input.defined() || !input.has_storage()) continue;
    const auto& storage = input.storage();
    call.inputs.emplace(
        storage.unsafeGetStorageImpl(),
        InputStorage{storage.getWeakStorageImpl(), static_cast<double>(storage.nbytes())});
  }
  profile_.calls.push_back({.unit = unit.index()});
  begin_span(profile_.calls.back().forward);
}

void StepProfiler::note_outputs(at::TensorList outputs) {
  end_span();
  live_at_return_ = live();
  output_bytes_ = 0;
  auto& call = calls_.back();
  std::set<const c10::StorageImpl*> seen;
  for (const auto& output : outputs) {
    if (!output.defined() || !output.has_storage()) continue;
    call.awaits_gate = call.awaits_gate || (at::GradMode::is_enabled() && output.requires_grad());
    const auto* storage = output.storage().unsafeGetStorageImpl();
    if (!call.inputs.contains(storage) && seen.insert(storage).second)
      output_bytes_ += static_cast<double>(storage->nbytes());
  }
}

void StepProfiler::end_call(bool recomputed) {
  auto& call = profile_.calls.back();
  call.recomputed = recomputed;
  call.graph_bytes =
      std::max(0.0, recomputed ? live_at_return_ - live() : call.forward.change - output_bytes_);
  begin_span(call.after);
}

// An input of several calls is freed after the last.
void StepProfiler::note_freed_inputs() {
  std::set<const c10::StorageImpl*> seen;
  for (auto i = calls_.size(); i-- > 0;) {
    for (const auto& [address, input] : calls_[i].inputs) {
      if (input.storage.expired() && seen.insert(address).second)
        profile_.calls[i].freed_input_bytes += input.bytes;
    }
  }
}

// Gates come in the reverse order of their calls. One of a call from before this profile has none.
void StepProfiler::enter_gate(const Unit& unit) {
  for (auto i = calls_.size(); i-- > 0;) {
    if (calls_[i].unit != &unit || !std::exchange(calls_[i].awaits_gate, false)) continue;
    profile_.calls[i].has_backward = true;
    return begin_span(profile_.calls[i].backward);
  }
  begin_span(*timings_.back().span);
}

// The peak since the gradient before this one is taken to include this one. A layer makes those of
// its bias and its matrix at once, so those two share a peak.
void StepProfiler::note_gradient(const at::Tensor& gradient) {
  if (span_ == nullptr || gradient.is_sparse()) return;
  const auto bytes = static_cast<double>(gradient.nbytes());
  const double peak = cost::real(meter_->take_peak());
  auto& peaks = span_->peaks;
  if (live_at_bias_ && peak <= *live_at_bias_ + (2 * peaks.back().fixed)) {
    peaks.back().fixed += bytes;
  } else {
    peaks.push_back({peak - base_, bytes});
  }
  live_at_bias_ = gradient.dim() == 1 ? std::optional(live()) : std::nullopt;
}

void StepProfiler::begin_span(Span& span) {
  span_ = &span;
  meter_->take_peak();
  base_ = live() - span.change;
  live_at_bias_.reset();
  timings_.push_back({&span, stamp()});
}

void StepProfiler::end_span() {
  auto* span = std::exchange(span_, nullptr);
  if (span == nullptr) return;
  timings_.back().end = stamp();
  span->peaks.push_back({cost::real(meter_->take_peak()) - base_, 0});
  span->change = live() - base_;
}

const cost::Profile& StepProfiler::result() {
  if (meter_) throw Error("[StepProfile] there is nothing to write yet; run engine.backward first");
  for (const auto& [span, begin, end] : std::exchange(timings_, {})) {
    if (end) span->seconds += std::max(0.0, std::chrono::duration<double>(end() - begin()).count());
  }
  return profile_;
}

}  // namespace detail

StepProfile::StepProfile(Engine& engine, std::int64_t samples)
    : profiler_(std::make_unique<detail::StepProfiler>(engine, samples)) {}

StepProfile::~StepProfile() = default;

void StepProfile::check_path(const std::filesystem::path& path) {
  detail::check_replaceable(path, "profile", detail::cost::kProfileSignature);
}

void StepProfile::write(const std::filesystem::path& path) const {
  const auto text = detail::cost::profile_text(profiler_->result());
  check_path(path);
  if (path.has_parent_path()) detail::make_folder(path.parent_path());
  detail::write_file(path, text);
}

}  // namespace tandem
