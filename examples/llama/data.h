#pragma once

#include <optional>
#include <vector>

#include "flags.h"
#include "model_source.h"
#include "tandem/data_loader.h"
#include "token_folder.h"

namespace llama {

struct Data {
  tandem::DataLoader training;
  std::optional<tandem::DataLoader> validation;
  bool is_text;
  /// Those that the training data comes from.
  std::vector<TokenFolder> token_folders;
};

/// Refuses text for a model whose tokens are not bytes, and the tokens of another tokenizer. All
/// ranks call it.
Data open_data(tandem::World& world, const Flags& flags, const ModelSource& source);

}  // namespace llama
