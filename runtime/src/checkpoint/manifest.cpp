#include "checkpoint/manifest.h"

#include <algorithm>
#include <functional>
#include <iomanip>

#include "io/checksum.h"
#include "io/json.h"
#include "io/text.h"

namespace tandem::detail {
namespace {

constexpr std::int64_t kMostValues = 8'000'000;
constexpr std::int64_t kMostRanks = 1 << 20;

std::string first_line(std::string_view rest) {
  return R"({"checksum": ")" + Checksum().add(rest).digits() + "\",\n";
}

// A line for each member, which suits grep and diff.
std::string by_lines(const Json& object) {
  std::string text;
  for (const auto& [name, value] : object.items())
    text += (text.empty() ? "{\n  " : ",\n  ") + Json(name).dump() + ": " + value.dump();
  return text.empty() ? "{}" : text + "\n }";
}

const Json::object_t& object_at(const Json& json, const char* name) {
  return json.at(name).get_ref<const Json::object_t&>();
}

int rank_count_of(const Json& value) {
  if (count_of(value) > kMostRanks)
    throw Error(value.dump(), " is more than ", kMostRanks, " ranks");
  return value;
}

Manifest::Tensor tensor_of(const std::string& name, const Json& json) {
  Manifest::Tensor tensor{{name, json.at("dtype"), shape_of(json.at("shape"))},
                          json.value("per_rank", false)};
  tensor.bytes();
  if (tensor.per_rank) return tensor;
  for (const auto& range : json.at("ranges").get_ref<const Json::array_t&>())
    tensor.ranges.push_back(
        {rank_count_of(range.at(0)), count_of(range.at(1)), count_of(range.at(2))});
  return tensor;
}

// The keys of "frozen" and "adapters" are ENTRY/PARAMETER, and an entry's name has no slash.
std::string bases_text(const std::map<std::string, Manifest::Base>& bases) {
  if (bases.empty()) return "";
  Json all_frozen = Json::object();
  Json all_adapters = Json::object();
  for (const auto& [entry, base] : bases) {
    for (const auto& [name, frozen] : base.frozen) {
      auto& json = all_frozen[concat(entry, "/", name)] = {
          {"shape", frozen.shape},
          {"fingerprint", concat(std::hex, std::setfill('0'), std::setw(16), frozen.fingerprint)}};
      if (frozen.path.empty()) continue;
      json["path"] = parse_json(dump_json(Json(frozen.path)));  // it need not be UTF-8
      json["name"] = frozen.name;
    }
    for (const auto& [name, adapter] : base.adapters) {
      all_adapters[concat(entry, "/", name)] = {
          {"a", adapter.a}, {"b", adapter.b}, {"scale", adapter.scale}};
    }
  }
  return concat(",\n \"frozen\": ", by_lines(all_frozen),
                ",\n \"adapters\": ", by_lines(all_adapters));
}

std::map<std::string, Manifest::Base> bases_of(const Json& json) {
  std::map<std::string, Manifest::Base> bases;
  if (!json.contains("frozen")) return bases;
  const auto entry_of = [](const std::string& key) { return key.substr(0, key.find('/')); };
  const auto name_of = [](const std::string& key) { return key.substr(key.find('/') + 1); };
  for (const auto& [key, frozen] : object_at(json, "frozen")) {
    const auto fingerprint =
        to_number<std::uint64_t>(frozen.at("fingerprint").get<std::string>(), 16);
    if (!fingerprint) throw Error("the fingerprint of '", key, "' is not a number");
    bases[entry_of(key)].frozen[name_of(key)] = {shape_of(frozen.at("shape")), *fingerprint,
                                                 frozen.value("path", ""),
                                                 frozen.value("name", "")};
  }
  for (const auto& [key, adapter] : object_at(json, "adapters")) {
    bases[entry_of(key)].adapters[name_of(key)] = {adapter.at("a").get<std::string>(),
                                                   adapter.at("b").get<std::string>(),
                                                   adapter.at("scale").get<double>()};
  }
  return bases;
}

}  // namespace

void check_file_name(const std::string& name) {
  if (name.empty() || name == "." || name == ".." ||
      name.find_first_of(std::string_view("/\0", 2)) != std::string::npos) {
    throw Error("'", name, "' is not a plain file name");
  }
}

std::string Manifest::part_name(int rank) {
  return concat("rank-", std::setfill('0'), std::setw(5), rank, ".safetensors");
}

const Manifest::Base& Manifest::base_of(const std::string& entry) const {
  static const Base kNoBase;
  const auto found = bases.find(entry);
  return found != bases.end() ? found->second : kNoBase;
}

