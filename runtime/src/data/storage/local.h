#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>

#include "data/storage/blob.h"
#include "io/descriptor.h"

namespace tandem::detail {

/// A file that holds no descriptor between reads, so that there may be any number of them.
std::shared_ptr<const Blob> open_local(const std::filesystem::path& path);
/// The same, mapped for small reads in a random order.
std::shared_ptr<const Blob> map_local(const std::filesystem::path& path);
/// `size` bytes of an open file, from `start`.
std::shared_ptr<const Blob> part_of(std::shared_ptr<const Descriptor> file, std::int64_t start,
                                    std::int64_t size, std::string name);

}  // namespace tandem::detail
