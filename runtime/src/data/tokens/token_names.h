#pragma once

#include <span>
#include <vector>

#include "data/storage/role.h"
#include "data/storage/storage.h"

// What the names of token and text files say. A ".gz" at the end is ignored.
namespace tandem::detail {

bool has_token_suffix(const Found& file);
/// Whether it is that of a text corpus, such as ".txt", and never that of tokens.
bool has_text_suffix(const Found& file);
/// The same, or one that may be either. The names of other text, such as source code, give it
/// neither a role nor a place in a series.
bool has_corpus_suffix(const Found& file);

/// Where all else is held out, leaves out a README and its like, which are no training data.
void drop_descriptions(std::vector<Found>& files);
/// Of files that are all text, or all tokens.
std::vector<Role> roles_of(std::span<const Found> files, bool are_text);

}  // namespace tandem::detail
