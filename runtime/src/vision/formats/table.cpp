#include "vision/formats/table.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace tandem::vision::detail {

void for_each_row(std::string_view text, const std::function<void(Row)>& take) {
  constexpr std::size_t kMostWords = 4096;
  const auto is_space = [](char letter) {
    return letter == ' ' || letter == '\t' || letter == '\r';
  };
  if (tandem::detail::is_utf16(text)) throw Error("it is UTF-16 text; save it as UTF-8");
  text = tandem::detail::without_byte_order_mark(text);
  std::vector<std::string_view> words;
  for (std::int64_t number = 1; !text.empty(); ++number) {
    const auto line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(text.size(), line.size() + 1));
    words.clear();
    for (auto end = line.begin(); end != line.end();) {
      const auto begin = std::find_if_not(end, line.end(), is_space);
      end = std::find_if(begin, line.end(), is_space);
      if (begin != end) words.emplace_back(begin, end);
      if (words.size() > kMostWords)
        throw Error("line ", number, " has over ", kMostWords, " words");
    }
    try {
      if (!words.empty()) take(words);
    } catch (const Error& error) {
      throw Error("line ", number, ": ", error.what());
    }
  }
}

}  // namespace tandem::vision::detail
