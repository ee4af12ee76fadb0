#include "vision/formats/pickle.h"

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <unordered_map>
#include <utility>

#include "tandem/error.h"
#include "vision/formats/bytes.h"

namespace tandem::vision::detail {
namespace {

using Value = Pickle::Value;
using Kind = Value::Kind;

// CIFAR-100's training set takes about 300,000.
constexpr int kMostOperations = 1 << 22;
constexpr std::size_t kMostNames = 1 << 16;
constexpr std::size_t kLongestName = 1024;

bool is_allowed_global(std::string_view module, std::string_view name) {
  const bool is_core = module.starts_with("numpy.core.") || module.starts_with("numpy._core.");
  return (module == "numpy" && (name == "dtype" || name == "ndarray")) ||
         (module == "_codecs" && name == "encode") ||
         (is_core && (name == "_reconstruct" || name == "_frombuffer" || name == "scalar"));
}

/// Follows a pickle's operations on its stack.
class Unpickler {
 public:
  Unpickler(std::string_view bytes, std::deque<Value>& values) : reader_(bytes), values_(values) {}

  const Value* run() {
    if (!reader_.rest().starts_with('\x80'))
      throw Error("it is not a pickle of protocol 2 or later");
    for (int count = 0; count < kMostOperations; ++count) {
      const auto code = reader_.number<char>();
      if (code == '.') return pop(1)[0];
      if (!push_scalar(code) && !build(code) && !update_state(code)) {
        throw Error("it has the pickle operation ", code & 255, ", which plain data does not need");
      }
    }
    throw Error("it has more than ", kMostOperations, " pickle operations");
  }

 private:
  bool push_scalar(char code) {
    switch (code) {
      case 'N': push({}); break;
      case 'G': push({.text = reader_.take(8)}); break;
      case '\x88': push({Kind::kInteger, 1}); break;
      case '\x89': push({Kind::kInteger, 0}); break;
      case 'K': push({Kind::kInteger, reader_.number<std::uint8_t>()}); break;
      case 'M': push({Kind::kInteger, reader_.number<std::uint16_t>()}); break;
      case 'J': push({Kind::kInteger, reader_.number<std::int32_t>()}); break;
      case '\x8a': push_long(); break;
      case 'U':
      case 'C':
      case '\x8c': push_text<std::uint8_t>(); break;
      case 'T':
      case 'B':
      case 'X': push_text<std::uint32_t>(); break;
      case '\x8d':
      case '\x8e':
      case '\x96': push_text<std::uint64_t>(); break;
      default: return false;
    }
    return true;
  }

  bool build(char code) {
    switch (code) {
      case '}': push({Kind::kDict}); break;
      case ']':
      case ')': push({Kind::kList}); break;
      case 't': push({.kind = Kind::kList, .items = pop_marked()}); break;
      case '\x85':
      case '\x86':
      case '\x87': push({.kind = Kind::kList, .items = pop(code - '\x84')}); break;
      case 'a': extend(Kind::kList, pop(1)); break;
      case 'e': extend(Kind::kList, pop_marked()); break;
      case 's': extend(Kind::kDict, pop(2)); break;
      case 'u': extend(Kind::kDict, pop_marked()); break;
      case 'b': extend(Kind::kCall, pop(1)); break;
      case 'c': {
        const auto module = line();
        push_global(module, line());
        break;
      }
      case '\x93': {
        const auto names = pop(2);
        push_global(names[0]->text, names[1]->text);
        break;
      }
      case 'R': {
        const auto parts = pop(2);
        if (parts[0]->kind != Kind::kGlobal)
          throw Error("its pickle calls something that is not a function");
        push({.kind = Kind::kCall, .text = parts[0]->text, .items = {parts[1]}});
        break;
      }
      default: return false;
    }
    return true;
  }

