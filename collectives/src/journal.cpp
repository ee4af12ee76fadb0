#include "journal.h"

#include <algorithm>
#include <sstream>
#include <utility>

#include "hash.h"
#include "tandem/error.h"

namespace tandem::detail {
namespace {

constexpr std::size_t kMostEntries = 1 << 18;
constexpr std::size_t kEntriesToPrint = 8;

}  // namespace

const std::string& Journal::add(std::string_view operation) {
  const std::scoped_lock lock(mutex_);
  const auto& [name, hash] = find_or_insert(operation);
  hash_ = combine(hash_, hash);
  entries_.push_back(&name);
  keep(kMostEntries);
  return name;
}

const std::string& Journal::intern(std::string_view operation) {
  const std::scoped_lock lock(mutex_);
  return find_or_insert(operation).first;
}

const Journal::Hashes::value_type& Journal::find_or_insert(std::string_view operation) {
  auto known = hashes_.find(operation);
  if (known == hashes_.end()) known = hashes_.emplace(operation, hash_bytes(operation)).first;
  return *known;
}

std::uint64_t Journal::hash() const {
  const std::scoped_lock lock(mutex_);
  return hash_;
}

void Journal::trim() {
  const std::scoped_lock lock(mutex_);
  keep(kEntriesToPrint);
}

void Journal::keep(std::size_t count) {
  for (; entries_.size() > count; ++dropped_) entries_.pop_front();
}

std::string Journal::last(std::size_t count) const {
  const std::scoped_lock lock(mutex_);
  std::string text;
  for (auto i = entries_.size() - std::min(count, entries_.size()); i < entries_.size(); ++i) {
    text += (text.empty() ? "" : "; ") + *entries_[i];
  }
  return text.empty() ? "none" : text;
}

std::string Journal::serialize() const {
  const std::scoped_lock lock(mutex_);
  std::string text = std::to_string(dropped_) + '\0';
  for (const auto* entry : entries_) text.append(*entry).push_back('\0');
  return text;
}

std::optional<Journal::Difference> Journal::compare(std::string_view serialized) const {
  const std::scoped_lock lock(mutex_);
  std::istringstream theirs{std::string(serialized)};
  std::string entry;
  std::getline(theirs, entry, '\0');
  for (std::uint64_t index = std::stoull(entry); std::getline(theirs, entry, '\0'); ++index) {
    if (index < dropped_) continue;
    if (index - dropped_ >= entries_.size()) break;
    const std::string& ours = *entries_[index - dropped_];
    if (ours != entry) return Difference{.ours = ours, .theirs = entry};
  }
  return std::nullopt;
}

std::string describe(const Journal::Difference& difference, int our_rank, int their_rank) {
  auto first = std::pair(our_rank, difference.ours);
  auto second = std::pair(their_rank, difference.theirs);
  if (second < first) std::swap(first, second);
  return concat("[World] the ranks went different ways: rank ", first.first, " came to '",
                first.second, "' where rank ", second.first, " came to '", second.second,
                "'. All ranks must make the same collective calls, and call the same units, in "
                "the same order");
}

}  // namespace tandem::detail
