// A model of the user's own, as a JSON file that lists its operations.
#include <algorithm>
#include <cmath>
#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <ranges>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "io/text.h"
#include "models/cost_files.h"
#include "models/json_fields.h"
#include "nn/costs.h"

namespace tandem::models {
namespace {

namespace cost = detail::cost;
using cost::FusedCosts;
using cost::LibtorchCosts;
using cost::real;
using cost::Symbol;
using cost::Symbols;

constexpr std::size_t kMostListed = 1000;

void check_keys(const Json& object, const std::set<std::string>& known) {
  if (!object.is_object()) throw Error("it is no JSON object");
  for (const auto& item : object.items()) {
    if (!known.contains(item.key()))
      throw Error(detail::excerpt(item.key()), " is no setting here; use ",
                  detail::quoted_list(known));
  }
}

/// One entry of a list, while its operation is made. It notes the settings that are asked for, so
/// that any other can be refused.
class ListEntry {
 public:
  ListEntry(const Json& json, cost::Tape& tape, std::map<std::string, Symbol>* shared_weights)
      : json_(json), tape_(tape), shared_weights_(shared_weights) {}

  std::int64_t count(const char* key, std::optional<std::int64_t> fallback = {}) {
    return count_field(asked(key), key, fallback);
  }
  bool flag(const char* key, bool fallback) {
    return find_field(asked(key), key) != nullptr ? flag_field(json_, key) : fallback;
  }
  /// 0 or more.
  double amount(const char* key, double fallback = 0) {
    const Json* value = find_field(asked(key), key);
    if (value == nullptr) return fallback;
    if (!value->is_number() || *value < 0 || *value > cost::kMostParameters)
      throw Error(key, " is ", dump_json(*value), "; use a number from 0 to ",
                  cost::kMostParameters);
    return value->get<double>();
  }
  /// One name or a list of them.
  std::vector<std::string> names(const char* key) {
    const Json* value = find_field(asked(key), key);
    if (value == nullptr) return {};
    const Json list = value->is_array() ? *value : Json::array({*value});
    if (!std::all_of(list.begin(), list.end(), [](const Json& each) { return each.is_string(); }))
      throw Error(key, " is ", dump_json(*value), "; use a name in quotes");
    return list.get<std::vector<std::string>>();
  }

  Symbol vector(std::int64_t elements) { return tape_.parameter(1, elements, is_frozen()); }
  /// Entries of the root that name the same "weight" share it.
  Symbol matrix(std::int64_t rows, std::int64_t columns) {
    const auto name = names("weight");
    const bool frozen = is_frozen();
    if (name.empty()) return tape_.parameter(rows, columns, frozen);
    if (shared_weights_ == nullptr) throw Error("only the root's weights can be tied");
    auto& weight = (*shared_weights_)[name[0]];
    if (!weight.defined()) weight = tape_.parameter(rows, columns, frozen);
    if (weight.rows != real(rows) || weight.columns != real(columns)) {
      throw Error("the weight ", detail::excerpt(name[0]), " is ", weight.rows, " x ",
                  weight.columns, ", but here it would be ", rows, " x ", columns);
    }
    if (weight.needs_gradient() == frozen)
      throw Error("the weight ", detail::excerpt(name[0]), " is frozen in only one of its uses");
    return weight;
  }
  cost::Affine layer(std::int64_t inputs, std::int64_t outputs) {
    const auto rank = count("lora_rank", 0);
    cost::Affine made{matrix(outputs, inputs), flag("bias", false) ? vector(outputs) : Symbol()};
    if (rank == 0) return made;
    made.lora_a = tape_.parameter(rank, inputs);
    made.lora_b = tape_.parameter(outputs, rank);
    return made;
  }

  void check_settings() const { check_keys(json_, keys_); }

 private:
  /// As `add_lora` does, an adapter freezes the rest of its entry.
  bool is_frozen() { return flag("frozen", find_field(json_, "lora_rank") != nullptr); }

  const Json& asked(const char* key) {
    keys_.insert(key);
    return json_;
  }

