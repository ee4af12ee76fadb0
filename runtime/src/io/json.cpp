#include "io/json.h"

#include <optional>
#include <set>
#include <string>

#include "tandem/error.h"

namespace tandem::detail {
namespace {

constexpr std::size_t kDeepestObject = 8;
constexpr std::size_t kDeepestValue = 33;
constexpr std::size_t kMostDimensions = 64;

/// A first pass, which builds nothing. Only with `most_values` is it strict, as `parse_object` is.
class Limits final : public Json::json_sax_t {
 public:
  explicit Limits(std::optional<std::int64_t> most_values) : most_values_(most_values) {}

  bool null() override { return count(); }
  bool boolean(bool /*value*/) override { return count(); }
  bool number_integer(number_integer_t /*value*/) override { return count(); }
  bool number_unsigned(number_unsigned_t /*value*/) override { return count(); }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return count(); }
  bool string(string_t& /*value*/) override { return count(); }
  bool binary(binary_t& /*value*/) override { return count(); }
  bool start_object(std::size_t /*size*/) override { return descend(); }
  bool start_array(std::size_t /*size*/) override { return descend(); }
  bool end_object() override { return ascend(); }
  bool end_array() override { return ascend(); }
  bool key(string_t& name) override {
    if (most_values_ && !names_.back().insert(name).second)
      throw Error("it has \"", name.substr(0, 200), "\" twice");
    return count();
  }
  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const Json::exception& error) override {
    if (!most_values_) throw Error(error.what());  // with the line, for a file that people edit
    throw Error("its JSON is broken at byte ", position);
  }

 private:
  bool count() {
    if (most_values_ && ++values_ > *most_values_)
      throw Error("its JSON has over ", *most_values_, " values");
    return true;
  }
  bool descend() {
    if (names_.size() == (most_values_ ? kDeepestObject : kDeepestValue))
      throw Error("its JSON is nested too deeply");
    names_.emplace_back();
    return count();
  }
  bool ascend() {
    names_.pop_back();
    return true;
  }

  std::optional<std::int64_t> most_values_;
  std::int64_t values_ = 0;
  std::vector<std::set<std::string>> names_;
};

void check_limits(std::string_view text, std::optional<std::int64_t> most_values = {}) {
  Limits limits(most_values);
  Json::sax_parse(text, &limits);
}

}  // namespace

Json parse_json(std::string_view text) {
  check_limits(text);
  return Json::parse(text);
}

OrderedJson parse_ordered_json(std::string_view text) {
  check_limits(text);
  return OrderedJson::parse(text);
}

Json parse_json_or_null(std::string_view text) try {
  return parse_json(text);
} catch (const Error&) {
  return {};
}

Json parse_object(std::string_view text, std::int64_t most_values) {
  check_limits(text, most_values);
  Json json = Json::parse(text);
  if (!json.is_object()) throw Error("it holds no JSON object");
  return json;
}

std::string dump_json(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

std::string dump_json(const OrderedJson& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

std::int64_t count_of(const Json& value) {
  if (!value.is_number_unsigned() || value.get<std::int64_t>() < 0)
    throw Error(value.is_number() ? value.dump() : value.type_name(),
                " is not a size or an offset");
  return value.get<std::int64_t>();
}

std::vector<std::int64_t> shape_of(const Json& value) {
  if (!value.is_array() || value.size() > kMostDimensions)
    throw Error("a shape is not a list of up to ", kMostDimensions, " sizes");
  std::vector<std::int64_t> shape;
  for (const auto& size : value) shape.push_back(count_of(size));
  return shape;
}

}  // namespace tandem::detail
