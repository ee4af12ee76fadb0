#pragma once

#include <memory>
#include <string_view>

#include "vision/image.h"

namespace tandem::vision::detail {

/// The orientation in a block of EXIF data, from 1 to 8. It is 1, upright as stored, if the block
/// has none or is damaged.
int exif_orientation(std::string_view exif);

/// The size of an image once it is turned upright.
Extent upright_extent(Extent stored, int orientation);

/// `image` as a viewer shows it.
std::unique_ptr<Image> turn_upright(std::unique_ptr<Image> image);

}  // namespace tandem::vision::detail