std::string Manifest::text() const {
  Json all_files = Json::object();
  for (const auto& [name, file] : files)
    all_files[name] = {{"bytes", file.bytes}, {"xxh3", file.checksum}};
  Json all_tensors = Json::object();
  for (const auto& [name, tensor] : tensors) {
    auto& json = all_tensors[name] = {{"dtype", tensor.dtype}, {"shape", tensor.shape}};
    if (tensor.per_rank) {
      json["per_rank"] = true;
      continue;
    }
    auto& ranges = json["ranges"] = Json::array();
    for (const auto& range : tensor.ranges) ranges.push_back({range.rank, range.begin, range.end});
  }
  const auto rest = concat(
      " \"version\": ", version, ",\n \"step\": ", step, ",\n \"ranks\": ", ranks,
      ",\n \"entries\": ", by_lines(entries), ",\n \"settings\": ", by_lines(settings),
      keep ? concat(",\n \"keep\": ", *keep) : "", best ? concat(",\n \"best\": ", *best) : "",
      ",\n \"engines\": ", by_lines(engines), bases_text(bases),
      ",\n \"files\": ", by_lines(all_files), ",\n \"values\": ", by_lines(values),
      ",\n \"tensors\": ", by_lines(all_tensors), "\n}\n");
  return first_line(rest) + rest;
}

Manifest Manifest::parse(std::string_view text) {
  if (std::ssize(text) > kLargest) throw Error("it is over ", kLargest >> 20, " MiB long");
  const auto rest = text.substr(text.find('\n') + 1);
  if (!text.starts_with(first_line(rest))) throw Error("its checksum does not match");
  const Json json = parse_object(text, kMostValues);
  const auto version = count_of(json.at("version"));
  if (version > kVersion) {
    throw NewerFormat("it has format ", version, ", and this Tandem reads up to ", kVersion,
                      "; use a later release");
  }
  Manifest manifest{.version = version,
                    .step = count_of(json.at("step")),
                    .ranks = rank_count_of(json.at("ranks")),
                    .entries = json.at("entries"),
                    .settings = json.at("settings"),
                    .values = json.at("values")};
  if (json.contains("keep")) manifest.keep = count_of(json.at("keep"));
  if (json.contains("best")) manifest.best = count_of(json.at("best"));
  manifest.bases = bases_of(json);
  if (json.contains("engines")) json.at("engines").get_to(manifest.engines);
  for (const auto& [name, tensor] : object_at(json, "tensors"))
    manifest.tensors.emplace(name, tensor_of(name, tensor));
  for (const auto& [name, file] : object_at(json, "files")) {
    check_file_name(name.substr(name.starts_with(kAttached) ? kAttached.size() : 0));
    manifest.files.emplace(name, File{count_of(file.at("bytes")), file.at("xxh3")});
  }
  return manifest;
}

void Manifest::merge(const Manifest& part) {
  files.insert(part.files.begin(), part.files.end());
  for (const auto& [name, theirs] : part.tensors) {
    const auto [place, is_new] = tensors.emplace(name, theirs);
    auto& ours = place->second;
    if (is_new || (ours.per_rank && theirs.per_rank)) continue;
    if (ours.per_rank || theirs.per_rank || ours.dtype != theirs.dtype ||
        ours.shape != theirs.shape)
      throw Error("the ranks differ in the dtype or shape of '", name, "'");
    for (const auto& range : theirs.ranges) {
      if (!ours.ranges.empty() && range.begin < ours.ranges.back().begin) version = kVersion;
      ours.ranges.push_back(range);
    }
  }
}

void Manifest::check_complete() const {
  if (ranks < 1) throw Error("it has no ranks");
  for (int rank = 0; rank < ranks; ++rank) {
    if (!files.contains(part_name(rank))) throw Error("it does not list ", part_name(rank));
  }
  for (const auto& [name, tensor] : tensors) {
    auto ranges = tensor.ranges;
    if (std::ranges::adjacent_find(ranges, std::greater_equal(), &Range::rank) != ranges.end())
      throw Error("the ranges of '", name, "' overlap, or are not in the order of their ranks");
    if (version >= kVersion) std::ranges::sort(ranges, {}, &Range::begin);
    std::int64_t covered = 0;
    for (const auto& [rank, begin, end] : ranges) {
      if (rank >= ranks || begin != covered || end <= begin)
        throw Error("the ranges of '", name, "' overlap or leave a gap at element ", covered);
      covered = end;
    }
    if (!tensor.per_rank && covered != tensor.count())
      throw Error("the ranges of '", name, "' hold ", covered, " of ", tensor.count(), " elements");
  }
}

}  // namespace tandem::detail
