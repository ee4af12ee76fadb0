#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

#include "checkpoint/manifest.h"
#include "device/host_memory.h"
#include "io/file.h"
#include "io/text.h"
#include "support/folder.h"
#include "support/job.h"

namespace tandem::test {

/// To the Checkpoints that this rank makes while it exists, the host seems to be short of memory.
class NoRoom {
 public:
  explicit NoRoom(std::int64_t kibibytes_per_rank = 0) {
    const auto ranks = world().state()->placement().local_size;
    root_.write("proc/meminfo",
                detail::concat("MemAvailable: ", kibibytes_per_rank * ranks, " kB\n"));
    host_.measure(root_.path());
  }
  ~NoRoom() { host_.measure(); }
  NoRoom(const NoRoom&) = delete;
  NoRoom& operator=(const NoRoom&) = delete;

 private:
  Folder root_;
  detail::HostMemory& host_ = detail::HostMemory::of(*world().state());
};

/// This rank's file in the checkpoint of step 1.
inline std::string own_part(const std::filesystem::path& folder) {
  return detail::read_file(folder / "step-00000001" / detail::Manifest::part_name(world().rank()),
                           64);
}

}  // namespace tandem::test
