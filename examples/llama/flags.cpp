#include "flags.h"

#include <dlfcn.h>
#include <link.h>

#include <filesystem>

#include "model_source.h"
#include "training/text.h"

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

}  // namespace

std::optional<Flags> parse_flags(int argc, const char* const* argv) {
  Flags flags;
  training::FlagParser parser(
      "tandem-lm", "Trains a Llama, Mistral or Qwen2, sharded over the ranks of an MPI job.");
  parser.path("--model", flags.model,
              "A preset (" + preset_names() +
                  "), a config.json, or a folder with that and model.safetensors");
  parser.path(
      "--data", flags.data,
      "Text, tokens, or what launch/tokenize wrote: a file, folder, pattern or URL (default: "
      "libtorch's headers)");
  parser.choice("--token-dtype", flags.token_dtype, {"auto", "u16", "u32"},
                "Of tokens in files that have no header");
  parser.add(
      "--cache-size",
      [&](const std::string& text) {
        flags.cache_size = training::parse_size("--cache-size", text);
      },
      "SIZE", "Of a host's cache for data from a URL", "8GiB");
  parser.toggle("--allow-missing-shards", flags.allow_missing_shards,
                "Take a numbered series of shards although it lacks some");
  parser.path("--val-data", flags.val_data,
              "Data to validate on; of a folder, the held-out files if it has any");
  parser.number("--val-fraction", flags.val_fraction, 0.0, 0.99,
                "Without --val-data or validation shards, the end of --data to validate on; 0 for "
                "no validation");
  parser.count("--eval-batches", flags.eval_batches, 0,
               "Global batches in a validation; 0 for all");
  std::optional<std::int64_t> seq_len;
  parser.count("--seq-len", seq_len, 1,
               training::concat("Tokens in a sequence; longer conversations are cut (default: ",
                                flags.seq_len, ", which refuses them)"));
  parser.count(
      "--global-batch", flags.global_batch, 1,
      "Sequences in a step, over all ranks (default: 24, rounded up to a multiple of the ranks)");
  parser.choice("--accumulate-by", flags.accumulate_by, {"batch", "layer"},
                "layer runs all micro-batches through a layer before the next: less traffic, more "
                "activations");
  parser.toggle("--plain-layers", flags.plain_layers,
                "Use libtorch's own operations in place of the fused ones");
  parser.count("--steps", flags.steps, 1, "The step to end at");
  parser.real("--lr", flags.lr, "The peak learning rate (default: 0.4 / width, at most 0.003)");
  training::add_flags(parser, flags);
  if (!parser.parse(argc, argv)) return std::nullopt;
  flags.seq_len = seq_len.value_or(flags.seq_len);
  flags.seq_len_given = seq_len.has_value();
  if (std::error_code absent; std::filesystem::equivalent(flags.model, flags.export_to, absent))
    throw Error("--export is the folder of --model, whose weights would be lost; use another");
  if (flags.data.empty())
    flags.data = flags.eval_only && !flags.val_data.empty() ? flags.val_data : libtorch_headers();
  return flags;
}

}  // namespace llama
