#pragma once

#include <cstdint>

// The fused layers' loops for the CPU. Each takes one row of `width` elements, in fp32 or else
// bf16, and computes in fp32.
namespace tandem::detail::loops {

struct Row {
  bool bf16;
  std::int64_t width;
};

struct Gain {
  const void* values;
  float offset;
};

void norm(Row row, const void* x, Gain gain, float eps, void* y);
/// Adds to `d_gain`. With `recomputes` it leaves the norm's result in `dy`.
void norm_backward(Row row, const void* x, Gain gain, float eps, void* dy, bool recomputes,
                   void* dx, float* d_gain);

enum class Activation : std::uint8_t { kSilu, kGelu };

/// `x` and `dx` are twice as wide as the row.
void gate(Row row, Activation activation, const void* x, void* y);
void gate_backward(Row row, Activation activation, const void* x, void* dy, bool recomputes,
                   void* dx);

/// `gate` times `weight`.
void weighted_gate(Row row, Activation activation, const void* x, float weight, void* y);
/// It leaves the forward's result in `dy`, and returns the weight's gradient.
float weighted_gate_backward(Row row, Activation activation, const void* x, float weight, void* dy,
                             void* dx);

void add_to_sum(Row row, const void* x, float* sum);
void store_sum(Row row, const float* sum, void* y);

/// With `backward`, it applies the rotation's transpose.
void rotate(Row row, const void* x, const void* cos, const void* sin, bool backward, void* y);

/// As `kernels::LogitTransform`.
struct Transform {
  float scale;
  float cap;
};

/// Returns the loss; 0 for a negative target. Unless `scale` is null, the logits are replaced by
/// their gradient times that.
float cross_entropy(Row row, void* logits, std::int64_t target, const float* scale,
                    Transform transform);

}  // namespace tandem::detail::loops
