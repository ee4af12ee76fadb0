#include "tandem/transforms.h"

#include <algorithm>
#include <cstddef>
#include <optional>
#include <span>
#include <variant>

#include "data/checks.h"
#include "tandem/error.h"
#include "vision/image.h"
#include "vision/plan.h"

namespace tandem::vision::detail {
namespace {

constexpr int kLongestSide = 8192;

void in_range(const char* transform, const char* name, double value, double least, double most) {
  const auto what = tandem::detail::concat("[", transform, "] ", name);
  tandem::detail::check_range<double>(what, value, least, most);
}

void check_size(const char* transform, const Size& size) {
  in_range(transform, "size", size.height, 1, kLongestSide);
  in_range(transform, "size", size.width, 1, kLongestSide);
}

class TransformChecker {
 public:
  explicit TransformChecker(int channels) : channels_(channels) {}

  void operator()(const Resize& resize) const { reshape("Resize", resize.size); }
  void operator()(const CenterCrop& crop) const { reshape("CenterCrop", crop.size); }
  void operator()(const RandomCrop& crop) const {
    reshape("RandomCrop", crop.size);
    in_range("RandomCrop", "padding", crop.padding, 0, kLongestSide);
  }
  void operator()(const RandomResizedCrop& crop) const {
    constexpr const char* kName = "RandomResizedCrop";
    reshape(kName, crop.size);
    in_range(kName, "the least scale", crop.scale[0], 0, 1);
    in_range(kName, "the most scale", crop.scale[1], crop.scale[0], 1000);
    in_range(kName, "the least ratio", crop.ratio[0], 0.001, 1000);
    in_range(kName, "the most ratio", crop.ratio[1], crop.ratio[0], 1000);
  }
  void operator()(const RandomFlip& flip) const {
    in_range("RandomFlip", "probability", flip.probability, 0, 1);
  }
  void operator()(const Cutout& cutout) {
    check_size("Cutout", cutout.size);
    in_range("Cutout", "probability", cutout.probability, 0, 1);
    has_cutout_ = true;
  }
  void operator()(const Normalize& normalize) {
    if (has_normalize_) throw Error("[Normalize] it is given twice; keep one");
    has_normalize_ = true;
    for (const std::size_t count : {normalize.mean.size(), normalize.std.size()}) {
      if (count == 1 || count == static_cast<std::size_t>(channels_)) continue;
      throw Error("[Normalize] mean or std has ", count, " values for images of ", channels_,
                  " channel(s); give one, or one for each channel");
    }
    for (const double mean : normalize.mean) in_range("Normalize", "mean", mean, -1e6, 1e6);
    for (const double std : normalize.std) in_range("Normalize", "std", std, 1e-6, 1e6);
  }

 private:
  void reshape(const char* transform, const Size& size) const {
    check_size(transform, size);
    if (!has_cutout_ && !has_normalize_) return;
    throw Error("[", transform, "] it comes after ", has_cutout_ ? "Cutout" : "Normalize",
                "; resize and crop first");
  }

  int channels_;
  bool has_cutout_ = false;
  bool has_normalize_ = false;
};

}  // namespace

void check_transforms(std::span<const Transform> transforms, int channels) {
  TransformChecker checker(channels);
  for (const auto& transform : transforms) std::visit(checker, transform);
}

std::optional<Extent> fixed_output(std::span<const Transform> transforms) {
  const auto fixes_size = [](const Transform& transform) {
    const auto* resize = std::get_if<Resize>(&transform);
    return resize != nullptr ? !resize->size.is_one_number
                             : std::holds_alternative<CenterCrop>(transform) ||
                                   std::holds_alternative<RandomCrop>(transform) ||
                                   std::holds_alternative<RandomResizedCrop>(transform);
  };
  const auto first = std::ranges::find_if(transforms, fixes_size);
  if (first == transforms.end()) return std::nullopt;
  return Plan({first, transforms.end()}, {kLongestSide, kLongestSide}, 0).output();
}

}  // namespace tandem::vision::detail