  bool update_state(char code) {
    switch (code) {
      case '\x80': reader_.take(1); break;  // the protocol
      case '\x95': reader_.take(8); break;  // a frame's length
      case '\x98': break;                   // makes a buffer read-only
      case '(': marks_.push_back(stack_.size()); break;
      case 'q': remember(reader_.number<std::uint8_t>()); break;
      case 'r': remember(reader_.number<std::uint32_t>()); break;
      case '\x94': remember(memo_.size()); break;
      case 'h': recall(reader_.number<std::uint8_t>()); break;
      case 'j': recall(reader_.number<std::uint32_t>()); break;
      default: return false;
    }
    return true;
  }

  void push(Value value) { stack_.push_back(&values_.emplace_back(std::move(value))); }
  template <typename Length>
  void push_text() {
    push({.kind = Kind::kText, .text = reader_.take(reader_.number<Length>())});
  }
  void push_long() {
    const auto bytes = reader_.take(reader_.number<std::uint8_t>());
    if (bytes.size() > 8) throw Error("its pickle has an integer of more than 64 bits");
    std::int64_t value = !bytes.empty() && (bytes.back() & 0x80) != 0 ? -1 : 0;
    std::memcpy(&value, bytes.data(), bytes.size());
    push({Kind::kInteger, value});
  }
  void push_global(std::string_view module, std::string_view name) {
    if (!is_allowed_global(module, name)) {
      throw Error("its pickle would run ", excerpt(name), " of ", excerpt(module),
                  "; only plain data and NumPy arrays are read");
    }
    push({.kind = Kind::kGlobal, .text = name});
  }
  std::string_view line() {
    const auto text = reader_.take(std::min(reader_.rest().find('\n'), reader_.rest().size()));
    reader_.take(1);
    return text;
  }

