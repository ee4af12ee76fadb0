// A model of the user's own, as a JSON file that lists its operations.
#include <algorithm>
#include <cstddef>
#include <map>
#include <ranges>
#include <string>
#include <utility>
#include <vector>

#include "io/text.h"
#include "models/cost_files.h"
#include "models/json_fields.h"
#include "models/listed_operations.h"

namespace tandem::models {
namespace {

namespace cost = detail::cost;
using cost::real;
using cost::Symbol;
using cost::Symbols;

constexpr std::size_t kMostListed = 1000;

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
      check_keys(group, {"operations", "recomputable", "repeat"});
      const auto list = group.value("operations", Json());
      const bool is_recomputable =
          find_field(group, "recomputable") == nullptr || flag_field(group, "recomputable");
      for (auto left = count_field(group, "repeat", 1, cost::kMostUnits); left > 0; --left) {
        if (std::ssize(units) == cost::kMostUnits)
          throw Error("the planner takes up to ", cost::kMostUnits, " units");
        tape.add_unit([&] { units.emplace_back(list, tape, seq_len, width, nullptr); },
                      is_recomputable);
      }
    });
  }
  const auto after = root_part("after");

  const double rows = real(tape.job().micro_batch) * real(tape.job().part_of(seq_len));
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
  return {.workload = [run](const cost::Job& job,
                            bool cuda) { return cost::trace_workload(job, cuda, run); },
          .seq_len = seq_len,
          .experts = trial.experts(),
          .heads = trial.heads()};
}

}  // namespace tandem::models
