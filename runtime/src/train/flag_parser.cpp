#include "tandem/train/flag_parser.h"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <cctype>
#include <cmath>
#include <set>
#include <utility>

#include "io/text.h"
#include "train/toml_settings.h"

namespace tandem::train {
namespace {

// A later number overrides an earlier one, but a user who gives two paths means both.
std::function<void(std::string)> only_one(const std::string& flag) {
  return [flag, first = std::make_shared<std::string>()](const std::string& text) {
    if (first->empty()) *first = text;
    if (*first == text) return;
    throw Error(
        flag, " is given twice, and only the last would count; give it once",
        flag.ends_with("data") ? ", with a folder or a pattern such as 'a.bin::b.bin'" : "");
  };
}

/// CLI11's own reader cuts a string at a '#', keeps a byte-order mark, and passes over keys that it
/// does not know and lines that it cannot read.
class StrictToml final : public CLI::ConfigTOML {
 public:
  /// `from_file` gets the flags that the file sets and the command line does not.
  StrictToml(const CLI::App& app, std::set<const CLI::Option*>& from_file)
      : app_(app), from_file_(from_file) {}

  std::vector<CLI::ConfigItem> from_config(std::istream& input) const override {
    std::vector<CLI::ConfigItem> settings;
    detail::read_toml_settings(input, [&](const detail::TomlSetting& setting) {
      const auto& key = setting.key;
      CLI::ConfigItem item{.name = key, .inputs = setting.values};
      std::ranges::replace(item.name, '_', '-');
      const auto* option = app_.get_option_no_throw("--" + item.name);
      if (option == nullptr || !option->get_configurable())
        throw Error("there is no setting ", detail::excerpt(key));
      if (std::ranges::count(settings, item.name, &CLI::ConfigItem::name) > 0)
        throw Error("'", key, "' is set twice");
      if (setting.is_list && option->get_multi_option_policy() != CLI::MultiOptionPolicy::TakeAll)
        throw Error("write name = value, since '", key, "' takes no list");
      if (option->count() == 0) from_file_.insert(option);
      settings.push_back(item);
    });
    std::erase_if(settings, [](const CLI::ConfigItem& item) { return item.inputs.empty(); });
    return settings;
  }

 private:
  const CLI::App& app_;
  std::set<const CLI::Option*>& from_file_;
};

}  // namespace

std::optional<int> parse_count_or_all(const std::string& flag, const std::string& text, int least) {
  if (text == "all") return std::nullopt;
  return parse_number(flag + " (N or all)", text, least, 1'000'000);
}

std::int64_t parse_size(const std::string& flag, const std::string& text) {
  double value = 0;
  const char* end = text.data() + text.size();
  auto unit = detail::lower_case(std::string(std::from_chars(text.data(), end, value).ptr, end));
  std::erase(unit, ' ');
  bool is_known = unit.empty() || unit == "b";
  const std::string prefixes = "kmgt";
  if (const auto power = prefixes.find(unit[0]); power != std::string::npos) {
    const auto rest = unit.substr(1);
    is_known = rest.empty() || rest == "ib" || rest == "b";
    value *= std::pow(rest == "b" ? 1000 : 1024, power + 1);
  }
  if (is_known && value >= 1 && value <= 1e18) return std::llround(value);
  throw Error(flag, " is '", text, "'; use a size such as 500MB or 70GiB");
}

DeviceKind parse_device(const std::string& name) {
  if (name == "auto") return DeviceKind::kAuto;
  if (name == "cpu") return DeviceKind::kCpu;
  if (name == "cuda") return DeviceKind::kCuda;
  throw Error("--device is '", name, "'; use auto, cpu or cuda");
}

struct FlagParser::State {
  State(const std::string& program, const std::string& description) : app(description, program) {}

  /// Whether `flag` is to be added. If so, a default one of that name makes room.
  bool takes(const std::string& flag) {
    const auto is_allowed = [](unsigned char letter) {
      return letter == '-' || std::isalnum(letter) != 0;
    };
    if (flag.size() < 3 || !flag.starts_with("--") || flag[2] == '-' ||
        !std::ranges::all_of(flag, is_allowed)) {
      throw Error("[FlagParser] cannot add '", flag,
                  "'; use two dashes and then letters, digits and dashes, as in --seq-len");
    }
    auto* existing = app.get_option_no_throw(flag);
    if (existing == nullptr && adds_missing) defaults.insert(flag);
    if (existing == nullptr || adds_missing) return existing == nullptr;
    if (defaults.erase(flag) > 0) return app.remove_option(existing);
    throw Error("[FlagParser] ", flag, " has been added already; use another name");
  }

