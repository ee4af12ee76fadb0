#include "train/metrics_file.h"

#include <fstream>
#include <variant>

#include "io/json.h"
#include "io/output_file.h"
#include "io/text.h"
#include "tandem/disk_call.h"

namespace tandem::detail {
namespace {

namespace fs = std::filesystem;

std::string with_metrics(OrderedJson line, const train::Metrics& metrics) {
  for (const auto& [key, value] : metrics)
    line[key] = std::visit([](auto each) { return OrderedJson(each); }, value);
  return dump_json(line);
}

/// The lines of a file around that of a step. One that a crash cut short is left out.
struct LinesAround {
  LinesAround(const fs::path& path, std::int64_t step) {
    const DiskCall call("read", path);
    std::ifstream file(path);
    if (!file && fs::exists(path)) throw Error("--out: cannot read '", path.string(), "'");
    for (std::string text; std::getline(file, text);) {
      const Json line = parse_json_or_null(text);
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

std::string metrics_line(std::int64_t step, const train::Metrics& metrics) {
  return with_metrics({{"step", step}}, metrics);
}

fs::path MetricsFile::rewind(std::int64_t step, bool keep_copy) const {
  fs::path earlier;
  if ((step == 0 || keep_copy) && fs::is_regular_file(path_) && fs::file_size(path_) > 0) {
    for (int i = 1; earlier.empty() || fs::exists(earlier); ++i)
      earlier = path_.parent_path() / concat("metrics.", i, ".jsonl");
  }
  if (step > 0) {
    if (!earlier.empty()) fs::copy_file(path_, earlier);
    replace_file(path_, LinesAround(path_, step + 1).before);
  } else {
    if (!earlier.empty()) rename_durably(path_, earlier);
    append_file(path_, "");  // so that a file that cannot be written fails before the first step
  }
  return earlier;
}

void MetricsFile::add(std::int64_t step, const train::Metrics& metrics) const {
  append_file(path_, metrics_line(step, metrics) + "\n");
}

void MetricsFile::amend(std::int64_t step, const train::Metrics& metrics) const {
  const LinesAround lines(path_, step);
  const auto line = lines.at.empty() ? metrics_line(step, metrics)
                                     : with_metrics(parse_ordered_json(lines.at), metrics);
  replace_file(path_, lines.before + line + "\n" + lines.after);
}

void MetricsFile::sync() const { sync_file(path_); }

}  // namespace tandem::detail
