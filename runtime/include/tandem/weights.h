#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "tandem/engine.h"

namespace tandem {

struct ImportOptions {
  /// Says which stored tensors to pass over. Any other that the model lacks is an error.
  std::function<bool(const std::string&)> ignore;
};

/// Loads the attached model's parameters by name from a safetensors file, or from a folder as
/// Hugging Face writes it. Each rank reads only its own ranges. Buffers are loaded if they are
/// there. Names, shapes and dtypes are all checked before anything changes. All ranks call it.
void import_weights(Engine& engine, const std::filesystem::path& path,
                    const ImportOptions& options = {});

}  // namespace tandem
