#include "checkpoint/weight_files.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <iomanip>
#include <set>
#include <utility>

#include "checkpoint/folder.h"
#include "io/json.h"

namespace tandem::detail {
namespace {

namespace fs = std::filesystem;

constexpr const char* kExportDraft = ".tandem-draft";
// Lists what the export in a folder consists of. Nothing else there is ever replaced or deleted.
constexpr const char* kExportRecord = ".tandem-export";

using Names = std::set<std::string>;

Names recorded_in(const fs::path& folder) {
  if (!fs::exists(folder / kExportRecord)) return {};
  const auto json = parse_json_or_null(read_file(folder / kExportRecord, 16));
  Names names;
  for (const auto& name : json.is_array() ? json : Json::array())
    check_file_name(*names.insert(name.get<std::string>()).first);
  return names;
}

bool is_name_of_weights(const std::string& name) {
  return std::ranges::any_of(
      std::array{kSingleFile, kIndexFile, "model-*-of-*.safetensors", "pytorch_model*.bin"},
      [&](const char* pattern) { return fnmatch(pattern, name.c_str(), 0) == 0; });
}

// transformers loads the weights in the dtype that its configuration names.
std::string with_dtype(const std::string& config, const std::string& dtype) {
  if (!parse_json_or_null(config).contains("model_type")) return config;
  auto json = parse_ordered_json(config);
  json["dtype"] = json["torch_dtype"] = dtype;
  return dump_json(json, 2) + "\n";
}

}  // namespace

void WeightFiles::check_folder(const fs::path& folder, const Texts& attached,
                               const std::string& file_name) {
  if (!file_name.empty()) check_file_name(file_name);
  for (const auto& [name, content] : attached) check_file_name(name);
  check_outside_checkpoints(folder);
  make_folder(folder);
  const auto ours = recorded_in(folder);
  for (const auto& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (!is_name_of_weights(name) && !attached.contains(name) && name != file_name) continue;
    // Another program may since have saved under the same name.
    if (ours.contains(name) && (!name.ends_with(".safetensors") || has_our_header(entry))) continue;
    throw Error("'", folder.string(), "' holds ", name,
                ", which is from no earlier export and would be lost; use another folder");
  }
  remove_tree(folder / kExportDraft);
  make_folder(folder / kExportDraft);
  fs::remove(folder / kExportDraft);
}

WeightFiles::WeightFiles(fs::path folder, const std::vector<TensorSpec>& tensors,
                         std::int64_t file_bytes, Texts attached, const std::string& file_name)
    : folder_(std::move(folder)),
      draft_(folder_ / kExportDraft),
      attached_(std::move(attached)),
      files_(1) {
  for (const auto& tensor : tensors) {
    if (file_name.empty() && files_.back().bytes > 0 &&
        files_.back().bytes + tensor.bytes() > file_bytes)
      files_.emplace_back();
    files_.back().tensors.push_back(tensor);
    files_.back().bytes += tensor.bytes();
  }
  for (std::size_t i = 0; i < files_.size(); ++i) {
    files_[i].name = files_.size() == 1
                         ? kSingleFile
                         : concat("model-", std::setfill('0'), std::setw(5), i + 1, "-of-",
                                  std::setw(5), files_.size(), ".safetensors");
  }
  if (!file_name.empty()) files_.front().name = file_name;
  check_folder(folder_, attached_, file_name);
  make_folder(draft_);
}

WeightFiles::~WeightFiles() {
  std::error_code ignored;
  fs::remove_all(draft_, ignored);
}

void WeightFiles::open_next() {
  if (output_) output_->finish();
  const auto& file = files_.at(opened_++);
  output_.emplace(draft_ / file.name).append(safetensors_header(file.tensors));
  room_ = file.bytes;
}

void WeightFiles::append(std::string_view bytes) {
  while (!bytes.empty()) {
    if (room_ == 0) open_next();
    const auto piece = bytes.substr(0, room_);
    output_.value().append(piece);  // NOLINT(bugprone-unchecked-optional-access)
    room_ -= std::ssize(piece);
    bytes.remove_prefix(piece.size());
  }
}

std::string WeightFiles::index() const {
  std::int64_t total = 0;
  Texts places;
  for (const auto& file : files_) {
    total += file.bytes;
    for (const auto& tensor : file.tensors) places[tensor.name] = file.name;
  }
  return dump_json(Json{{"metadata", {{"total_size", total}}}, {"weight_map", places}}, 2) + "\n";
}

void WeightFiles::commit(const std::string& dtype) {
  while (opened_ < files_.size()) open_next();
  if (output_) output_->finish();
  std::vector<std::string> names;
  for (const auto& [name, content] : attached_)
    write_file(draft_ / names.emplace_back(name),
               name == "config.json" ? with_dtype(content, dtype) : content);
  for (const auto& file : files_) names.push_back(file.name);
  if (files_.size() > 1) write_file(draft_ / names.emplace_back(kIndexFile), index());

  const auto record = [&](const Json& list) {
    write_file(draft_ / kExportRecord, list.dump());
    rename_durably(draft_ / kExportRecord, folder_ / kExportRecord);
  };
  auto both = recorded_in(folder_);
  both.insert(names.begin(), names.end());
  record(both);
  // Readers start from the single file or the index. That goes first and comes back last, so that a
  // crash in between leaves no mixture of two exports that would load.
  for (const auto* name : {kSingleFile, kIndexFile}) fs::remove(folder_ / name);
  for (const auto& name : both) fs::remove(folder_ / name);
  for (const auto& name : names) rename_durably(draft_ / name, folder_ / name);
  record(names);
}

}  // namespace tandem::detail
