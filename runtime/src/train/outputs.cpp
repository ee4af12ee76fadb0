#include <unistd.h>

#include <filesystem>
#include <system_error>

#include "tandem/models/adapter.h"
#include "tandem/planning.h"
#include "tandem/trace.h"
#include "tandem/train/setup.h"
#include "tandem/weights.h"
#include "world_state.h"

namespace tandem::train {
namespace {

namespace fs = std::filesystem;

struct RunOutput {
  const char* flag;
  fs::path path;
};

bool is_same_place(const fs::path& one, const fs::path& other) {
  std::error_code ignored;
  const auto place = fs::weakly_canonical(fs::absolute(one), ignored);
  return fs::equivalent(one, other, ignored) ||
         (!place.empty() && place == fs::weakly_canonical(fs::absolute(other), ignored));
}

std::vector<RunOutput> outputs_in_folders(const Flags& flags,
                                          const std::map<std::string, std::string>& exported) {
  std::vector<RunOutput> outputs;
  if (!flags.out.empty()) {
    for (const char* name : {"metrics.jsonl", "timeline.json", "tensorboard"})
      outputs.push_back({"--out", fs::path(flags.out) / name});
  }
  if (const fs::path folder = flags.export_adapter; !folder.empty()) {
    for (const auto& [name, content] : exported)
      outputs.push_back({"--export-adapter", folder / name});
    for (const char* name : {"adapter_config.json", "adapter_model.safetensors"})
      outputs.push_back({"--export-adapter", folder / name});
  }
  if (flags.export_to.empty()) return outputs;
  const fs::path folder = flags.export_to;
  for (const auto& [name, content] : exported) outputs.push_back({"--export", folder / name});
  for (const char* name : {"model.safetensors", "model.safetensors.index.json"})
    outputs.push_back({"--export", folder / name});
  for (std::error_code absent; const auto& entry : fs::directory_iterator(folder, absent)) {
    const std::string name = entry.path().filename();
    if (name.starts_with("model-0") && name.ends_with(".safetensors"))
      outputs.push_back({"--export", entry.path()});
  }
  return outputs;
}

void check_input_survives(const std::vector<RunOutput>& outputs, const fs::path& input) {
  for (std::error_code absent; const auto& [flag, path] : outputs) {
    if (!fs::equivalent(path, input, absent)) continue;
    throw Error(flag, " would replace '", input.string(),
                "', which the run reads and which would be lost; name another place");
  }
}

void check_can_create(const char* flag, const std::string& path) {
  std::error_code ignored;
  if (fs::is_directory(path, ignored)) throw Error(flag, " '", path, "' is a folder; name a file");
  auto folder = fs::absolute(path).parent_path();
  while (!fs::exists(folder, ignored) && folder.has_relative_path()) folder = folder.parent_path();
  if (!fs::is_directory(folder, ignored) || access(folder.c_str(), W_OK) != 0) {
    throw Error(flag, " '", path, "' cannot be written, since '", folder.string(),
                "' is no writable folder");
  }
}

void add_named_file(std::vector<RunOutput>& outputs, const char* flag, const std::string& path) {
  if (path.empty()) return;
  for (const auto& other : outputs) {
    if (!is_same_place(other.path, path)) continue;
    throw Error(flag, " '", path, "' is also written for ", other.flag, "; name another file");
  }
  check_can_create(flag, path);
  outputs.push_back({flag, path});
}

void check_earlier_file(const char* flag, const fs::path& path,
                        void (*check)(const fs::path&)) try {
  check(path);
} catch (const Error& error) {
  throw Error(flag, ": ", error.what());
}

// An export replaces the earlier one in its folder, and transformers would add an adapter that it
// finds there to the weights that hold it already.
void check_exports_are_apart(const Flags& flags) {
  if (flags.export_to.empty()) return;
  if (!flags.export_adapter.empty() && is_same_place(flags.export_to, flags.export_adapter))
    throw Error("--export and --export-adapter are one folder; give each its own");
  if (std::error_code absent; fs::exists(fs::path(flags.export_to) / "adapter_config.json", absent))
    throw Error("--export '", flags.export_to, "' holds an adapter; use another folder");
}

void check_output_files(const Flags& flags, const std::vector<std::string>& inputs,
                        const std::map<std::string, std::string>& exported) {
  check_exports_are_apart(flags);
  auto outputs = outputs_in_folders(flags, exported);
  add_named_file(outputs, "--trace", flags.trace);
  add_named_file(outputs, "--profile", flags.profile);
  std::error_code absent;
  std::erase_if(outputs,
                [&](const RunOutput& each) { return !fs::is_regular_file(each.path, absent); });
  for (const auto& input : inputs) {
    if (outputs.empty()) break;
    check_input_survives(outputs, input);
    // A model's folder is often made of links.
    for (const auto& entry : fs::directory_iterator(input, absent)) {
      if (entry.is_symlink(absent)) check_input_survives(outputs, entry.path());
    }
  }
  if (!flags.trace.empty()) check_earlier_file("--trace", flags.trace, Trace::check_path);
  if (!flags.profile.empty())
    check_earlier_file("--profile", flags.profile, StepProfile::check_path);
  if (!flags.out.empty() && !flags.eval_only)
    check_earlier_file("--out", fs::path(flags.out) / "timeline.json", Trace::check_path);
}

}  // namespace

void check_outputs(World& world, const Flags& flags, const std::vector<std::string>& inputs,
                   const std::map<std::string, std::string>& exported) {
  if (!flags.export_to.empty()) prepare_export(world, flags.export_to, {.files = exported});
  if (!flags.export_adapter.empty())
    models::prepare_adapter_export(world, flags.export_adapter, {.files = exported});
  const auto problem = world.state()->host().first_failure("check_outputs", [&] {
    if (world.rank() == 0) check_output_files(flags, inputs, exported);
  });
  if (!problem.empty()) throw Error(problem);
}

}  // namespace tandem::train
