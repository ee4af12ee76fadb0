#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "data/storage/blob.h"
#include "data/storage/storage.h"
#include "data/tokens/token_format.h"
#include "tandem/data_file.h"
#include "tandem/token_options.h"

namespace tandem::detail {

struct TokenFile {
  std::int64_t count() const { return (blob->size() - format.offset) / format.width; }

  std::shared_ptr<const Blob> blob;
  TokenFormat format;
  /// As it is stored, which may be gzipped.
  DataFile source;
};

/// The files that a path stands for, in order, all text or all tokens.
struct TokenFiles {
  std::vector<TokenFile> training;
  std::vector<TokenFile> validation;
};

TokenFiles find_token_files(Storage& storage, const std::string& path, const TokenOptions& options);

}  // namespace tandem::detail