  const CLI::Option& option(const std::string& flag) const {
    if (const auto* found = app.get_option_no_throw(flag)) return *found;
    throw Error("[FlagParser] there is no flag '", flag, "'; add it first");
  }

  CLI::App app;
  std::vector<std::function<void()>> checks;
  std::set<const CLI::Option*> from_file;
  bool adds_missing = false;
  /// The flags from `add_missing`.
  std::set<std::string> defaults;
};

FlagParser::FlagParser(const std::string& program, const std::string& description)
    : state_(std::make_unique<State>(program, description)) {
  auto& app = state_->app;
  app.option_defaults()->always_capture_default()->multi_option_policy(
      CLI::MultiOptionPolicy::TakeLast);
  app.set_config("--config", "", "A TOML file with these settings; flags override it")
      ->each(only_one("--config"));
  app.config_formatter(std::make_shared<StrictToml>(app, state_->from_file));
}

FlagParser::~FlagParser() = default;

void FlagParser::add(const std::string& flag, const Store& store, const std::string& kind,
                     const std::string& help, const std::string& shown_default) {
  if (!state_->takes(flag)) return;
  state_->app.add_option_function<std::string>(flag, store, help)
      ->type_name(kind)
      ->default_str(shown_default);
}

void FlagParser::add_repeated(const std::string& flag, const Store& store, const std::string& kind,
                              const std::string& help, const std::string& shown_default) {
  if (!state_->takes(flag)) return;
  const CLI::callback_t store_each = [store](const CLI::results_t& values) {
    for (const auto& value : values) store(value);
    return true;
  };
  state_->app.add_option(flag, store_each, help, /*defaulted=*/false)
      ->type_name(kind)
      ->default_str(shown_default)
      ->multi_option_policy(CLI::MultiOptionPolicy::TakeAll);
}

void FlagParser::texts(const std::string& flag, std::vector<std::string>& target,
                       const std::string& kind, const std::string& help) {
  const auto store = [flag, &target,
                      has_default = std::make_shared<bool>(true)](const std::string& text) {
    if (text.empty()) throw Error(flag, " is empty; give it a value, or leave it out");
    if (std::exchange(*has_default, false)) target.clear();
    target.push_back(text);
  };
  add_repeated(flag, store, kind, help);
}

void FlagParser::toggle(const std::string& flag, bool& target, const std::string& help) {
  if (state_->takes(flag)) state_->app.add_flag(flag, target, help);
}

void FlagParser::toggle(const std::string& flag, const std::function<void()>& turn_on,
                        const std::string& help) {
  if (state_->takes(flag)) state_->app.add_flag_callback(flag, turn_on, help);
}

void FlagParser::text(const std::string& flag, std::string& target, const std::string& help) {
  if (state_->takes(flag)) state_->app.add_option(flag, target, help);
}

void FlagParser::path(const std::string& flag, std::string& target, const std::string& help) {
  if (!state_->takes(flag)) return;
  const auto named = [](const std::string& text) {
    return text.empty() ? "the path is empty" : "";
  };
  state_->app.add_option(flag, target, help)
      ->check(CLI::Validator(named, ""))
      ->each(only_one(flag));
}

void FlagParser::choice(const std::string& flag, std::string& target,
                        const std::vector<std::string>& choices, const std::string& help) {
  if (state_->takes(flag))
    state_->app.add_option(flag, target, help)->check(CLI::IsMember(choices));
}

void FlagParser::require(const std::string& flag) {
  check([&option = state_->option(flag), flag] {
    if (option.count() == 0) throw Error(flag, " is missing: ", option.get_description());
  });
}

void FlagParser::check(std::function<void()> function) {
  state_->checks.push_back(std::move(function));
}

void FlagParser::add_missing(const std::function<void()>& add_defaults) {
  const bool before = std::exchange(state_->adds_missing, true);
  add_defaults();
  state_->adds_missing = before;
}

bool FlagParser::parse(int argc, const char* const* argv) {
  try {
    state_->app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    return false;
  } catch (const CLI::Error& error) {
    throw Error(error.what(), " (see --help)");
  }
  for (const auto& each : state_->checks) each();
  return true;
}

bool FlagParser::was_given(const std::string& flag) const {
  return state_->option(flag).count() > 0;
}

bool FlagParser::was_typed(const std::string& flag) const {
  return was_given(flag) && !state_->from_file.contains(&state_->option(flag));
}

std::string FlagParser::help() const { return state_->app.help(); }

}  // namespace tandem::train
