#include "tandem/models/model_source.h"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <ranges>
#include <set>
#include <string_view>
#include <utility>
#include <vector>

#include "io/checksum.h"
#include "io/file.h"
#include "io/json.h"
#include "io/text.h"
#include "models/family_fields.h"
#include "models/model_files.h"
#include "models/presets.h"
#include "tandem/error.h"
#include "tandem/models/hub_cache.h"

namespace tandem::models {
namespace {

namespace fs = std::filesystem;
using detail::dump_json;
using detail::OrderedJson;
using detail::parse_ordered_json;

constexpr const char* kConfig = "config.json";
constexpr const char* kGeneration = "generation_config.json";
constexpr const char* kStart = "bos_token_id";
constexpr const char* kEnd = "eos_token_id";
constexpr const char* kByteLevel = "tandem_byte_level";

bool has_vocabulary(const Texts& files) {
  return std::ranges::any_of(files, [](const auto& file) { return holds_vocabulary(file.first); });
}

// Rewrites a JSON file among `files` only if `change` changes it.
void edit(Texts& files, const std::string& name,
          const std::function<void(OrderedJson&)>& change) try {
  const OrderedJson before = parse_ordered_json(files.at(name));
  OrderedJson after = before;
  change(after);
  if (after != before) files[name] = dump_json(after, 2) + "\n";
} catch (const std::exception& error) {
  throw Error("--model: its ", name, ": ", error.what());
}

// Where the keys are absent, transformers takes tokens 1 and 2 for the start and the end of a text.
void override_default_tokens(OrderedJson& settings) {
  settings.emplace(kStart, nullptr);
  settings.emplace(kEnd, nullptr);
}

// Replaces the start token in its files, and leaves them no stop token.
void name_tokens(ModelSource& source, std::optional<std::int64_t> start) {
  for (const auto* name : {kConfig, kGeneration}) {
    if (!source.files.contains(name)) continue;
    edit(source.files, name, [&](OrderedJson& json) {
      json[kStart] =
          start && *start < source.config.vocab_size ? OrderedJson(*start) : OrderedJson();
      json[kEnd] = nullptr;
    });
  }
}

// eos_token_id is null, a token or a list of them.
void add_stop_tokens(OrderedJson& settings, const std::vector<std::int64_t>& tokens) {
  OrderedJson& stops = settings[kEnd];
  for (const auto token : tokens) {
    if (stops.is_null() || stops == token) {
      stops = token;
      continue;
    }
    if (!stops.is_array()) stops = OrderedJson::array({stops});
    if (std::find(stops.begin(), stops.end(), token) == stops.end()) stops.push_back(token);
  }
}

// Some bytes from all over each file, hashed with FNV-1a. Checkpoints hold it, so it cannot change.
std::string fingerprint(const fs::path& folder) {
  constexpr std::int64_t kPlaces = 64;
  std::string samples;
  for (const auto& path : std::set<fs::path>(fs::directory_iterator(folder), {})) {
    if (path.extension() != ".safetensors" || !path.filename().string().starts_with("model"))
      continue;
    const detail::InputFile file(path);
    const auto stride = file.size() / kPlaces;
    std::string bytes(std::min<std::int64_t>(256, stride), '\0');
    for (std::int64_t place = 0; place < kPlaces; ++place) {
      file.read(stride * place, bytes.data(), std::ssize(bytes));
      samples += bytes;
    }
  }
  return detail::concat(std::hex, detail::hash_bytes(samples));
}

// Hugging Face's byte-level alphabet: printable bytes stand for themselves, and the others for the
// characters from U+0100 on.
OrderedJson byte_tokenizer() {
  OrderedJson vocabulary;
  for (int byte = 0, next = 256; byte < 256; ++byte) {
    const bool printable = (byte > ' ' && byte <= '~') || (byte > 0xa0 && byte != 0xad);
    const int code = printable ? byte : next++;
    const auto letter = code < 0x80 ? std::string{static_cast<char>(code)}
                                    : std::string{static_cast<char>(0xc0 | (code >> 6)),
                                                  static_cast<char>(0x80 | (code & 0x3f))};
    vocabulary[letter] = byte;
  }
  const OrderedJson bytes = {{"type", "ByteLevel"},
                             {"add_prefix_space", false},
                             {"trim_offsets", false},
                             {"use_regex", false}};
  return {{"version", "1.0"},
          {"added_tokens", OrderedJson::array()},
          {"pre_tokenizer", bytes},
          {"decoder", bytes},
          {"model", {{"type", "BPE"}, {"vocab", vocabulary}, {"merges", OrderedJson::array()}}}};
}

// The configuration, and if that is a model folder's own, the small files beside it.
Texts read_model_files(const fs::path& config) {
  Texts files = {{kConfig, detail::read_text(config, 1)}};
  if (config.filename() != kConfig) return files;
  for (const auto& entry : fs::directory_iterator(fs::absolute(config).parent_path())) {
    const std::string name = entry.path().filename();
    if (is_tokenizer_file(name) || name == kGeneration) files[name] = read_model_file(entry);
  }
  return files;
}

// Makes its config.json describe the export, which has the decoder's tensors and no code.
void describe_export(ModelSource& source) {
  const auto stored = detail::parse_json(source.files.at(kConfig));
  source.is_multimodal = is_multimodal(stored);
  if (source.is_multimodal) source.files[kConfig] = dump_json(text_model(stored), 2) + "\n";
  edit(source.files, kConfig, [](OrderedJson& json) {
    if (json["model_type"].is_null()) json["model_type"] = "llama";
    json.erase("auto_map");
  });
}

fs::path place_of(const std::string& name) {
  if (std::error_code ignored; fs::exists(name, ignored)) return name;
  if (auto folder = find_in_hub_cache(name)) return *std::move(folder);
  throw Error("--model '", name, "' is neither a file, a folder nor a preset (", preset_names(),
              ")",
              is_hub_name(name) ? ", and " + how_to_download(name)
                                : "; a name at Hugging Face has the form owner/name");
}

}  // namespace

std::string ModelSource::name_in_transformers(const std::string& own) const {
  constexpr std::string_view kModel = "model.";
  if (!is_multimodal || !own.starts_with(kModel)) return own;
  return "model.language_model." + own.substr(kModel.size());
}

bool ModelSource::has_own_tokens() const {
  if (parse_ordered_json(files.at(kConfig)).contains(kByteLevel)) return false;
  return (weights && config.vocab_size > 256) || has_vocabulary(files);
}

void ModelSource::use_byte_tokens() {
  if (!has_vocabulary(files)) name_tokens(*this, std::nullopt);
  edit(files, kConfig, [](OrderedJson& json) {
    json[kByteLevel] = true;
    override_default_tokens(json);
  });
  files.emplace("tokenizer.json", dump_json(byte_tokenizer()));
  files.emplace("tokenizer_config.json", R"({"tokenizer_class": "PreTrainedTokenizerFast"})");
}

void ModelSource::use_tokens_of(const std::vector<TokenFolder>& folders) {
  if (!weights && !has_vocabulary(files)) edit(files, kConfig, override_default_tokens);
  for (const auto& folder : folders) {
    if (folder.stop_tokens.empty()) continue;
    if (!weights && !has_vocabulary(files)) name_tokens(*this, folder.start_token);
    if (folder.is_chat || !has_vocabulary(files)) {
      if (auto tokenizer = folder.tokenizer_files(); !tokenizer.empty()) {
        std::erase_if(files, [](const auto& file) { return is_tokenizer_file(file.first); });
        files.merge(tokenizer);
      }
    }
    files.emplace(kGeneration, "{}");
    OrderedJson model;
    edit(files, kConfig, [&](OrderedJson& json) {
      add_stop_tokens(json, folder.stop_tokens);
      model = json;
    });
    edit(files, kGeneration, [&](OrderedJson& json) {
      for (const auto* key : {kStart, kEnd, "pad_token_id"}) {
        if (!json.contains(key) && !model[key].is_null()) json[key] = model[key];
      }
      add_stop_tokens(json, folder.stop_tokens);
    });
  }
}

void ModelSource::check_tokens(const std::vector<TokenFolder>& folders) const {
  const auto tokenizer = files.find("tokenizer.json");
  if (folders.empty() || tokenizer == files.end()) return;
  // Unlike the ordered kind, this one reads a large object quickly.
  detail::Json vocabulary;
  try {
    vocabulary = std::move(detail::parse_json(tokenizer->second)["model"]["vocab"]);
  } catch (const std::exception& error) {
    throw Error("--model: its tokenizer.json: ", error.what());
  }
  if (!vocabulary.is_object()) return;
  for (const auto& folder : folders) {
    for (const auto& [token, id] : folder.samples) {
      if (vocabulary[token] == id) continue;
      throw Error("'", folder.path.string(), "': its token ", id,
                  " is not this model's; run launch/tokenize with this --model");
    }
  }
}

Texts ModelSource::identity() const {
  Texts texts = {{"the model's starting weights", weights ? fingerprint(*weights) : "random"}};
  const OrderedJson fields = parse_ordered_json(config_text(config));
  for (const auto& [key, value] : fields.items()) texts["the model's " + key] = dump_json(value);
  return texts;
}

std::string preset_names() {
  const auto all = presets();
  return detail::join(std::views::keys(all), ", ");
}

ModelSource find_model(const std::string& name) {
  for (const auto& [preset, config] : presets()) {
    if (preset == name)
      return {.config = config, .files = {{kConfig, config_text(config)}}, .name = name};
  }
  const auto place = place_of(name);
  ModelSource source{.name = name};
  if (fs::is_directory(place)) source.weights = place;
  const fs::path path = source.weights ? place / kConfig : place;
  if (source.weights && !fs::exists(path) && fs::exists(place / "adapter_config.json")) {
    throw Error("--model '", name,
                "' is an adapter, not a whole model; resume its run from --out, or start from the "
                "merged model that --export writes");
  }
  try {
    source.files = read_model_files(path);
  } catch (const std::exception& error) {
    throw Error("--model: ", error.what());
  }
  try {
    source.config = parse_config(source.files[kConfig]);
  } catch (const std::exception& error) {
    throw Error("--model: '", path.string(), "': ", error.what());
  }
  describe_export(source);
  if (source.weights && !fs::exists(place / "model.safetensors") &&
      !fs::exists(place / "model.safetensors.index.json")) {
    throw Error("--model: '", name, "' has no model.safetensors",
                place == name ? "; for random weights, pass its config.json"
                              : " in Hugging Face's cache; fetch it with launch/download " + name);
  }
  return source;
}

}  // namespace tandem::models