  const Json& json_;
  cost::Tape& tape_;
  std::map<std::string, Symbol>* shared_weights_;
  std::set<std::string> keys_;
};

/// An operation with its weights made.
struct Listed {
  /// Of its result.
  std::int64_t width;
  std::function<Symbol(const Symbols& inputs)> run;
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

template <auto kOperation>
Listed list_unary(ListEntry& /*entry*/, const Operands& in) {
  return {in.width(), [](const Symbols& x) { return kOperation(x[0]); }};
}

template <auto kOperation>
Listed list_binary(ListEntry& /*entry*/, const Operands& in) {
  if (in.widths[0] != in.widths[1])
    throw Error("its inputs' widths are ", detail::join(in.widths, " and "),
                "; they must be equal");
  return {in.width(), [](const Symbols& x) { return kOperation(x[0], x[1]); }};
}

template <typename Costs>
Listed list_embedding(ListEntry& entry, const Operands& /*in*/) {
  const auto width = entry.count("width");
  return {width, [weight = entry.matrix(entry.count("vocabulary"), width)](const Symbols& x) {
            return Costs::embedding(weight, x[0], -1);
          }};
}

template <typename Costs>
Listed list_linear(ListEntry& entry, const Operands& in) {
  const auto outputs = entry.count("outputs");
  return {outputs, [layer = entry.layer(in.width(), outputs)](const Symbols& x) {
            return Costs::linear(x[0], layer);
          }};
}

template <typename Costs>
Listed list_rms_norm(ListEntry& entry, const Operands& in) {
  return {in.width(), [gain = entry.vector(in.width())](const Symbols& x) {
            return Costs::rms_norm(x[0], gain, 0);
          }};
}

Listed list_layer_norm(ListEntry& entry, const Operands& in) {
  const cost::Affine weights{entry.vector(in.width()), entry.vector(in.width())};
  return {in.width(),
          [weights](const Symbols& x) { return LibtorchCosts::layer_norm(x[0], weights); }};
}

Listed list_cross_entropy(ListEntry& /*entry*/, const Operands& /*in*/) {
  return {1, [](const Symbols& x) { return LibtorchCosts::cross_entropy(x[0]); }};
}

Listed list_norm_linear(ListEntry& entry, const Operands& in) {
  const auto outputs = entry.count("outputs");
  const auto gain = entry.vector(in.width());
  return {outputs, [gain, layer = entry.layer(in.width(), outputs)](const Symbols& x) {
            return FusedCosts::add_norm_linear(x[0], {}, gain, 0, {layer})[1];
          }};
}

Listed list_swiglu(ListEntry& /*entry*/, const Operands& in) {
  return {in.half(), [](const Symbols& x) { return FusedCosts::swiglu(x[0]); }};
}

template <auto kOperation>
Listed list_gated_linear(ListEntry& entry, const Operands& in) {
  const auto outputs = entry.count("outputs");
  return {outputs, [layer = entry.layer(in.half(), outputs)](const Symbols& x) {
            return kOperation(x[0], layer);
          }};
}

Listed list_attention(ListEntry& entry, const Operands& in) {
  const cost::AttentionShape shape{in.seq_len, entry.count("head_size"), entry.count("window", 0),
                                   entry.flag("causal", true)};
  const auto keys = in.widths[1];
  if (keys != in.widths[2] || keys % shape.head_size != 0 || in.width() % keys != 0) {
    throw Error("the widths of query, key and value are ", detail::join(in.widths, ", "),
                "; the last two must be equal, divide the first, and be whole heads of ",
                shape.head_size);
  }
  if (shape.window > 0 && !shape.causal) throw Error("a window needs causal attention");
  return {in.width(),
          [shape](const Symbols& x) { return cost::attention(x[0], x[1], x[2], shape); }};
}

template <auto kLoss>
Listed list_head(ListEntry& entry, const Operands& in) {
  return {1, [head = entry.layer(in.width(), entry.count("classes"))](const Symbols& x) {
            return kLoss(x[0], head, 0);
          }};
}

// The user's own figures, for one row in forward. Backward takes twice the work.
Listed list_custom(ListEntry& entry, const Operands& in) {
  const auto outputs = entry.count("outputs", in.width());
  const auto elements = std::llround(entry.amount("parameters"));
  const auto weight = elements > 0 ? entry.vector(elements) : Symbol();
  const cost::Work per_row{.flops = entry.amount("flops"), .traffic = entry.amount("bytes_moved")};
  const cost::Work launches{.launches = entry.amount("launches", 1)};
  return {outputs, [=, bytes_saved = entry.amount("bytes_saved")](const Symbols& inputs) {
            const auto& x = inputs[0];
            auto& tape = *x.tape;
            const auto work = (per_row * x.rows) + launches;
            const auto saved = tape.tensor(x.rows, bytes_saved, 1);
            auto y = tape.tensor(x.rows, real(outputs), tape.job().width);
            tape.add(work);
            tape.record({x, weight}, {&y},
                        [work, saved, weight, input = x.shape()](const Symbols&) {
                          saved.tape->add(work * 2);
                          return Symbols{input.needs_gradient() ? input.like() : Symbol(),
                                         weight.needs_gradient() ? weight.like() : Symbol()};
                        });
            return y;
          }};
}

struct ListedKind {
  std::size_t inputs;
  Listed (*make)(ListEntry& entry, const Operands& in);
};

// Those of tandem::nn have its prefix. The others are libtorch's own.
const std::map<std::string, ListedKind>& listed_kinds() {
  static const std::map<std::string, ListedKind> kKinds = {
      {"add", {2, list_binary<LibtorchCosts::add>}},
      {"cross_entropy", {1, list_cross_entropy}},
      {"custom", {1, list_custom}},
      {"embedding", {1, list_embedding<LibtorchCosts>}},
      {"gelu", {1, list_unary<LibtorchCosts::silu>}},
      {"layer_norm", {1, list_layer_norm}},
      {"linear", {1, list_linear<LibtorchCosts>}},
      {"multiply", {2, list_binary<LibtorchCosts::multiply>}},
      {"relu", {1, list_unary<LibtorchCosts::relu>}},
      {"rms_norm", {1, list_rms_norm<LibtorchCosts>}},
      {"silu", {1, list_unary<LibtorchCosts::silu>}},
      {"nn::DeferredLoss", {1, list_head<FusedCosts::deferred_cross_entropy>}},
      {"nn::attention", {3, list_attention}},
      {"nn::embedding", {1, list_embedding<FusedCosts>}},
      {"nn::geglu_linear", {1, list_gated_linear<FusedCosts::geglu_linear>}},
      {"nn::linear", {1, list_linear<FusedCosts>}},
      {"nn::linear_cross_entropy", {1, list_head<FusedCosts::linear_cross_entropy>}},
      {"nn::norm_linear", {1, list_norm_linear}},
      {"nn::rms_norm", {1, list_rms_norm<FusedCosts>}},
      {"nn::rotary", {1, list_unary<FusedCosts::rotary>}},
      {"nn::swiglu", {1, list_swiglu}},
      {"nn::swiglu_linear", {1, list_gated_linear<FusedCosts::swiglu_linear>}}};
  return kKinds;
}

/// A list of operations: a unit's forward, or a part of the root's. Each reads the result of the
/// one before it, or those that "of" names. A result with a name lives to the end, as a variable
/// would.
class OperationList {
 public:
  /// `width` is the input's, and becomes the result's. Only the root has `shared_weights`.
  OperationList(const Json& list, cost::Tape& tape, std::int64_t seq_len, std::int64_t& width,
                std::map<std::string, Symbol>* shared_weights) {
    if (!list.is_array() || list.size() > kMostListed)
      throw Error("it is no list of up to ", kMostListed, " operations");
    std::map<std::string, std::int64_t> widths = {{kInput, width}, {kPrevious, width}};
    for (const auto& json : list) {
      try {
        if (!json.is_object()) throw Error("it is no JSON object");
        ListEntry entry(json, tape, shared_weights);
        add(entry, seq_len, widths);
        entry.check_settings();
      } catch (const Error& error) {
        throw Error("operation ", &json - &list.front() + 1, ": ", error.what());
      }
    }
    width = widths.at(kPrevious);
  }

