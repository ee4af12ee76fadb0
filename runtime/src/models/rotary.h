#pragma once

#include <torch/types.h>

#include <cstdint>

#include "models/decoder_forward.h"

namespace tandem::models {

/// For `length` positions. The angles are fp32, as `frequencies` is, whatever `dtype` is.
inline RotaryTables<at::Tensor> rotary_tables(const at::Tensor& frequencies, std::int64_t length,
                                              at::ScalarType dtype) {
  const auto angles =
      (torch::arange(length, frequencies.options()).unsqueeze(1) * frequencies).repeat({1, 2});
  return {angles.cos().to(dtype), angles.sin().to(dtype)};
}

}  // namespace tandem::models
