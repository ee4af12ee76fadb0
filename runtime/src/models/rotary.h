#pragma once

#include <torch/types.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "device/upload.h"
#include "models/decoder_forward.h"
#include "models/rope.h"
#include "tandem/sequence_split.h"

namespace tandem::models {

/// Makes the tables of one rope. It has no buffer, since all follows from the configuration and
/// belongs in no file.
class RotaryTables {
 public:
  RotaryTables(const Rope& rope, std::int64_t size, at::Device device)
      : amplitude_(rope_amplitude(rope)),
        frequencies_(torch::tensor(rope_frequencies(rope, size)).to(device)) {
    if (!rope.scaling || rope.scaling->rope_type != RopeType::kLongRope) return;
    long_frequencies_ = torch::tensor(rope_frequencies(rope, size, true)).to(device);
    longest_short_ = rope.scaling->original_max_position_embeddings;
  }

  /// For `tokens` of [batch, length], which `documents` fill unless there are none. The angles are
  /// fp32, whatever `dtype` is. With a `split`, tokens and tables are of this rank's part, and
  /// `documents` of the whole rows.
  Positions<at::Tensor> positions(const at::Tensor& tokens,
                                  const std::vector<std::int64_t>& documents, at::ScalarType dtype,
                                  const std::optional<SequenceSplit>& split = {}) const {
    const auto part = split ? Part{split->offset(), split->length} : Part{0, tokens.size(1)};
    const auto angles =
        documents.empty() ? row_angles(tokens, part) : document_angles(tokens, documents, part);
    const auto both = angles.tile({2});
    const auto finish = [&](const at::Tensor& table) {
      return (amplitude_ == 1 ? table : table * amplitude_).to(dtype);
    };
    return {finish(both.cos()), finish(both.sin()), documents};
  }

 private:
  /// Where the tokens stand in their rows.
  struct Part {
    std::int64_t offset;
    std::int64_t row_length;
  };

  bool is_long(std::int64_t length) const {
    return long_frequencies_.defined() && static_cast<double>(length) > longest_short_;
  }

  at::Tensor row_angles(const at::Tensor& tokens, Part part) const {
    const auto frequencies =
        (is_long(part.row_length) ? long_frequencies_ : frequencies_).to(tokens.device());
    return torch::arange(part.offset, part.offset + tokens.size(1), frequencies.options())
               .unsqueeze(1) *
           frequencies;
  }

  /// Of [length, pairs] for one row, and otherwise of [batch, length, pairs].
  at::Tensor document_angles(const at::Tensor& tokens, const std::vector<std::int64_t>& documents,
                             Part part) const {
    const auto held = tokens.size(1);
    // The padding past the end of a row stays at position 0.
    std::vector<float> places(tokens.numel());
    std::vector<std::uint8_t> in_long(tokens.numel());
    std::int64_t token = 0;
    for (const auto length : documents) {
      const auto row = token / part.row_length;
      const auto start = (token % part.row_length) - part.offset;
      for (auto i = std::max<std::int64_t>(start, 0); i < std::min(start + length, held); ++i) {
        places[(row * held) + i] = static_cast<float>(i - start);
        in_long[(row * held) + i] = is_long(length) ? 1 : 0;
      }
      token += length;
    }
    const auto device = tokens.device();
    const auto column = [&](const auto& values, at::ScalarType type) {
      return detail::upload(std::as_bytes(std::span(values)), device).view(type).unsqueeze(1);
    };
    auto frequencies = frequencies_.to(device);
    if (long_frequencies_.defined())
      frequencies =
          torch::where(column(in_long, at::kBool), long_frequencies_.to(device), frequencies);
    const auto angles = column(places, at::kFloat) * frequencies;
    return tokens.size(0) == 1 ? angles : angles.unflatten(0, tokens.sizes());
  }

  double amplitude_;
  at::Tensor frequencies_;
  /// longrope's, for a sequence of more than `longest_short_` tokens.
  at::Tensor long_frequencies_;
  double longest_short_ = 0;
};

}  // namespace tandem::models