  Symbol run(const Symbol& x) const {
    std::map<std::string, Symbol> values = {{kInput, x}, {kPrevious, x}};
    for (const auto& step : steps_) {
      Symbols inputs;
      for (const auto& name : step.inputs) inputs.push_back(values.at(name));
      values.erase(kPrevious);
      const auto y = step.operation.run(inputs);
      for (const auto& name : step.names) values[name] = y;
    }
    return values.at(kPrevious);
  }

 private:
  static constexpr const char* kInput = "input";
  static constexpr const char* kPrevious = "previous";

  struct ListStep {
    std::vector<std::string> inputs;
    std::vector<std::string> names;
    Listed operation;
  };

  void add(ListEntry& entry, std::int64_t seq_len, std::map<std::string, std::int64_t>& widths) {
    const auto op = detail::join(entry.names("op"), " ");
    const auto kind = listed_kinds().find(op);
    if (kind == listed_kinds().end()) {
      throw Error("op is ", detail::excerpt(op), "; use one of ",
                  detail::join(std::views::keys(listed_kinds()), ", "));
    }
    ListStep step{entry.names("of"), entry.names("as")};
    if (step.inputs.empty()) step.inputs = {kPrevious};
    if (step.inputs.size() != kind->second.inputs) {
      throw Error(op, " takes ", kind->second.inputs, " input(s), but has ", step.inputs.size(),
                  "; name them in \"of\"");
    }
    Operands operands{.seq_len = seq_len};
    for (const auto& name : step.inputs) {
      if (!widths.contains(name)) {
        throw Error("no earlier result is named ", detail::excerpt(name),
                    "; name one with \"as\", or use ", kInput, " or ", kPrevious);
      }
      operands.widths.push_back(widths.at(name));
    }
    step.operation = kind->second.make(entry, operands);
    step.names.emplace_back(kPrevious);
    for (const auto& name : step.names) widths[name] = step.operation.width;
    steps_.push_back(std::move(step));
  }

