#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

namespace tandem::detail {

/// The operations that all ranks must make alike, as this rank made them. Thread-safe.
class Journal {
 public:
  struct Difference {
    std::string ours;
    std::string theirs;
  };

  /// Appends an operation. The returned copy of its name lives as long as the journal.
  const std::string& add(std::string_view operation);
  /// Such a copy, of an operation that is local and so gets no entry.
  const std::string& intern(std::string_view operation);
  /// Covers every operation ever added.
  std::uint64_t hash() const;
  /// Call it once all ranks are known to agree. Drops all entries but a few, for messages.
  void trim();

  /// The latest `count` operations, for messages.
  std::string last(std::size_t count) const;
  /// The entries, for another rank's `compare`.
  std::string serialize() const;
  /// The first place where both journals have an entry and those differ.
  std::optional<Difference> compare(std::string_view serialized) const;

 private:
  using Hashes = std::map<std::string, std::uint64_t, std::less<>>;

  const Hashes::value_type& find_or_insert(std::string_view operation);
  void keep(std::size_t count);

  mutable std::mutex mutex_;
  Hashes hashes_;
  std::deque<const std::string*> entries_;
  std::uint64_t dropped_ = 0;
  std::uint64_t hash_ = 0;
};

/// The message for a difference between the journals of two ranks.
std::string describe(const Journal::Difference& difference, int our_rank, int their_rank);

}  // namespace tandem::detail
