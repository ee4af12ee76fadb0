#include <memory>
#include <string_view>

#include "tandem/error.h"
#include "vision/image.h"

namespace tandem::vision::detail {

std::unique_ptr<Image> open_webp(std::string_view /*bytes*/) {
  throw Error(
      "it is a WebP file, which this build of Tandem cannot read; install libwebp with its headers "
      "and configure Tandem again, or convert it to JPEG or PNG");
}

}  // namespace tandem::vision::detail