  std::vector<ListStep> steps_;
};

template <typename Read>
auto within(const std::string& place, const Read& read) try {
  return read();
} catch (const Error& error) {
  throw Error(place, ": ", error.what());
}

void run_listed(cost::Tape& tape, const Json& json, std::int64_t seq_len) {
  // Without a width, a row of the input is one id.
  const auto input_width = count_field(json, "input_width", 0);
  auto width = std::max<std::int64_t>(input_width, 1);
  std::map<std::string, Symbol> shared_weights;
  const auto root_part = [&](const char* key) {
    return within(key, [&] {
      return OperationList(json.value(key, Json::array()), tape, seq_len, width, &shared_weights);
    });
  };
  const auto before = root_part("before");
  std::vector<OperationList> units;
  const Json* groups = find_field(json, "units");
  if (groups == nullptr || !groups->is_array()) throw Error("units must be a list");
  for (std::size_t i = 0; i < groups->size(); ++i) {
    within(detail::concat("entry ", i + 1, " of units"), [&] {
      const auto& group = groups->at(i);
      check_keys(group, {"operations", "repeat"});
      const auto list = group.value("operations", Json());
      for (auto left = count_field(group, "repeat", 1, cost::kMostUnits); left > 0; --left) {
        if (std::ssize(units) == cost::kMostUnits)
          throw Error("the planner takes up to ", cost::kMostUnits, " units");
        tape.add_unit([&] { units.emplace_back(list, tape, seq_len, width, nullptr); });
      }
    });
  }
  const auto after = root_part("after");

  const double rows = real(tape.job().micro_batch) * real(seq_len);
  Symbols inputs;
  Symbols states;
  for (int i = 0; i < tape.micro_batches(); ++i) {
    inputs.push_back(input_width > 0 ? tape.tensor(rows, real(input_width), tape.job().width)
                                     : tape.tensor(rows, 1, sizeof(std::int64_t)));
    states.push_back(before.run(inputs.back()));
  }
  for (int unit = 0; unit < std::ssize(units); ++unit) {
    for (auto& x : states)
      x = tape.call_unit(unit, x,
                         [&, unit](const Symbol& input) { return units[unit].run(input); });
  }
  tape.begin_head();
  for (auto& x : states) x = after.run(x);
  tape.finish(states);
}

}  // namespace

cost::Model listed_model(std::string_view text, std::int64_t seq_len) {
  auto json = detail::parse_object(text, 1 << 16);
  if (json["format"] != std::string(kOperationsFormat)) {
    throw Error("its format is ", detail::excerpt(dump_json(json["format"])), "; use \"",
                kOperationsFormat, "\", or a file that StepProfile has written");
  }
  check_keys(json, {"format", "input_width", "before", "units", "after"});
  const auto run = [json, seq_len](cost::Tape& tape) { run_listed(tape, json, seq_len); };
  cost::Tape trial({}, false, cost::Tape::Mode::kInference, 1);
  run(trial);  // for its errors
  return {[run](const cost::Job& job, bool cuda) { return cost::trace_workload(job, cuda, run); },
          seq_len};
}

}  // namespace tandem::models
