#include "engine/memory_budget.h"

#include <algorithm>
#include <atomic>
#include <iterator>
#include <limits>
#include <map>
#include <sstream>
#include <utility>

#include "device/device.h"
#include "device/memory_meter.h"
#include "engine/routed_rows.h"
#include "engine/unit.h"
#include "io/text.h"
#include "schedule/memory_profile.h"
#include "tandem/log.h"

namespace tandem::detail {
namespace {

using Numbers = std::vector<std::int64_t>;

constexpr auto kNever = std::numeric_limits<std::size_t>::max();
// An engine that only passes gradients on never ends its first step.
constexpr std::size_t kMostMeasuredCalls = 1 << 16;

// A process may have only one, since two would count on the same free memory.
std::atomic<const MemoryBudget*> active_budget = nullptr;

std::vector<Numbers> all_gather_numbers(WorldState& world, const Numbers& own) {
  std::vector<Numbers> all;
  for (const auto& each : world.host().all_gather("choosing what to recompute", join(own, " "))) {
    std::istringstream numbers(each);
    all.emplace_back(std::istream_iterator<std::int64_t>(numbers),
                     std::istream_iterator<std::int64_t>());
  }
  return all;
}

std::string size_text(std::int64_t bytes) {
  constexpr std::int64_t kMiB = 1 << 20;
  return concat(bytes, " bytes (", (bytes + kMiB - 1) / kMiB, " MiB)");
}

}  // namespace

struct MemoryBudget::Measurement {
  /// An output that its call's graph had saved. It costs extra only after its other users free it.
  struct Output {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    std::size_t call;
  };

  explicit Measurement(c10::Device device) : meter(device) {}

  /// Ends an interval, and returns the number of the next.
  std::size_t end_interval() {
    std::erase_if(outputs, [&](const Output& output) {
      if (output.storage.expired()) profile.calls[output.call].begin = profile.peaks.size();
      return output.storage.expired();
    });
    profile.peaks.push_back(meter.take_peak());
    return profile.peaks.size();
  }

