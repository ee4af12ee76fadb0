#include "training/metrics_file.h"

#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <fstream>
#include <nlohmann/json.hpp>
#include <system_error>

#include "tandem/disk_call.h"
#include "tandem/error.h"
#include "training/text.h"

namespace training {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

std::string with(Json line, const Metrics& metrics) {
  for (const auto& [key, value] : metrics)
    line[key] = std::visit([](auto each) { return Json(each); }, value);
  return line.dump();
}

void put(const fs::path& path, const char* mode, const std::string& text, bool durably) {
  const tandem::DiskCall call("write", path);
  std::FILE* file = std::fopen(path.c_str(), mode);
  bool written = file != nullptr && std::fwrite(text.data(), 1, text.size(), file) == text.size() &&
                 std::fflush(file) == 0 && (!durably || fsync(fileno(file)) == 0);
  if (file != nullptr && std::fclose(file) != 0) written = false;
  if (!written)
    throw tandem::Error("--out: cannot write '", path.string(),
                        "': ", std::generic_category().message(errno));
}

void replace(const fs::path& path, const std::string& text) {
  const tandem::DiskCall call("write", path);
  const auto draft = path.string() + ".draft";
  put(draft, "w", text, true);
  fs::rename(draft, path);
}

/// The lines of a file around that of a step. One that a crash cut short is left out.
struct Lines {
  Lines(const fs::path& path, std::int64_t step) {
    const tandem::DiskCall call("read", path);
    std::ifstream file(path);
    if (!file && fs::exists(path)) throw tandem::Error("--out: cannot read '", path.string(), "'");
    for (std::string text; std::getline(file, text);) {
      const Json line = Json::parse(text, nullptr, false);
      if (!line.is_object() || !line.contains("step")) continue;
      if (line["step"] == step) {
        at = text;
      } else {
        (line["step"] < step ? before : after) += text + "\n";
      }
    }
  }

  std::string before;
  std::string at;
  std::string after;
};

}  // namespace

std::string metrics_line(std::int64_t step, const Metrics& metrics) {
  return with({{"step", step}}, metrics);
}

fs::path MetricsFile::rewind(std::int64_t step, bool keep_copy) const {
  fs::path earlier;
  if ((step == 0 || keep_copy) && fs::is_regular_file(path_) && fs::file_size(path_) > 0) {
    for (int i = 1; earlier.empty() || fs::exists(earlier); ++i)
      earlier = path_.parent_path() / concat("metrics.", i, ".jsonl");
  }
  if (step > 0) {
    if (!earlier.empty()) fs::copy_file(path_, earlier);
    replace(path_, Lines(path_, step + 1).before);
  } else if (!earlier.empty()) {
    fs::rename(path_, earlier);
  }
  sync();
  return earlier;
}

void MetricsFile::add(std::int64_t step, const Metrics& metrics) const {
  put(path_, "a", metrics_line(step, metrics) + "\n", false);
}

void MetricsFile::amend(std::int64_t step, const Metrics& metrics) const {
  const Lines lines(path_, step);
  const auto line =
      lines.at.empty() ? metrics_line(step, metrics) : with(Json::parse(lines.at), metrics);
  replace(path_, lines.before + line + "\n" + lines.after);
}

void MetricsFile::sync() const { put(path_, "a", "", true); }

}  // namespace training
