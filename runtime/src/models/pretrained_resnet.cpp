#include "tandem/models/pretrained_resnet.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <exception>
#include <functional>
#include <set>
#include <system_error>

#include "io/checksum.h"
#include "io/file.h"
#include "io/json.h"
#include "io/safetensors.h"
#include "io/text.h"
#include "models/json_fields.h"
#include "models/model_files.h"
#include "models/resnet_tensors.h"
#include "tandem/error.h"
#include "tandem/models/hub_cache.h"

namespace tandem::models {
namespace {

namespace fs = std::filesystem;

int side_field(const Json& object, const char* key, std::optional<std::int64_t> fallback = {}) {
  return static_cast<int>(count_field(object, key, fallback, 4096));
}

int side_before_crop(int crop, const Json& settings) {
  const double kept = std::clamp(positive_field(settings, "crop_pct", 0.875), 0.5, 1.0);
  return static_cast<int>(crop / kept);
}

// One number, or one for each channel.
std::vector<double> levels_field(const Json& object, const char* key, std::int64_t channels,
                                 const std::vector<double>& fallback) {
  const Json* value = find_field(object, key);
  if (value == nullptr) return fallback;
  const Json levels = value->is_array() ? *value : Json::array({*value});
  const bool are_numbers =
      std::all_of(levels.begin(), levels.end(), [](const Json& each) { return each.is_number(); });
  if (are_numbers && (levels.size() == 1 || std::ssize(levels) == channels))
    return levels.get<std::vector<double>>();
  throw Error(key, " is ", dump_json(*value), "; use one number, or one for each of ", channels,
              " channels");
}

void read_levels(const Json& settings, const char* mean_key, const char* std_key,
                 PretrainedResNet& model) {
  auto& to = model.preprocessing;
  to.mean = levels_field(settings, mean_key, model.config.channels, to.mean);
  to.std = levels_field(settings, std_key, model.config.channels, to.std);
}

// Some variants have the very tensors of a plain ResNet.
void refuse_other_architectures(const Json& config) {
  const Json* architecture = find_field(config, "architecture");
  if (architecture == nullptr) {
    require_field(config, "model_type", "resnet");
    require_field(config, "hidden_act", "relu");
    require_field(config, "downsample_in_first_stage", false);
    require_field(config, "downsample_in_bottleneck", false);
    return;
  }
  const auto name = architecture->is_string() ? architecture->get<std::string>() : "";
  if (!name.starts_with("resnet") || !detail::to_number<int>(name.substr(6))) {
    throw Error("architecture is ", dump_json(*architecture), ", which is not supported; use a ",
                "plain ResNet: resnet18, 26, 34, 50, 101, 152 or 200");
  }
  require_field(config, "global_pool", "avg");
  const Json* arguments = find_field(config, "model_args");
  if (arguments != nullptr && !arguments->empty())
    throw Error("model_args is ", dump_json(*arguments), ", but none are supported");
}

void read_timm_preprocessing(const Json& config, PretrainedResNet& model) {
  if (find_field(config, "architecture") == nullptr) return;
  const Json* inner = find_field(config, "pretrained_cfg");
  const Json& settings = inner != nullptr ? *inner : config;
  auto& to = model.preprocessing;
  if (const Json* size = find_field(settings, "input_size")) {
    if (!size->is_array() || size->size() != 3 || size->at(1) != size->at(2))
      throw Error("input_size is ", dump_json(*size), "; use channels and two equal sides");
    to.crop = side_field(Json{{"input_size", size->at(1)}}, "input_size");
  }
  to.resize = side_before_crop(to.crop, settings);
  read_levels(settings, "mean", "std", model);
}

// transformers writes a size as a number, as {"shortest_edge": N}, or as a height and a width.
int processor_side(const Json& settings, const char* key) {
  const Json* size = find_field(settings, key);
  if (size == nullptr || !size->is_object()) return side_field(settings, key);
  if (find_field(*size, "shortest_edge") != nullptr) return side_field(*size, "shortest_edge");
  if (side_field(*size, "height") == side_field(*size, "width")) return side_field(*size, "width");
  throw Error(key, " is ", dump_json(*size), "; use two equal sides");
}

void read_image_processor(const Json& settings, PretrainedResNet& model) {
  require_field(settings, "do_rescale", true);
  if (std::abs((255 * positive_field(settings, "rescale_factor", 1.0 / 255)) - 1) > 1e-4)
    require_field(settings, "rescale_factor", 1.0 / 255);
  auto& to = model.preprocessing;
  to.resize = to.crop = processor_side(settings, "size");
  // The ResNets' processor is ConvNeXt's, which crops nothing away from this size on.
  constexpr int kUncropped = 384;
  if (flag_field(settings, "do_center_crop")) {
    to.crop = processor_side(settings, "crop_size");
  } else if (to.crop < kUncropped) {
    to.resize = side_before_crop(to.crop, settings);
  }
  to.mean = to.std = {0.5};
  read_levels(settings, "image_mean", "image_std", model);
  if (find_field(settings, "do_normalize") == nullptr || flag_field(settings, "do_normalize"))
    return;
  to.mean = {0.0};
  to.std = {1.0};
}

void read_classifier(const Json& settings, PretrainedResNet& model) {
  model.preprocessing.crop = side_field(settings, "crop");
  model.preprocessing.resize = static_cast<int>(count_field(settings, "resize", {}, 8192));
  read_levels(settings, "mean", "std", model);
  model.classes = settings.at("classes").get<std::vector<std::string>>();
}

std::string tensors_fingerprint(const detail::StoredTensors& tensors) {
  constexpr std::int64_t kMostElements = 1024;
  detail::Checksum sum;
  for (const auto& [name, tensor] : tensors) {
    const auto count = std::min(kMostElements, tensor.count());
    std::string bytes(count * tensor.width(), '\0');
    tensor.read((tensor.count() - count) / 2, count, bytes.data());
    sum.add(bytes);
  }
  return sum.digits();
}

// Has `read` take a file that lies beside the weights, if it is there and is theirs.
bool read_beside(const fs::path& weights, const char* name,
                 const std::function<void(const Json&)>& read) try {
  const bool is_folder = fs::is_directory(weights);
  const auto path = (is_folder ? weights : weights.parent_path()) / name;
  if (!(is_folder || weights.filename() == detail::kSingleFile) || !fs::exists(path)) return false;
  read(detail::parse_json(detail::read_text(path, 64)));
  return true;
} catch (const std::exception& error) {
  throw Error("its ", name, ": ", error.what());
}

void require_safetensors(const fs::path& weights) {
  const std::set<fs::path> pickles = {".bin", ".ckpt", ".pt", ".pth"};
  const bool has_none = fs::is_directory(weights) ? !fs::exists(weights / detail::kSingleFile) &&
                                                        !fs::exists(weights / detail::kIndexFile)
                                                  : pickles.contains(weights.extension());
  if (!has_none) return;
  throw Error(
      "it is neither a safetensors file nor a folder with model.safetensors; write one in Python "
      "with safetensors.torch.save_file(model.state_dict(), 'model.safetensors')");
}

PretrainedResNet open_pretrained_resnet(const fs::path& weights) {
  read_beside(weights, "config.json", refuse_other_architectures);
  require_safetensors(weights);
  const auto tensors = detail::open_safetensors(weights);
  PretrainedResNet model{.config = resnet_of_tensors(tensors),
                         .weights = weights,
                         .fingerprint = tensors_fingerprint(tensors)};
  std::set<std::string> files;
  for (const auto& [name, tensor] : tensors) files.insert(tensor.file->path().string());
  model.files.assign(files.begin(), files.end());

  if (model.config.channels != 3) model.preprocessing.mean = model.preprocessing.std = {0.5};
  const auto read = [&](const char* name, void (*reader)(const Json&, PretrainedResNet&)) {
    return read_beside(weights, name, [&](const Json& settings) { reader(settings, model); });
  };
  if (read("classifier.json", read_classifier)) return model;
  if (model.config.is_for_small_images) {
    throw Error(
        "its first convolution is 3 x 3, and the tensors do not tell its stride or whether it is "
        "pooled; use a ResNet with a 7 x 7 stem, or an export with its classifier.json");
  }
  read("config.json", read_timm_preprocessing);
  read("preprocessor_config.json", read_image_processor);
  return model;
}

}  // namespace

std::string PretrainedResNet::identity() const {
  return detail::concat(config.name, " from the weights ", fingerprint, ", with mean ",
                        detail::join(preprocessing.mean, " "), " and std ",
                        detail::join(preprocessing.std, " "));
}

std::optional<PretrainedResNet> find_pretrained_resnet(const std::string& name) {
  if (std::ranges::count(resnet_names(), name) > 0) return std::nullopt;
  std::error_code ignored;
  const auto weights = fs::exists(name, ignored) ? fs::path(name) : find_in_hub_cache(name);
  if (!weights) {
    throw Error("--model '", name, "' is neither a file, a folder nor a preset (",
                detail::join(resnet_names(), ", "), ")",
                is_hub_name(name) ? ", and " + how_to_download(name)
                                  : "; a name at Hugging Face has the form owner/name");
  }
  try {
    return open_pretrained_resnet(*weights);
  } catch (const std::exception& error) {
    throw Error("--model '", name, "': ", error.what());
  }
}

}  // namespace tandem::models
