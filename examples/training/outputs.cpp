#include "training/outputs.h"

#include <unistd.h>

#include <filesystem>
#include <system_error>

#include "tandem/error.h"
#include "tandem/trace.h"

namespace training {
namespace {

namespace fs = std::filesystem;

struct Output {
  const char* flag;
  fs::path path;
};

bool is_same_place(const fs::path& one, const fs::path& other) {
  std::error_code ignored;
  const auto place = fs::weakly_canonical(fs::absolute(one), ignored);
  return fs::equivalent(one, other, ignored) ||
         (!place.empty() && place == fs::weakly_canonical(fs::absolute(other), ignored));
}

std::vector<Output> outputs_in_folders(const Flags& flags,
                                       const std::map<std::string, std::string>& exported) {
  std::vector<Output> outputs;
  if (!flags.out.empty()) {
    for (const char* name : {"metrics.jsonl", "timeline.json", "tensorboard"})
      outputs.push_back({"--out", fs::path(flags.out) / name});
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

void check_spares(const std::vector<Output>& outputs, const fs::path& input) {
  for (std::error_code absent; const auto& [flag, path] : outputs) {
    if (!fs::equivalent(path, input, absent)) continue;
    throw tandem::Error(flag, " would replace '", input.string(),
                        "', which the run reads and which would be lost; name another place");
  }
}

void check_writable(const std::string& trace) {
  std::error_code ignored;
  if (fs::is_directory(trace, ignored))
    throw tandem::Error("--trace '", trace, "' is a folder; name a file");
  auto folder = fs::absolute(trace).parent_path();
  while (!fs::exists(folder, ignored) && folder.has_relative_path()) folder = folder.parent_path();
  if (!fs::is_directory(folder, ignored) || access(folder.c_str(), W_OK) != 0) {
    throw tandem::Error("--trace '", trace, "' cannot be written, since '", folder.string(),
                        "' is no writable folder");
  }
}

void check_trace(const char* flag, const fs::path& path) try {
  tandem::Trace::check_path(path);
} catch (const tandem::Error& error) {
  throw tandem::Error(flag, ": ", error.what());
}

}  // namespace

void check_outputs(const Flags& flags, const std::vector<std::string>& inputs,
                   const std::map<std::string, std::string>& exported) {
  auto outputs = outputs_in_folders(flags, exported);
  if (!flags.trace.empty()) {
    for (const auto& [flag, path] : outputs) {
      if (!is_same_place(path, flags.trace)) continue;
      throw tandem::Error("--trace '", flags.trace, "' is also written for ", flag,
                          "; name another file");
    }
    check_writable(flags.trace);
    outputs.push_back({"--trace", flags.trace});
  }
  std::error_code absent;
  std::erase_if(outputs,
                [&](const Output& each) { return !fs::is_regular_file(each.path, absent); });
  for (const auto& input : inputs) {
    if (outputs.empty()) break;
    check_spares(outputs, input);
    // A model's folder is often made of links.
    for (const auto& entry : fs::directory_iterator(input, absent)) {
      if (entry.is_symlink(absent)) check_spares(outputs, entry.path());
    }
  }
  if (!flags.trace.empty()) check_trace("--trace", flags.trace);
  if (!flags.out.empty() && !flags.eval_only)
    check_trace("--out", fs::path(flags.out) / "timeline.json");
}

}  // namespace training
