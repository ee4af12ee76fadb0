#include "vision/plan.h"

#include <algorithm>
#include <cmath>
#include <variant>

#include "io/checksum.h"
#include "tandem/error.h"

namespace tandem::vision::detail {
namespace {

/// Makes the choices of one transform. The standard library's distributions differ between builds.
class Planner {
 public:
  Planner(Plan& plan, std::uint64_t seed) : plan_(plan), seed_(seed), now_(plan.output()) {}

  void operator()(const Resize& resize) {
    std::int64_t width = resize.size.width;
    std::int64_t height = resize.size.height;
    if (resize.size.is_one_number && now_.width <= now_.height) {
      height = height * now_.height / now_.width;
    } else if (resize.size.is_one_number) {
      width = width * now_.width / now_.height;
    }
    check_extent(width, height);
    scale({static_cast<int>(width), static_cast<int>(height)});
  }

  void operator()(const CenterCrop& center) {
    // As torchvision does it: padding is rounded down, and cropping to the nearest even number.
    const auto first = [](int spare) {
      return spare < 0 ? spare / 2 : static_cast<int>(std::nearbyint(spare / 2.0));
    };
    const auto size = center.size;
    crop({first(now_.width - size.width), first(now_.height - size.height), size.width,
          size.height});
  }

  void operator()(const RandomCrop& random) {
    const auto [size, padding] = random;
    const int spare_x = now_.width + (2 * padding) - size.width;
    const int spare_y = now_.height + (2 * padding) - size.height;
    if (spare_x < 0 || spare_y < 0) {
      throw Error("RandomCrop of ", size.height, " x ", size.width, " does not fit into ",
                  now_.height, " x ", now_.width, " with padding ", padding,
                  "; put a Resize before it");
    }
    crop({up_to(spare_x) - padding, up_to(spare_y) - padding, size.width, size.height});
  }

  void operator()(const RandomResizedCrop& random) {
    crop(choose_part(random));
    scale({random.size.width, random.size.height});
  }

  void operator()(const RandomFlip& flip) {
    if (between(0, 1) >= flip.probability) return;
    auto& x = plan_.passes.back().x;
    x.mirrored = !x.mirrored;
    for (auto& hole : plan_.holes) hole.rect.x = now_.width - hole.rect.x - hole.rect.width;
  }

  void operator()(const Cutout& cutout) {
    if (between(0, 1) >= cutout.probability) return;
    const int left = up_to(now_.width - 1) - (cutout.size.width / 2);
    const int top = up_to(now_.height - 1) - (cutout.size.height / 2);
    Rect rect{std::max(left, 0), std::max(top, 0)};
    rect.width = std::min(left + cutout.size.width, now_.width) - rect.x;
    rect.height = std::min(top + cutout.size.height, now_.height) - rect.y;
    plan_.holes.push_back({rect, plan_.normalize != nullptr});
  }

  void operator()(const Normalize& normalize) { plan_.normalize = &normalize; }

 private:
  std::uint64_t draw() { return tandem::detail::combine(seed_, draws_++); }
  int up_to(int most) { return static_cast<int>(draw() % (most + 1)); }
  double between(double low, double high) {
    return low + ((high - low) * static_cast<double>(draw() >> 11) * 0x1p-53);
  }

  Rect choose_part(const RandomResizedCrop& random) {
    const double whole_width = now_.width;
    const double whole_height = now_.height;
    for (int attempt = 0; attempt < 10; ++attempt) {
      const double area = whole_width * whole_height * between(random.scale[0], random.scale[1]);
      const double ratio = std::exp(between(std::log(random.ratio[0]), std::log(random.ratio[1])));
      const double width = std::nearbyint(std::sqrt(area * ratio));
      const double height = std::nearbyint(std::sqrt(area / ratio));
      if (width < 1 || width > whole_width || height < 1 || height > whole_height) continue;
      const Extent part{static_cast<int>(width), static_cast<int>(height)};
      return {up_to(now_.width - part.width), up_to(now_.height - part.height), part.width,
              part.height};
    }
    const auto fit = [](double wanted, double most) {
      return static_cast<int>(std::clamp(std::nearbyint(wanted), 1.0, most));
    };
    const int width = fit(whole_height * random.ratio[1], whole_width);
    const int height = fit(whole_width / random.ratio[0], whole_height);
    return {(now_.width - width) / 2, (now_.height - height) / 2, width, height};
  }

  void crop(const Rect& part) {
    plan_.passes.back().x.crop(part.x, part.width);
    plan_.passes.back().y.crop(part.y, part.height);
  }

  void scale(Extent to) {
    const Pass last = plan_.passes.back();
    if (last.output() == to) return;
    if (last.x.is_scaled() || last.y.is_scaled() || last.x.is_padded() || last.y.is_padded()) {
      plan_.passes.emplace_back(last.output());
    }
    plan_.passes.back().x.resize(to.width);
    plan_.passes.back().y.resize(to.height);
  }

  Plan& plan_;
  std::uint64_t seed_;
  std::uint64_t draws_ = 0;
  Extent now_;
};

}  // namespace

void Axis::crop(int first, int count) {
  offset += mirrored ? length - first - count : first;
  length = count;
  low = std::clamp(low, offset, offset + length);
  high = std::clamp(high, offset, offset + length);
}

void Axis::resize(int count) {
  start += offset;
  taken = length;
  low = offset = 0;
  high = scaled = length = count;
}

double Axis::map(double position, bool clip) const {
  position = (position - start) * scaled / taken;
  if (clip) position = std::clamp<double>(position, low, high);
  return mirrored ? offset + length - position : position - offset;
}

Plan::Plan(std::span<const Transform> transforms, Extent input, std::uint64_t seed)
    : passes{Pass(input)} {
  for (std::size_t i = 0; i < transforms.size(); ++i) {
    std::visit(Planner(*this, tandem::detail::combine(seed, i)), transforms[i]);
  }
}

std::optional<Corners> Plan::map(const Corners& box) const {
  Corners now = box;
  for (const auto& [x, y] : passes) {
    now = {static_cast<float>(x.map(x.mirrored ? now.right : now.left, true)),
           static_cast<float>(y.map(now.top, true)),
           static_cast<float>(x.map(x.mirrored ? now.left : now.right, true)),
           static_cast<float>(y.map(now.bottom, true))};
  }
  if (now.left < now.right && now.top < now.bottom) return now;
  return std::nullopt;
}

bool Plan::mirrors() const {
  return std::ranges::count_if(passes, [](const Pass& pass) { return pass.x.mirrored; }) % 2 == 1;
}

void Plan::map_point(float& x, float& y) const {
  for (const auto& pass : passes) {
    // A point names a pixel, whose middle is half a pixel further on.
    x = static_cast<float>(pass.x.map(x + 0.5, false) - 0.5);
    y = static_cast<float>(pass.y.map(y + 0.5, false) - 0.5);
  }
}

}  // namespace tandem::vision::detail
