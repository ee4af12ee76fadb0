#pragma once

#include <torch/types.h>

#include <cstdint>
#include <span>
#include <vector>

#include "device/upload.h"
#include "models/decoder_forward.h"
#include "models/rope.h"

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
  /// fp32, whatever `dtype` is.
  Positions<at::Tensor> positions(const at::Tensor& tokens,
                                  const std::vector<std::int64_t>& documents,
                                  at::ScalarType dtype) const {
    const auto angles = documents.empty() ? row_angles(tokens) : document_angles(tokens, documents);
    const auto both = angles.tile({2});
    const auto finish = [&](const at::Tensor& table) {
      return (amplitude_ == 1 ? table : table * amplitude_).to(dtype);
    };
    return {finish(both.cos()), finish(both.sin()), documents};
  }

 private:
  bool is_long(std::int64_t length) const {
    return long_frequencies_.defined() && static_cast<double>(length) > longest_short_;
  }

  at::Tensor row_angles(const at::Tensor& tokens) const {
    const auto length = tokens.size(1);
    const auto frequencies =
        (is_long(length) ? long_frequencies_ : frequencies_).to(tokens.device());
    return torch::arange(length, frequencies.options()).unsqueeze(1) * frequencies;
  }

  /// Of [length, pairs] for one row, and otherwise of [batch, length, pairs].
  at::Tensor document_angles(const at::Tensor& tokens,
                             const std::vector<std::int64_t>& documents) const {
    std::vector<float> places;
    std::vector<std::uint8_t> in_long;
    for (const auto length : documents) {
      for (std::int64_t i = 0; i < length; ++i) places.push_back(static_cast<float>(i));
      in_long.insert(in_long.end(), length, is_long(length) ? 1 : 0);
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
