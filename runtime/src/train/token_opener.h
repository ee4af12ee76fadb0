#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tandem/chat_dataset.h"
#include "tandem/models/token_folder.h"
#include "tandem/token_dataset.h"
#include "tandem/train/token_data.h"

namespace tandem::detail {

struct TokenParts {
  std::shared_ptr<const Dataset> training;
  std::shared_ptr<const Dataset> validation;
  bool is_text = false;
  /// The `seq_len` that the conversations of its training data need; 0 for documents.
  std::int64_t longest = 0;
};

/// What a model asks of its data.
struct TokenDemands {
  std::int64_t vocab_size = 0;
  bool has_own_tokens = false;
  /// The most positions that it is made for.
  std::optional<std::int64_t> context;
};

/// The folders of launch/tokenize that `sets` read from. Some may be null.
std::vector<models::TokenFolder> folders_of(
    const std::vector<std::shared_ptr<const Dataset>>& sets);

/// Opens and checks one path at a time, as the flags say.
class TokenOpener {
 public:
  TokenOpener(const World& world, const train::TokenFlags& flags, const TokenDemands& demands);

  /// Validates on the data's own part for that, or else on `fraction` of it; with none, not at all.
  TokenParts open(const std::string& path, HeldOut held_out, std::optional<double> fraction) const;
  /// Makes room for conversations of this length, if --seq-len may grow. Documents that are opened
  /// afterwards get windows of that length.
  void grow_to(std::int64_t longest);
  std::int64_t seq_len() const { return options_.seq_len; }

 private:
  template <typename Set>
  TokenParts open_as(const std::string& path, const TokenOptions& options,
                     std::optional<double> fraction) const;
  /// These check a data set, and return it in the form in which it is used.
  ChatDataset prepared(const ChatDataset& chats, const std::string& path) const;
  TokenDataset prepared(const TokenDataset& tokens, const std::string& path) const;
  std::int64_t end_token_of(const TokenDataset& tokens, const std::string& path) const;
  bool may_grow() const { return flags_.can_pack && !flags_.seq_len_given; }

  bool warns_;
  train::TokenFlags flags_;
  TokenDemands demands_;
  TokenOptions options_;
};

}  // namespace tandem::detail
