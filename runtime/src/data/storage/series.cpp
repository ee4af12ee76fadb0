#include "data/storage/series.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "data/storage/address.h"
#include "data/storage/role.h"
#include "io/text.h"
#include "tandem/error.h"

namespace tandem::detail {
namespace {

constexpr std::string_view kDecimalDigits = "0123456789";
// The most files to look for, to see whether a wildcard merely leaves them out.
constexpr int kMostProbes = 64;

/// Names that differ in one number.
struct Series {
  std::string address_of(std::int64_t number) const {
    const auto digits = std::to_string(number);
    return concat(before, std::string(width - std::min(width, digits.size()), '0'), digits, after);
  }

  // Of the first file.
  std::string before;
  std::string after;
  /// Equal for series that may divide one run of numbers, such as "train_" and "val_".
  std::string family;
  /// 0 unless zeros pad the numbers.
  std::size_t width = 0;
  /// What "-of-00008" says.
  std::int64_t total = 0;
  bool by_wildcard = false;
  std::set<std::int64_t> numbers;
};

std::string_view digits_at(std::string_view text, std::size_t at) {
  return text.substr(at, text.find_first_not_of(kDecimalDigits, at) - at);
}

std::string without_digits(std::string_view text) {
  std::string rest(text);
  std::erase_if(rest, [](char c) { return kDecimalDigits.find(c) != std::string_view::npos; });
  return rest;
}

std::string without_roles(std::string_view name) {
  std::string rest;
  while (!name.empty()) {
    const auto letters = std::ranges::find_if_not(name, is_letter) - name.begin();
    const auto word = name.substr(0, std::max<std::size_t>(letters, 1));
    if (role_in(word) == Role::kUnnamed) rest += word;
    name.remove_prefix(word.size());
  }
  return rest;
}

std::int64_t total_in(std::string_view after) {
  for (const std::string_view of : {"-of-", "_of_", "of"}) {
    if (after.starts_with(of))
      return to_number<std::int32_t>(digits_at(after, of.size())).value_or(0);
  }
  return 0;
}

// A name is in one series for each of its numbers, as "part-03-00001.npy" is in two.
void add_to_series(std::map<std::string, Series>& all, const Found& file) {
  std::string_view address = file.address;
  if (address.ends_with(".gz")) address.remove_suffix(3);
  const auto name = address.rfind('/') + 1;
  bool after_year = false;
  for (auto at = address.find_first_of(kDecimalDigits, name); at != std::string_view::npos;) {
    const auto digits = digits_at(address, at);
    const auto after = address.substr(at + digits.size());
    const auto number = to_number<std::int32_t>(digits);
    const auto total = total_in(after);
    const bool is_date = after_year && digits.size() <= 2;
    if (number && (total > 0 || (!is_date && (after.empty() || !is_letter(after[0]))))) {
      // What follows a total may be a hash, as in the names that Hugging Face gives.
      const auto ending = total > 0 ? std::to_string(total) : without_digits(after);
      auto& series = all[concat(address.substr(0, at), '\n', ending)];
      if (series.numbers.empty()) {
        series = {.before = file.address.substr(0, at),
                  .after = file.address.substr(at + digits.size()),
                  .family = concat(without_roles(address.substr(name, at - name)), '\n', ending),
                  .total = total,
                  .by_wildcard = file.by_wildcard && !file.in_folder};
      }
      if (digits.size() > 1 && digits[0] == '0') series.width = digits.size();
      series.numbers.insert(*number);
    }
    if (total > 0) return;
    after_year = is_date || (digits.size() == 4 && number >= 1900 && number < 2100);
    at = address.find_first_of(kDecimalDigits, at + digits.size());
  }
}

/// The first and the last number that a series should have. Empty if its numbers are not those of
/// shards, but years, sizes, offsets or ids.
std::optional<std::pair<std::int64_t, std::int64_t>> expected_range(const Series& series) {
  constexpr std::int64_t kFew = 16;
  const auto count = std::ssize(series.numbers);
  auto first = *series.numbers.begin();
  const auto last = *series.numbers.rbegin();
  if (series.total > 0) {
    if (series.total > std::int64_t{kMostShards} || last > series.total) return {};
    first = first > 0 && last == series.total ? 1 : 0;
    return std::pair(first, first + series.total - 1);
  }
  const bool is_padded = series.width > 0;
  if (!is_padded && first > 1) return {};
  if (first > 1 && first <= count) first = 1;
  const auto missing = last + 1 - first - count;
  if (missing > std::max(count, is_padded && first <= 1 ? kFew : 0)) return {};
  return std::pair(first, last);
}

bool is_in_sibling_series(const std::map<std::string, Series>& all, const Series& series,
                          std::int64_t number) {
  return std::ranges::any_of(all, [&](const auto& item) {
    const Series& other = item.second;
    return other.family == series.family && other.numbers.contains(number) &&
           std::ranges::none_of(other.numbers, [&](auto n) { return series.numbers.contains(n); });
  });
}

}  // namespace

void check_series(Storage& storage, std::span<const Found> shards) {
  if (storage.options().allow_missing_shards) return;
  std::map<std::string, Series> all;
  for (const auto& file : shards) {
    if (file.in_folder || file.by_wildcard) add_to_series(all, file);
  }
  for (const auto& [key, series] : all) {
    const auto range = expected_range(series);
    if (!range) continue;
    int probes = 0;
    for (auto number = range->first; number <= range->second && probes < kMostProbes; ++number) {
      if (series.numbers.contains(number) || is_in_sibling_series(all, series, number)) continue;
      const auto is_there = [&](std::int64_t n) {
        return series.by_wildcard && storage.open_if_there(series.address_of(n));
      };
      ++probes;
      // Those with a total may count from 1.
      if (is_there(number) || (number == 0 && is_there(series.total))) continue;
      const bool may_be_last = number == 0 && std::ssize(series.numbers) == series.total - 1;
      throw Error("the numbered shard '", without_secrets(series.address_of(number)), "' ",
                  may_be_last ? concat("(or number ", series.total, ") ") : "", "is missing",
                  kMissingShardRemedy, " or by naming the others with braces");
    }
  }
}

void check_none_unfinished(const Storage& storage, std::span<const Found> shards,
                           std::span<const Found> others,
                           std::span<const std::string_view> suffixes) {
  if (storage.options().allow_missing_shards) return;
  const std::set<std::string_view> unready = {
      ".zst",     ".zstd",     ".xz",         ".bz2",        ".lz4",  ".zip", ".7z",
      ".partial", ".download", ".crdownload", ".incomplete", ".part", ".tmp"};
  std::set<std::string_view> addresses;
  for (const auto& file : shards) addresses.insert(file.address);
  for (const auto& file : others) {
    const auto dot = file.address.rfind('.');
    if (dot == std::string::npos || !unready.contains(file.address.substr(dot))) continue;
    const auto shard = file.address.substr(0, dot);
    if (std::ranges::none_of(suffixes, [&](auto suffix) { return shard.ends_with(suffix); }) ||
        addresses.contains(shard) || addresses.contains(shard + ".gz")) {
      continue;
    }
    throw Error("'", without_secrets(file.address), "' is a shard that is still packed or not ",
                "wholly downloaded; unpack it, finish it, ",
                "or go without it with allow_missing_shards (--allow-missing-shards)");
  }
}

}  // namespace tandem::detail
