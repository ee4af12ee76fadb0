#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tandem/error.h"
#include "tandem/tar_dataset.h"
#include "vision/exif.h"
#include "vision/readers/reader.h"
#include "vision/readers/shards.h"
#include "vision/source.h"

namespace tandem::vision::detail {
namespace {

constexpr std::int64_t kMostClasses = 1 << 20;

// A plain "jpg" comes before the likes of "input.jpg", of which there may be only one.
std::string_view image_in(const TarSample& sample) {
  std::vector<std::string_view> prefixed;
  for (const std::string ending : {"jpg", "jpeg", "png", "webp"}) {
    if (const auto bytes = sample.find(ending)) return *bytes;
    for (const auto& member : sample.members()) {
      if (member.field.ends_with("." + ending)) prefixed.push_back(member.bytes);
    }
  }
  if (prefixed.size() == 1) return prefixed[0];
  if (!prefixed.empty()) throw Error("it has several images; choose one in a TarDataset's decoder");
  throw Error(
      "it has no member jpg, jpeg, png or webp; if this is not a WebDataset shard, unpack it");
}

class ShardSource final : public Source {
 public:
  ShardSource(const std::string& pattern, const ImageOptions& options)
      : pattern_(pattern),
        storage_(options.shards.storage),
        turns_upright_(options.apply_exif.value_or(false)),
        shards_(pattern, {}, {}, options.shards) {
    format = "WebDataset";
    fingerprint = "images " + shards_.fingerprint();
    fields = {{"label", {}, at::kLong}};
    std::int64_t largest = -1;
    for (std::int64_t i = 0; i < shards_.size(); ++i) {
      largest = std::max(largest, shards_.label(i).value_or(-1));
    }
    if (largest >= kMostClasses) {
      throw Error("the shards have the label ", largest, "; the limit is ", kMostClasses - 1);
    }
    classes = numbered_classes(largest + 1);
  }

  std::int64_t size() const override { return shards_.size(); }
  std::shared_ptr<const Order> order() const override { return shards_.order(); }
  std::vector<DataFile> data_files() const override { return shards_.data_files(); }
  std::optional<std::int64_t> label(std::int64_t index) const override {
    return shards_.label(index).value_or(-1);
  }
  std::string origin(std::int64_t index) const override { return name_of(shards_.members(index)); }

  std::unique_ptr<Image> open(std::int64_t index, std::vector<char>& buffer) const override {
    const auto sample = shards_.members(index);
    return with_file_name([&] { return name_of(sample); },
                          [&] {
                            const auto bytes = image_in(sample);
                            // Training on -1 would be an error far from its cause, or none at all.
                            if (!shards_.label(index) && (!classes.empty() || sample.find("cls"))) {
                              throw Error("it has no member cls with a number");
                            }
                            buffer.assign(bytes.begin(), bytes.end());
                            auto image = open_image({buffer.data(), buffer.size()});
                            return turns_upright_ ? turn_upright(std::move(image))
                                                  : std::move(image);
                          });
  }

  void annotate(std::int64_t index, const Plan& /*plan*/, const Sample& sample) const override {
    sample.values<std::int64_t>("label")[0] = shards_.label(index).value_or(-1);
  }

  std::vector<std::uint64_t> file_ids() const override { return shard_ids(pattern_, storage_); }

 private:
  static std::string name_of(const TarSample& sample) {
    return sample.shard() + ": " + sample.key();
  }

  std::string pattern_;
  StorageOptions storage_;
  bool turns_upright_;
  TarDataset shards_;
};

}  // namespace

std::shared_ptr<const Source> shard_source(const std::string& pattern,
                                           const ImageOptions& options) {
  return std::make_shared<ShardSource>(pattern, options);
}

}  // namespace tandem::vision::detail