  MemoryMeter meter;
  MemoryProfile profile;
  std::vector<Output> outputs;
  std::int64_t building_peak = 0;
};

MemoryBudget::MemoryBudget(WorldState& world, std::int64_t bytes) : world_(world), bytes_(bytes) {
  if (bytes > 0) measurement_ = std::make_shared<Measurement>(tensor_device(world));
}

MemoryBudget::~MemoryBudget() {
  const MemoryBudget* self = this;
  active_budget.compare_exchange_strong(self, nullptr);
}

void MemoryBudget::start(const std::vector<std::shared_ptr<Unit>>& units) {
  for (const auto& unit : units) units_.push_back(unit.get());
  if (!measurement_) return;
  if (const MemoryBudget* none = nullptr; !active_budget.compare_exchange_strong(none, this))
    throw Error(
        "[attach] another Engine has a memory_budget too; give it to one, for all tensors "
        "together");
  measurement_->building_peak = measurement_->meter.take_peak();
}

bool MemoryBudget::recomputes(const Unit& unit, const std::vector<at::Tensor>& inputs) {
  if (bytes_ == 0) return false;
  routed_before_call_ = world_.shared<RoutedRows>().count;
  std::int64_t input_bytes = 0;
  for (const auto& input : inputs) input_bytes += input.numel() * input.element_size();
  auto& choice = choices_[&unit];
  if (measurement_)
    choice.measured_input_bytes = std::max(choice.measured_input_bytes, input_bytes);
  // A larger call would save more than was measured.
  return choice.recomputes || input_bytes > choice.measured_input_bytes;
}

bool MemoryBudget::recomputes_for_routing(const Unit& unit) {
  const auto rows = world_.shared<RoutedRows>().count - routed_before_call_;
  auto& choice = choices_[&unit];
  if (measurement_) choice.measured_routed_rows = std::max(choice.measured_routed_rows, rows);
  if (choice.recomputes || rows <= choice.measured_routed_rows) return false;
  // As if all that it saves grew with the rows. Half of the room is left for the temporaries, which
  // grow with them too.
  const auto growth = static_cast<double>(rows - choice.measured_routed_rows) /
                      static_cast<double>(std::max<std::int64_t>(choice.measured_routed_rows, 1));
  const auto excess = growth * static_cast<double>(choice.measured_saved_bytes);
  if (2 * (static_cast<double>(excess_bytes_) + excess) > static_cast<double>(spare_bytes_))
    return true;
  excess_bytes_ += static_cast<std::int64_t>(excess);
  return false;
}

bool MemoryBudget::has_chosen(const Unit& unit) const {
  const auto choice = choices_.find(&unit);
  return choice != choices_.end() && choice->second.recomputes;
}

std::shared_ptr<void> MemoryBudget::measure_call(const Unit& unit,
                                                 const std::vector<at::Tensor*>& outputs,
                                                 const std::function<void()>& free_graph) {
  if (!measurement_ || unit.options().recompute ||
      measurement_->profile.calls.size() >= kMostMeasuredCalls) {
    free_graph();
    return nullptr;
  }
  auto& [meter, profile, saved_outputs, building_peak] = *measurement_;
  std::map<c10::StorageImpl*, std::size_t> users;
  for (const auto* output : outputs) {
    if (output->has_storage())
      users[output->storage().unsafeGetStorageImpl()] = output->storage().use_count();
  }
  const auto begin = measurement_->end_interval();
  const auto before = meter.live();
  free_graph();
  meter.take_peak();

  const auto place = static_cast<int>(std::ranges::find(units_, &unit) - units_.begin());
  const auto first = profile.calls.size();
  profile.calls.push_back({place, std::max<std::int64_t>(before - meter.live(), 0), begin, kNever});
  auto& most_saved = choices_[&unit].measured_saved_bytes;
  most_saved = std::max(most_saved, before - meter.live());
  for (const auto* output : outputs) {
    if (!output->has_storage()) continue;
    const auto& storage = output->storage();
    const auto earlier = users.extract(storage.unsafeGetStorageImpl());
    if (!earlier || storage.use_count() >= earlier.mapped()) continue;
    saved_outputs.push_back({storage.getWeakStorageImpl(), profile.calls.size()});
    profile.calls.push_back({place, static_cast<std::int64_t>(storage.nbytes()), kNever, kNever});
  }
  return {this, [weak = std::weak_ptr(measurement_), first, last = profile.calls.size()](void*) {
            const auto alive = weak.lock();
            if (!alive) return;
            const auto end = alive->end_interval();
            for (auto call = first; call < last; ++call) alive->profile.calls[call].end = end;
          }};
}

void MemoryBudget::measure_update(const std::function<void()>& update,
                                  const std::function<bool()>& was_skipped) {
  if (!measurement_) return update();
  measurement_->end_interval();
  const auto before = measurement_->meter.live();
  update();
  // Optimizers make their state in the first update. It is there throughout later steps.
  const auto state = std::max<std::int64_t>(measurement_->meter.live() - before, 0);
  for (auto& peak : measurement_->profile.peaks) peak += state;
  measurement_->end_interval();
  if (was_skipped()) return;
  choose(*std::exchange(measurement_, nullptr));
}

void MemoryBudget::choose(const Measurement& measurement) {
  const auto& profile = measurement.profile;
  const auto needed = [&](const Numbers& peaks) {
    return std::ranges::find_if(peaks, [&](auto peak) { return peak <= bytes_; }) - peaks.begin();
  };

  // All ranks take the order of the rank that must recompute the most units. The count then follows
  // from the highest peak of any rank along that order.
  auto order = profile.best_order(static_cast<int>(units_.size()));
  Numbers proposal = {needed(profile.peaks_along(order))};
  proposal.insert(proposal.end(), order.begin(), order.end());
  const auto leading = std::ranges::max(all_gather_numbers(world_, proposal));
  order.assign(leading.begin() + 1, leading.end());
  Numbers peaks(order.size() + 1);
  auto own = profile.peaks_along(order);
  for (auto& peak : own) peak = std::max(peak, measurement.building_peak);
  for (const auto& each : all_gather_numbers(world_, own))
    std::ranges::transform(peaks, each, peaks.begin(),
                           [](auto a, auto b) { return std::max(a, b); });

  if (peaks.back() > bytes_) {
    throw Error("[Engine] the memory budget of ", size_text(bytes_),
                " cannot be met; the least that would do is ", size_text(peaks.back()),
                ". Raise it, or use a smaller micro-batch or more ranks");
  }
  const auto count = needed(peaks);
  spare_bytes_ = bytes_ - own[count];
  for (auto place = order.begin() + count; place != order.end(); ++place)
    choices_[units_[*place]].recomputes = false;
  if (world_.rank() == 0) {
    log::info(concat("[Engine] the memory budget has ", count, " of ", units_.size() - 1,
                     " units recomputed, for a peak of ", size_text(peaks[count])));
  }
}

}  // namespace tandem::detail
