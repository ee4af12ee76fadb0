#include <algorithm>
#include <charconv>
#include <set>
#include <string>

#include "data/tokens/token_format.h"
#include "tandem/error.h"

namespace tandem::detail {
namespace {

// Reads the Python literal that NumPy writes.
class PythonLiteral {
 public:
  explicit PythonLiteral(std::string_view text) : rest_(text) {}

  [[noreturn]] static void refuse() { throw Error("has a damaged NumPy header"); }

  bool take(std::string_view word) {
    rest_.remove_prefix(std::min(rest_.size(), rest_.find_first_not_of(" \t\n")));
    if (!rest_.starts_with(word)) return false;
    rest_.remove_prefix(word.size());
    return true;
  }
  void expect(std::string_view word) {
    if (!take(word)) refuse();
  }
  std::string_view text() {
    const char quote = take("'") ? '\'' : take("\"") ? '"' : '\0';
    const auto end = rest_.find(quote);
    if (quote == '\0' || end == std::string_view::npos) refuse();
    const auto value = rest_.substr(0, end);
    rest_.remove_prefix(end + 1);
    return value;
  }
  std::int64_t size() {
    take("");
    std::int64_t value = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
    if (error != std::errc() || value < 0) refuse();
    rest_.remove_prefix(end - rest_.data());
    take("L");  // from Python 2
    return value;
  }
  /// Calls `item` for each of the items up to `closer`.
  template <typename Item>
  void items(std::string_view closer, const Item& item) {
    while (!take(closer)) {
      item();
      if (take(",")) continue;
      expect(closer);
      return;
    }
  }

 private:
  std::string_view rest_;
};

TokenFormat format_of_descr(std::string_view type) {
  const auto is_in = [](char c, std::string_view set) { return set.find(c) != set.npos; };
  if (type.size() != 3 || !is_in(type[0], "<>|=") || !is_in(type[1], "iu") ||
      !is_in(type[2], "1248")) {
    throw Error("is a NumPy array of '", type.substr(0, 20), "'; use one of integers");
  }
  return {.width = type[2] - '0', .is_signed = type[1] == 'i', .big_endian = type[0] == '>'};
}

}  // namespace

NumpyHeader parse_numpy_header(std::string_view text) {
  NumpyHeader header;
  PythonLiteral literal(text);
  std::set<std::string_view> keys;
  bool by_column = false;
  int long_dimensions = 0;
  literal.expect("{");
  literal.items("}", [&] {
    const auto key = literal.text();
    literal.expect(":");
    if (!keys.insert(key).second) PythonLiteral::refuse();
    if (key == "descr") {
      if (literal.take("[")) throw Error("is a NumPy array of records; use one of integers");
      header.format = format_of_descr(literal.text());
    } else if (key == "fortran_order") {
      by_column = literal.take("True");
      if (!by_column) literal.expect("False");
    } else if (key == "shape") {
      literal.expect("(");
      literal.items(")", [&] {
        const auto size = literal.size();
        long_dimensions += size > 1 ? 1 : 0;
        if (__builtin_mul_overflow(header.count, size, &header.count)) PythonLiteral::refuse();
      });
    } else {
      PythonLiteral::refuse();
    }
  });
  if (keys.size() != 3) PythonLiteral::refuse();
  if (by_column && long_dimensions > 1)
    throw Error("is a NumPy array in Fortran order; save numpy.ascontiguousarray of it");
  return header;
}

}  // namespace tandem::detail