  Value& top() {
    if (stack_.empty()) throw Error("its pickle uses a value that it has not made");
    return *stack_.back();
  }
  std::vector<const Value*> pop(std::size_t count) {
    if (count > stack_.size()) throw Error("its pickle uses a value that it has not made");
    std::vector<const Value*> items(stack_.end() - static_cast<std::ptrdiff_t>(count),
                                    stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }
  std::vector<const Value*> pop_marked() {
    if (marks_.empty()) throw Error("its pickle ends a list that it has not begun");
    const auto mark = marks_.back();
    marks_.pop_back();
    return pop(stack_.size() - mark);
  }
  void extend(Kind kind, const std::vector<const Value*>& items) {
    if (top().kind != kind || (kind == Kind::kDict && items.size() % 2 != 0)) {
      throw Error("its pickle adds items to a value that cannot take them");
    }
    top().items.insert(top().items.end(), items.begin(), items.end());
  }
  void remember(std::size_t slot) { memo_[slot] = &top(); }
  void recall(std::size_t slot) {
    const auto found = memo_.find(slot);
    if (found == memo_.end()) throw Error("its pickle uses a value that it has not made");
    stack_.push_back(found->second);
  }

  ByteReader reader_;
  std::deque<Value>& values_;
  std::vector<Value*> stack_;
  std::vector<std::size_t> marks_;
  std::unordered_map<std::size_t, Value*> memo_;
};

const Value& item(const Value& value, std::size_t index) {
  if (index >= value.items.size()) throw Error("its pickle has an array that lacks a part");
  return *value.items[index];
}

bool is_call(const Value& value, std::string_view name) {
  return value.kind == Kind::kCall && value.text == name;
}

/// The text of a string, or of bytes that are ASCII.
std::string_view text_of(const Value& value) {
  const Value& text = is_call(value, "encode") ? item(item(value, 0), 0) : value;
  if (text.kind != Kind::kText) throw Error("its pickle has no string where one belongs");
  return text.text;
}

std::string bytes_of(const Value& value) {
  if (!is_call(value, "encode")) return std::string(text_of(value));
  // At protocol 2, Python 3 writes each byte as a character in UTF-8.
  std::string bytes;
  for (ByteReader reader(text_of(value)); !reader.rest().empty();) {
    const int first = reader.number<std::uint8_t>();
    bytes += static_cast<char>(first < 128 ? first : (first << 6) | (reader.number<char>() & 63));
  }
  return bytes;
}

struct NumpyArray {
  const Value& bytes;
  const Value& dtype;
  const Value& shape;
  bool is_column_major;
};

NumpyArray array_of(const Value& value) {
  if (is_call(value, "_reconstruct")) {
    const Value& state = item(value, 1);
    return {item(state, 4), item(state, 2), item(state, 1), item(state, 3).integer != 0};
  }
  if (!is_call(value, "_frombuffer")) throw Error("its pickle has no array where one belongs");
  const Value& arguments = item(value, 0);
  return {item(arguments, 0), item(arguments, 1), item(arguments, 2),
          text_of(item(arguments, 3)) != "C"};
}

std::vector<std::int64_t> integers_in(const Value& bytes, const Value& dtype, std::size_t most) {
  const auto type = text_of(item(item(dtype, 0), 0));
  const std::size_t width = type.size() == 2 ? type[1] - '0' : 0;
  if (width < 1 || width > 8 || (type[0] != 'i' && type[0] != 'u') ||
      text_of(item(item(dtype, 1), 1)) == ">") {
    throw Error("its pickle has numbers of type ", excerpt(type), ", not little-endian integers");
  }
  if (text_of(bytes).size() > 2 * most * width) throw Error("its pickle has too many numbers");
  const auto raw = bytes_of(bytes);
  std::vector<std::int64_t> integers;
  for (ByteReader reader(raw); !reader.rest().empty();) {
    const auto digits = reader.take(width);
    auto& integer = integers.emplace_back(type[0] == 'i' && (digits.back() & 0x80) != 0 ? -1 : 0);
    std::memcpy(&integer, digits.data(), width);
  }
  return integers;
}

std::int64_t integer_of(const Value& value) {
  if (value.kind == Kind::kInteger) return value.integer;
  if (is_call(value, "scalar")) {
    const auto integers = integers_in(item(item(value, 0), 1), item(item(value, 0), 0), 1);
    if (integers.size() == 1) return integers[0];
  }
  throw Error("its pickle has no integer where one belongs");
}

}  // namespace

Pickle::Pickle(std::string_view bytes) : root_(Unpickler(bytes, values_).run()) {
  if (root_->kind != Kind::kDict) throw Error("its pickle holds no dict");
}

const Value& Pickle::entry(std::string_view key) const {
  for (auto end = root_->items.size(); end > 0; end -= 2) {
    if (text_of(*root_->items[end - 2]) == key) return *root_->items[end - 1];
  }
  throw Error("its pickle has no entry '", key, "'");
}

ByteArray Pickle::byte_array(std::string_view key) const {
  const auto array = array_of(entry(key));
  if (text_of(item(item(array.dtype, 0), 0)) != "u1" || array.is_column_major) {
    throw Error("its entry '", key, "' is not an array of uint8 in C order");
  }
  ByteArray result{.storage = bytes_of(array.bytes), .size = 1};
  const auto total = std::ssize(result.storage);
  for (const Value* size : array.shape.items) {
    const auto count = result.shape.emplace_back(integer_of(*size));
    result.size = count < 1 || count > total / result.size ? total + 1 : result.size * count;
  }
  if (result.size != total) throw Error("the shape of its entry '", key, "' does not fit its data");
  return result;
}

std::vector<std::int64_t> Pickle::integers(std::string_view key) const {
  const Value& value = entry(key);
  if (value.kind != Kind::kList) {
    const auto array = array_of(value);
    return integers_in(array.bytes, array.dtype, kMostOperations);
  }
  std::vector<std::int64_t> integers(value.items.size());
  std::ranges::transform(value.items, integers.begin(),
                         [](auto* each) { return integer_of(*each); });
  return integers;
}

std::vector<std::string> Pickle::strings(std::string_view key) const {
  const Value& value = entry(key);
  if (value.kind != Kind::kList || value.items.size() > kMostNames) {
    throw Error("its entry '", key, "' is not a list of up to ", kMostNames, " names");
  }
  std::vector<std::string> strings;
  for (const Value* each : value.items) {
    if (text_of(*each).size() > kLongestName) throw Error("a name in '", key, "' is too long");
    strings.push_back(bytes_of(*each));
  }
  return strings;
}

}  // namespace tandem::vision::detail
