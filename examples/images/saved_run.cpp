#include "saved_run.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <system_error>

#include "tandem/error.h"

namespace images {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

// Null if it is not there. A damaged checkpoint is for the resume to report.
Json saved_value(const std::string& out, const char* file, const char* pointer) {
  if (out.empty()) return {};
  fs::path newest;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(fs::path(out) / "checkpoints", ignored)) {
    const auto name = entry.path().filename().string();
    if (name.starts_with("step-") &&
        name.find_first_not_of("0123456789.", 5) == std::string::npos) {
      newest = std::max(newest, entry.path());
    }
  }
  if (newest.empty()) return {};
  const auto json = Json::parse(std::ifstream(newest / file), nullptr, false);
  const Json::json_pointer place(pointer);
  return json.contains(place) ? json[place] : Json();
}

}  // namespace

void check_saved_classes(const std::string& out, const std::vector<std::string>& classes) {
  const auto saved = saved_value(out, "files/classifier.json", "/classes");
  // As they would be saved: a folder's name need not be UTF-8.
  const auto given =
      Json::parse(Json(classes).dump(-1, ' ', false, Json::error_handler_t::replace));
  if (!saved.is_array() || saved == given) return;
  const auto [theirs, ours] = std::mismatch(saved.begin(), saved.end(), given.begin(), given.end());
  throw tandem::Error("label ", theirs - saved.begin(), " is ",
                      theirs == saved.end() ? "unknown" : theirs->dump(), " in the checkpoint but ",
                      ours == given.end() ? "unknown" : ours->dump(),
                      " in --data; give both the same classes, or pass --allow-changes");
}

void check_saved_part(const std::string& out, const std::string& whole, const std::string& part) {
  const auto saved = saved_value(out, "manifest.json", "/values/loader~1order~1data set");
  if (!saved.is_string()) return;
  const auto& text = saved.get_ref<const std::string&>();
  if (text.find(whole) == std::string::npos || text.ends_with(part)) return;
  throw tandem::Error(
      "the checkpoint was trained on images that would now be set aside for validation; give "
      "--val-data, or the --val-fraction that it was trained with");
}

}  // namespace images
