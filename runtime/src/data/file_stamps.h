#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "tandem/data_file.h"

namespace tandem::detail {

/// The versions of a data set's files, as checkpoints keep them.
class FileStamps {
 public:
  using List = std::function<std::vector<DataFile>()>;
  struct Edited {
    std::int64_t count = 0;
    /// The path of one.
    std::string first;
  };

  /// Keeps no paths, of which there may be millions; it calls `list` again to name one.
  explicit FileStamps(List list);

  /// For each file a hash of its absolute path and one of its version, 8 bytes each.
  const std::string& bytes() const { return bytes_; }
  /// The files that are still at their paths, but at a version that none of `count` earlier records
  /// has. `record(i)` gives the `bytes` of one, which may be empty; few are read unless they
  /// differ.
  Edited edited_since(int count, const std::function<std::string(int)>& record) const;

 private:
  List list_;
  std::string bytes_;
};

}  // namespace tandem::detail
