#include "train/best_validation.h"

#include <algorithm>
#include <cmath>
#include <variant>

#include "io/checksum.h"
#include "io/text.h"
#include "world_state.h"

namespace tandem::detail {

BestValidation::BestValidation(const train::BestMetric& by, const std::string& basis)
    : key_(by.metric.starts_with("val_") ? by.metric : "val_" + by.metric),
      highest_(by.highest),
      basis_(concat(std::hex, hash_bytes(concat(key_, ' ', highest_, ' ', basis)))) {}

std::string BestValidation::field(std::size_t index) const {
  const auto fields = split_text(record_, ' ');
  return std::string(index < fields.size() ? fields[index] : "");
}

bool BestValidation::forget_if_incomparable() {
  if (record_.empty() || field(2) == basis_) return false;
  record_.clear();
  return true;
}

bool BestValidation::improves(World& world, std::int64_t step, const train::Metrics& metrics) {
  const auto found = std::ranges::find(metrics, key_, &train::Metrics::value_type::first);
  const auto as_text = [](auto each) { return format_exact(static_cast<double>(each)); };
  const auto text = world.state()->host().broadcast(
      "--keep-best", found == metrics.end() ? "" : std::visit(as_text, found->second));
  const auto value = to_number<double>(text);
  if (!value) {
    throw Error("--keep-best compares '", key_,
                "', but the validation has no such metric; name one in TrainerOptions::best");
  }
  const auto best = to_number<double>(field(1));
  if (!std::isfinite(*value) || (best && (highest_ ? *value <= *best : *value >= *best)))
    return false;
  record_ = concat(step, ' ', text, ' ', basis_);
  return true;
}

std::optional<std::int64_t> BestValidation::step() const {
  return to_number<std::int64_t>(field(0));
}

std::string BestValidation::describe() const {
  return concat("step ", field(0), ", with ", key_, ' ', to_number<double>(field(1)).value_or(0));
}

}  // namespace tandem::detail
