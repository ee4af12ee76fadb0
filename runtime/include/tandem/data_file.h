#pragma once

#include <string>

namespace tandem {

/// A file or object that a data set reads.
struct DataFile {
  /// A path, or a URL without credentials.
  std::string path;
  /// Changes when the content does. If it is empty, the file's size and modification time serve.
  std::string version;
};

}  // namespace tandem
