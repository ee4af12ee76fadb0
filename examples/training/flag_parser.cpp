#include "training/flag_parser.h"

#include <mpi.h>

#include <CLI/CLI.hpp>
#include <cmath>
#include <iostream>

#include "training/toml_settings.h"

namespace training {
namespace {

// A later number overrides an earlier one, but who gives two paths means both.
std::function<void(std::string)> only_one(const std::string& flag) {
  return [flag, first = std::make_shared<std::string>()](const std::string& text) {
    if (first->empty()) *first = text;
    if (*first == text) return;
    throw tandem::Error(
        flag, " is given twice, and only the last would count; give it once",
        flag.ends_with("data") ? ", with a folder or a pattern such as 'a.bin::b.bin'" : "");
  };
}

}  // namespace

std::int64_t parse_size(const std::string& flag, const std::string& text) {
  double value = 0;
  const char* end = text.data() + text.size();
  std::string unit(std::from_chars(text.data(), end, value).ptr, end);
  std::erase(unit, ' ');
  unit = CLI::detail::to_lower(unit);
  bool is_known = unit.empty() || unit == "b";
  const std::string prefixes = "kmgt";
  if (const auto power = prefixes.find(unit[0]); power != std::string::npos) {
    const auto rest = unit.substr(1);
    is_known = rest.empty() || rest == "ib" || rest == "b";
    value *= std::pow(rest == "b" ? 1000 : 1024, power + 1);
  }
  if (is_known && value >= 1 && value <= 1e18) return std::llround(value);
  throw tandem::Error(flag, " is '", text, "'; use a size such as 500MB or 70GiB");
}

FlagParser::FlagParser(const std::string& program, const std::string& description)
    : app_(std::make_unique<CLI::App>(description, program)) {
  app_->option_defaults()->always_capture_default()->multi_option_policy(
      CLI::MultiOptionPolicy::TakeLast);
}

FlagParser::~FlagParser() = default;

void FlagParser::add(const std::string& flag, const Store& store, const std::string& kind,
                     const std::string& help, const std::string& shown_default) {
  app_->add_option_function<std::string>(flag, store, help)
      ->type_name(kind)
      ->default_str(shown_default);
}

void FlagParser::toggle(const std::string& flag, bool& target, const std::string& help) {
  app_->add_flag(flag, target, help);
}

void FlagParser::toggle(const std::string& flag, const std::function<void()>& turn_on,
                        const std::string& help) {
  app_->add_flag_callback(flag, turn_on, help);
}

void FlagParser::path(const std::string& flag, std::string& target, const std::string& help) {
  const auto named = [](const std::string& text) {
    return text.empty() ? "the path is empty" : "";
  };
  app_->add_option(flag, target, help)->check(CLI::Validator(named, ""))->each(only_one(flag));
}

void FlagParser::choice(const std::string& flag, std::string& target,
                        const std::vector<std::string>& choices, const std::string& help) {
  app_->add_option(flag, target, help)->check(CLI::IsMember(choices));
}

bool FlagParser::parse(int argc, const char* const* argv) {
  app_->set_config("--config", "", "A TOML file with these settings; flags override it")
      ->each(only_one("--config"));
  app_->config_formatter(std::make_shared<TomlSettings>(*app_));
  try {
    app_->parse(argc, argv);
    return true;
  } catch (const CLI::CallForHelp&) {
    int started = 0;
    int rank = -1;
    MPI_Initialized(&started);
    if (started != 0) MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == 0) std::cout << app_->help();
    return false;
  } catch (const CLI::Error& error) {
    throw tandem::Error(error.what(), " (see --help)");
  }
}

}  // namespace training
