#include "train/saved_run.h"

#include <algorithm>

#include "checkpoint/folder.h"
#include "checkpoint/manifest.h"
#include "checkpoint/stored.h"
#include "io/file.h"
#include "io/json.h"
#include "io/safetensors.h"
#include "io/text.h"

namespace tandem::detail {
namespace {

// Null if it is not there. A damaged checkpoint is for the resume to report.
Json saved_value(const std::string& out, const char* file, const char* pointer) try {
  if (out.empty()) return {};
  const auto newest = find_checkpoints(out + "/checkpoints").front();
  const auto json = parse_json(read_file(newest / file, Manifest::kLargest >> 20));
  const Json::json_pointer place(pointer);
  return json.contains(place) ? json[place] : Json();
} catch (const Error&) {
  return {};
}

// Like a resume, it passes over checkpoints that `ask` finds damaged.
template <typename Ask>
std::string ask_newest(const std::string& out, const Ask& ask) try {
  if (out.empty()) return "";
  for (const auto& path : find_checkpoints(out + "/checkpoints")) try {
      StoredCheckpoint stored(path);
      return ask(stored);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    }
  return "";
} catch (const Error&) {
  return "";
}

std::string text_or_empty(const Texts& texts, const std::string& name) {
  return texts.contains(name) ? texts.at(name) : "";
}

}  // namespace

std::string saved_setting(const std::string& out, const std::string& name) {
  return ask_newest(out, [&](StoredCheckpoint& stored) {
    return text_or_empty(stored.manifest().settings, name);
  });
}

std::string saved_kind(const std::string& out, const std::string& entry) {
  return ask_newest(out, [&](StoredCheckpoint& stored) {
    return text_or_empty(stored.manifest().entries, entry);
  });
}

std::string saved_text(const std::string& out, const std::string& entry) {
  return ask_newest(out, [&](StoredCheckpoint& stored) {
    const auto& tensor = stored.part(entry + "/value", 0);
    std::string text(tensor.bytes(), '\0');
    tensor.read(0, tensor.count(), text.data());
    return text;
  });
}

std::optional<std::int64_t> saved_global_batch(const std::string& out) {
  const auto saved = saved_value(out, Manifest::kName, "/values/loader~1order~1global batch");
  if (!saved.is_string()) return std::nullopt;
  return to_number<std::int64_t>(saved.get_ref<const std::string&>());
}

void check_saved_classes(const std::string& out, const std::vector<std::string>& classes) {
  const auto saved = saved_value(out, "files/classifier.json", "/classes");
  // As they would be saved: a folder's name need not be UTF-8.
  const auto given = parse_json(dump_json(Json(classes)));
  if (!saved.is_array() || saved == given) return;
  const auto [theirs, ours] = std::mismatch(saved.begin(), saved.end(), given.begin(), given.end());
  throw Error("label ", theirs - saved.begin(), " is ",
              theirs == saved.end() ? "unknown" : dump_json(*theirs), " in the checkpoint but ",
              ours == given.end() ? "unknown" : dump_json(*ours),
              " in --data; give both the same classes, or pass --allow-changes");
}

void check_saved_part(const std::string& out, const std::string& whole, const std::string& part) {
  const auto saved = saved_value(out, Manifest::kName, "/values/loader~1order~1data set");
  if (!saved.is_string()) return;
  const auto& text = saved.get_ref<const std::string&>();
  if (text.find(whole) == std::string::npos || text.ends_with(part)) return;
  throw Error(
      "the checkpoint was trained on images that would now be set aside for validation; give "
      "--val-data, or the --val-fraction that it was trained with");
}

}  // namespace tandem::detail
