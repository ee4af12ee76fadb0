#include "tandem/mixture.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <ranges>

#include "data/checks.h"
#include "data/fields.h"
#include "data/weighted_orders.h"
#include "io/checksum.h"
#include "tandem/error.h"

namespace tandem {
namespace {

// Gives a field that one source pads that padding in the sources where its length is fixed.
void share_paddings(std::vector<std::vector<Field>>& fields_by_source) {
  std::map<std::string, double> paddings;
  for (const auto& field : std::views::join(fields_by_source)) {
    if (field.padding) paddings.emplace(field.name, *field.padding);
  }
  for (auto& field : std::views::join(fields_by_source)) {
    if (!field.padding && paddings.contains(field.name)) field.padding = paddings.at(field.name);
  }
}

// Widens `fields` to take the samples of source `number` too.
void merge(std::vector<Field>& fields, const std::vector<Field>& others, std::size_t number) {
  if (others.size() != fields.size()) {
    throw Error("[Mixture] source ", number, " has ", others.size(), " fields, but source 0 has ",
                fields.size());
  }
  for (auto& field : fields) {
    const auto match = std::ranges::find(others, field.name, &Field::name);
    if (match == others.end())
      throw Error("[Mixture] source ", number, " lacks ", detail::describe(field));
    auto other = *match;
    if (field.padding && other.padding && !field.shape.empty() && !other.shape.empty())
      field.shape[0] = other.shape[0] = std::max(field.shape[0], other.shape[0]);
    if (detail::describe(other) == detail::describe(field)) continue;
    throw Error("[Mixture] source ", number, " has ", detail::describe(*match),
                ", but source 0 has ", detail::describe(field));
  }
}

}  // namespace

Mixture::Mixture(std::vector<std::shared_ptr<const Dataset>> sources,
                 const std::vector<double>& weights)
    : sources_(std::move(sources)) {
  if (sources_.empty()) throw Error("[Mixture] there are no sources");
  if (!weights.empty()) {
    if (weights.size() != sources_.size())
      throw Error("[Mixture] there are ", weights.size(), " weights for ", sources_.size(),
                  " sources");
    shares_ = detail::to_shares("[Mixture] weights", weights);
  }
  for (std::size_t i = 0; i < sources_.size(); ++i) {
    if (!sources_[i] || sources_[i]->size() <= 0)
      throw Error("[Mixture] source ", i, " is null or empty");
    starts_.push_back(starts_.back() + sources_[i]->size());
    fields_by_source_.push_back(sources_[i]->fields());
  }
  share_paddings(fields_by_source_);
  fields_ = fields_by_source_[0];
  for (std::size_t i = 1; i < sources_.size(); ++i) merge(fields_, fields_by_source_[i], i);
}

std::pair<std::size_t, std::int64_t> Mixture::locate(std::int64_t index) const {
  detail::check_index("Mixture", index, size());
  const auto source = std::ranges::upper_bound(starts_, index) - starts_.begin() - 1;
  return {source, index - starts_[source]};
}

void Mixture::read(std::int64_t index, const Sample& sample) const {
  const auto [source, within] = locate(index);
  for (const auto& field : fields_by_source_[source]) {
    if (field.padding) sample.set_length(field.name, detail::full_length(field));
  }
  sources_[source]->read(within, sample);
}

std::optional<std::int64_t> Mixture::label(std::int64_t index) const {
  const auto [source, within] = locate(index);
  return sources_[source]->label(within);
}

std::optional<std::int64_t> Mixture::sample_length(std::int64_t index) const {
  const auto [source, within] = locate(index);
  return sources_[source]->sample_length(within);
}

std::string Mixture::fingerprint() const {
  std::uint64_t hash = 0;
  for (const auto& source : sources_) {
    hash = detail::combine(detail::combine(hash, source->size()),
                           detail::hash_bytes(source->fingerprint()));
  }
  return detail::concat("from ", sources_.size(), " sources ", std::hex, hash);
}

std::shared_ptr<const Order> Mixture::order() const {
  std::vector<detail::MixedSource> parts;
  for (std::size_t i = 0; i < sources_.size(); ++i) {
    const auto size = starts_[i + 1] - starts_[i];
    parts.push_back({.order = detail::order_or_plain(sources_[i]->order(), size),
                     .size = size,
                     .share = shares_.empty() ? size : shares_[i]});
  }
  return detail::make_mixed_order(std::move(parts), !shares_.empty());
}

std::vector<DataFile> Mixture::data_files() const {
  std::vector<DataFile> files;
  for (const auto& source : sources_)
    std::ranges::move(source->data_files(), std::back_inserter(files));
  return files;
}

}  // namespace tandem
