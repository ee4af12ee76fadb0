// Reads image data sets for the Python tests. Each line of the input is a request in JSON. The
// answer is a line of JSON, and then the bytes of the tensors that it lists.
#include <torch/types.h>

#include <cstdint>
#include <exception>
#include <iostream>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "tandem/error.h"
#include "tandem/vision.h"

namespace {

using Json = nlohmann::json;
using namespace tandem::vision;  // NOLINT(google-build-using-namespace)

Transform make_transform(const Json& json) {
  const std::string name = json["name"];
  if (name == "Normalize") return Normalize{json["mean"], json["std"]};
  if (name == "RandomFlip") return RandomFlip{json.value("probability", RandomFlip{}.probability)};
  const auto& sides = json["size"];
  const Size size = sides.is_array() ? Size(sides[0], sides[1]) : Size(sides.get<int>());
  if (name == "Resize") return Resize{size};
  if (name == "CenterCrop") return CenterCrop{size};
  if (name == "RandomCrop") return RandomCrop{size, json.value("padding", 0)};
  if (name == "Cutout") return Cutout{size, json.value("probability", 1.0)};
  const RandomResizedCrop usual{size};
  return RandomResizedCrop{size, json.value("scale", usual.scale),
                           json.value("ratio", usual.ratio)};
}

ImageDataset open(const Json& request) {
  ImageOptions options{.split = request.value("split", "train"),
                       .label = request.value("label", ""),
                       .annotations = request.value("annotations", "")};
  if (request.contains("apply_exif")) options.apply_exif = request["apply_exif"].get<bool>();
  for (const auto& json : request["transforms"]) options.transforms.push_back(make_transform(json));
  return ImageDataset(request["path"].get<std::string>(), options);
}

Json answer(const Json& request, std::vector<torch::Tensor>& payload) {
  const auto dataset = open(request);
  Json json = {{"format", dataset.format()},
               {"classes", dataset.classes()},
               {"fingerprint", dataset.fingerprint()},
               {"labels", Json::array()},
               {"samples", Json::array()}};
  if (!request.contains("annotations"))
    json["splits"] = image_splits(request["path"].get<std::string>());
  std::vector<std::int64_t> all;
  for (std::int64_t index = 0; index < dataset.size(); ++index) {
    all.push_back(index);
    if (const auto label = dataset.label(index)) json["labels"].push_back(*label);
  }
  const auto fields = dataset.fields();
  std::uint64_t seed = 0;
  for (const auto index : request.value("indices", all)) {
    std::vector<torch::Tensor> tensors;
    tensors.reserve(fields.size());
    for (const auto& field : fields) tensors.push_back(torch::full(field.shape, 77, field.dtype));
    const tandem::Sample sample(fields, tensors, seed++);
    dataset.read(index, sample);
    auto& listed = json["samples"].emplace_back();
    for (const auto& field : fields) {
      const auto& tensor = payload.emplace_back(sample[field.name]);
      listed.push_back({field.name, c10::toString(field.dtype), tensor.sizes().vec()});
    }
  }
  return json;
}

}  // namespace

int main() try {
  for (std::string line; std::getline(std::cin, line);) {
    std::vector<torch::Tensor> payload;
    Json json;
    try {
      json = answer(Json::parse(line), payload);
    } catch (const tandem::Error& error) {
      json = {{"error", error.what()}};
      payload.clear();
    }
    std::cout << json.dump(-1, ' ', true, Json::error_handler_t::replace) << '\n';
    for (const auto& tensor : payload) {
      std::cout.write(static_cast<const char*>(tensor.data_ptr()),
                      static_cast<std::streamsize>(tensor.nbytes()));
    }
    std::cout.flush();
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
