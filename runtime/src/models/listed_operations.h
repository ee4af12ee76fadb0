#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "cost/tape.h"
#include "models/json_fields.h"
#include "nn/costs.h"
#include "nn/expert_costs.h"

// The operations that a file may list, and their settings.
namespace tandem::models {

/// Throws unless `object` is one, with none but `known` keys.
void check_keys(const Json& object, const std::set<std::string>& known);

/// One entry of a list, while its operation is made. It notes the settings that are asked for, so
/// that any other can be refused.
class ListEntry {
 public:
  using Symbol = detail::cost::Symbol;

  ListEntry(const Json& json, detail::cost::Tape& tape,
            std::map<std::string, Symbol>* shared_weights)
      : json_(json), tape_(tape), shared_weights_(shared_weights) {}

  std::int64_t count(const char* key, std::optional<std::int64_t> fallback = {}) {
    return count_field(asked(key), key, fallback);
  }
  bool flag(const char* key, bool fallback) {
    return find_field(asked(key), key) != nullptr ? flag_field(json_, key) : fallback;
  }
  /// 0 or more.
  double amount(const char* key, double fallback = 0);
  /// One name or a list of them.
  std::vector<std::string> names(const char* key);

  Symbol vector(std::int64_t elements) { return tape_.parameter(1, elements, is_frozen()); }
  /// Entries of the root that name the same "weight" share it.
  Symbol matrix(std::int64_t rows, std::int64_t columns);
  detail::cost::Affine layer(std::int64_t inputs, std::int64_t outputs);
  /// One whose matrix allows FP8, as that of `nn::Linear` does, unless "fp8" is false.
  detail::cost::Affine fused_layer(std::int64_t inputs, std::int64_t outputs);
  /// The weights of `nn::Experts`.
  detail::cost::ExpertLayer experts(std::int64_t width);
  void note_heads(std::int64_t heads) { tape_.note_heads(heads); }

  void check_settings() const { check_keys(json_, keys_); }

 private:
  /// As `add_lora` does, an adapter freezes the rest of its entry.
  bool is_frozen() { return flag("frozen", find_field(json_, "lora_rank") != nullptr); }

  const Json& asked(const char* key) {
    keys_.insert(key);
    return json_;
  }

  const Json& json_;
  detail::cost::Tape& tape_;
  std::map<std::string, Symbol>* shared_weights_;
  std::set<std::string> keys_;
};

/// An operation with its weights made.
struct Listed {
  /// Of its result.
  std::int64_t width;
  std::function<detail::cost::Symbol(const detail::cost::Symbols& inputs)> run;
};

struct Operands {
  std::vector<std::int64_t> widths;
  std::int64_t seq_len;

  std::int64_t width() const { return widths[0]; }
  std::int64_t half() const {
    if (width() % 2 != 0) throw Error("its input's width is ", width(), "; it must be even");
    return width() / 2;
  }
};

struct ListedKind {
  std::size_t inputs;
  Listed (*make)(ListEntry& entry, const Operands& in);
};

/// By the name in "op". Those of tandem::nn have its prefix. The others are libtorch's own.
const std::map<std::string, ListedKind>& listed_kinds();

}  // namespace tandem::models
