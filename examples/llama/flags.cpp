#include "flags.h"

#include <dlfcn.h>
#include <link.h>

#include <CLI/CLI.hpp>
#include <charconv>
#include <cmath>
#include <filesystem>
#include <iostream>
#include <limits>

#include "config.h"
#include "toml_settings.h"

namespace llama {
namespace {

using tandem::Error;

// Text that is wherever the program runs: the headers beside the loaded libtorch.
std::string libtorch_headers() {
  link_map* library = nullptr;
  if (void* handle = dlopen("libc10.so", RTLD_LAZY | RTLD_NOLOAD)) {
    dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&library));
    dlclose(handle);
  }
  if (library != nullptr) {
    const auto folder = std::filesystem::path(library->l_name).parent_path() / "../include/torch";
    if (std::filesystem::is_directory(folder)) return std::filesystem::canonical(folder);
  }
  throw Error("libtorch's headers, the default text, are not installed here; pass --data");
}

// CLI11's own conversions would read 010 as 8, and let NaN through a range.
template <typename Number>
Number parse_number(const std::string& flag, const std::string& text, Number least, Number most) {
  Number value{};
  const char* end = text.data() + text.size();
  const auto result = std::from_chars(text.data(), end, value);
  if (result.ec == std::errc() && result.ptr == end && value >= least && value <= most)
    return value;
  throw Error(flag, " is '", text, "'; use a ", std::is_integral_v<Number> ? "whole " : "",
              "number from ", least, " to ", most);
}

template <typename Target, typename Number>
CLI::Option* add_number(CLI::App& app, const std::string& flag, Target& target, Number least,
                        Number most, const std::string& help) {
  const auto store = [=, &target](const std::string& text) {
    target = Target(parse_number(flag, text, least, most));
  };
  auto* option = app.add_option_function<std::string>(flag, store, help);
  if constexpr (std::is_arithmetic_v<Target>) option->default_str(tandem::detail::concat(target));
  return option->type_name(std::is_integral_v<Number> ? "N" : "X");
}

void add_options(CLI::App& app, Flags& flags) {
  const auto count = [&](const char* flag, auto& target, std::int64_t least, const char* help) {
    add_number(app, flag, target, least, std::int64_t{1'000'000'000}, help);
  };
  const auto real = [&](const char* flag, auto& target, const char* help) {
    add_number(app, flag, target, 0.0, 1e30, help);
  };
  const auto named = CLI::Validator(
      [](const std::string& path) { return path.empty() ? "the path is empty" : ""; }, "");

  app.add_option("--model", flags.model,
                 "A preset (" + preset_names() +
                     "), a config.json, or a folder with that and model.safetensors");
  app.add_option(
         "--data", flags.data,
         "A text file, a folder of them, or raw 16-bit tokens (default: libtorch's headers)")
      ->check(named);

  app.add_option("--val-data", flags.val_data, "Data to validate on")->check(named);
  add_number(app, "--val-fraction", flags.val_fraction, 0.0, 0.99,
             "Without --val-data, the end of --data to validate on; 0 for none");
  count("--eval-every", flags.eval_every, 0, "Steps between validations; 0 for one at the end");
  count("--eval-batches", flags.eval_batches, 0, "Global batches in a validation; 0 for all");
  count("--seq-len", flags.seq_len, 1, "Tokens in a sequence");
  count("--global-batch", flags.global_batch, 1,
        "Sequences in a step, over all ranks (default: 24, rounded up to a multiple of the ranks)");
  count("--micro-batch", flags.micro_batch, 0,
        "Sequences that a rank runs at once; 0 for its whole share");
  count("--steps", flags.steps, 1, "Updates to make");
  real("--lr", flags.lr, "The peak learning rate (default: 0.4 / width, at most 0.003)");
  real("--min-lr", flags.min_lr, "Where the cosine ends (default: a tenth of --lr)");
  app.add_option("--schedule", flags.schedule, "What follows the warm-up")
      ->check(CLI::IsMember({"cosine", "constant"}));
  count("--warmup", flags.warmup, 0, "Steps of linear warm-up (default: a twentieth of --steps)");
  real("--weight-decay", flags.weight_decay, "For matrices and embeddings");
  real("--clip", flags.clip, "The largest gradient norm; 0 for no clipping");
  add_number(app, "--seed", flags.seed, std::int64_t{0}, std::numeric_limits<std::int64_t>::max(),
             "For the weights and the order of the samples");
  app.add_flag("--no-shuffle", flags.no_shuffle, "Take the samples in order");
  app.add_option("--dtype", flags.dtype,
                 "Of forward and backward; auto is bf16 on a GPU that has it, else fp32")
      ->check(CLI::IsMember({"auto", "fp32", "bf16", "fp16"}));
  app.add_option_function<std::string>(
         "--recompute",
         [&](const std::string& text) {
           flags.recompute = text == "all"
                                 ? std::numeric_limits<std::int64_t>::max()
                                 : parse_number("--recompute (N or all)", text, 0, 1'000'000);
         },
         "Recompute the first N layers in backward, to save memory")
      ->type_name("N|all");
  add_number(app, "--threads", flags.world.threads, 0, 4096,
             "Of each rank; 0 for its share of the cores");
  app.add_option_function<std::string>(
         "--device",
         [&](const std::string& name) {
           using Kind = tandem::DeviceKind;
           if (name != "auto") flags.world.device = name == "cpu" ? Kind::kCpu : Kind::kCuda;
         },
         "auto takes the GPUs if there are any")
      ->check(CLI::IsMember({"auto", "cpu", "cuda"}));
  add_number(app, "--timeout", flags.world.timeout, 1.0, 1e9,
             "Seconds that a rank may wait for the others")
      ->default_str("600");
  app.add_option("--out", flags.out, "A folder for metrics.jsonl")->check(named);
}

}  // namespace

std::optional<Flags> parse_flags(int argc, const char* const* argv) {
  Flags flags;
  CLI::App app("Trains a Llama, sharded over the ranks of an MPI job.", "tandem-lm");
  app.option_defaults()->always_capture_default()->multi_option_policy(
      CLI::MultiOptionPolicy::TakeLast);
  add_options(app, flags);
  app.set_config("--config", "", "A TOML file with these settings; flags override it");
  app.config_formatter(std::make_shared<TomlSettings>(app));
  try {
    app.parse(argc, argv);
  } catch (const CLI::CallForHelp&) {
    int rank = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == 0) std::cout << app.help();
    return std::nullopt;
  } catch (const CLI::Error& error) {
    throw Error(error.what(), " (see --help)");
  }
  if (flags.data.empty()) flags.data = libtorch_headers();
  return flags;
}

}  // namespace llama
