#include "kernels/cpu/loops.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "kernels/cpu/cloned.h"

namespace tandem::detail::loops {
namespace {

using Index = std::int64_t;

struct Float {
  static float get(const void* row, Index i) { return static_cast<const float*>(row)[i]; }
  static void put(void* row, Index i, float value) { static_cast<float*>(row)[i] = value; }
};

struct BFloat16 {
  static float get(const void* row, Index i) {
    return std::bit_cast<float>(std::uint32_t{static_cast<const std::uint16_t*>(row)[i]} << 16);
  }
  // To the nearest, ties to even. The carry could turn a NaN into a number.
  static void put(void* row, Index i, float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    const std::uint32_t rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
    static_cast<std::uint16_t*>(row)[i] = std::isnan(value) ? 0x7fc0 : rounded;
  }
};

template <typename Loop>
auto in_format(Row row, const Loop& loop) {
  return row.bf16 ? loop(BFloat16()) : loop(Float());
}

// 2^n e^r with a short series for the second, which unlike std::exp is vectorised. It is 0 far
// below 0, stays finite far above, and passes NaN on.
float exponential(float x) {
  constexpr float kRounder = 0x1.8p23F;
  constexpr float kLog2High = 0x1.62e4p-1F;  // short, so that its multiples are exact
  constexpr float kLog2Low = 0x1.7f7d1cp-20F;
  const float within = x > 88 ? 88 : x;
  const float shifted = (within * 0x1.715476p0F) + kRounder;
  const float n = shifted - kRounder;
  const float r = within - (n * kLog2High) - (n * kLog2Low);
  const float r2 = r * r;
  const float low = 0.5F + (r * (1.F / 6));
  const float middle = (1.F / 24) + (r * (1.F / 120));
  const float high = (1.F / 720) + (r * (1.F / 5040));
  const float series = 1 + (r + (r2 * (low + (r2 * (middle + (r2 * high))))));
  const auto power = std::bit_cast<float>((std::bit_cast<std::uint32_t>(shifted) + 127) << 23);
  return x < -87 ? 0 : series * power;
}

float sigmoid(float x) { return 1 / (1 + exponential(-x)); }

// An activation is x * sigmoid(inner(x)), and `slope` is the derivative of `inner`.
struct Silu {
  static float inner(float x) { return x; }
  static float slope(float /*x*/) { return 1; }
};

// 2 sqrt(2 / pi) (x + 0.044715 x^3), since (1 + tanh(u)) / 2 is sigmoid(2 u).
struct Gelu {
  static float inner(float x) { return x * (1.5957691216F + (0.0713548163F * x * x)); }
  static float slope(float x) { return 1.5957691216F + (0.2140644488F * x * x); }
};

template <typename Loop>
void in_format(Row row, Activation activation, const Loop& loop) {
  in_format(row, [&](auto format) {
    activation == Activation::kSilu ? loop(format, Silu()) : loop(format, Gelu());
  });
}

template <typename F>
float gain_at(Gain gain, Index i) {
  return F::get(gain.values, i) + gain.offset;
}

// Of `term(i)`, in short pieces so that a long row loses no digits.
template <typename Term>
float sum_of(Index width, const Term& term) {
  constexpr Index kPiece = 1024;
  double total = 0;
  for (Index start = 0; start < width; start += kPiece) {
    const Index end = std::min(width, start + kPiece);
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (Index i = start; i < end; ++i) sum += term(i);
    total += sum;
  }
  return static_cast<float>(total);
}

template <typename F>
float inverse_rms(Index width, const void* x, float eps) {
  const float squares = sum_of(width, [=](Index i) { return F::get(x, i) * F::get(x, i); });
  return 1 / std::sqrt((squares / static_cast<float>(width)) + eps);
}

}  // namespace

TANDEM_CLONED void norm(Row row, const void* x, Gain gain, float eps, void* y) {
  in_format(row, [=]<typename F>(F) {
    const float scale = inverse_rms<F>(row.width, x, eps);
#pragma omp simd
    for (Index i = 0; i < row.width; ++i) F::put(y, i, F::get(x, i) * scale * gain_at<F>(gain, i));
  });
}

TANDEM_CLONED void norm_backward(Row row, const void* x, Gain gain, float eps, void* dy,
                                 bool recomputes, void* dx, float* d_gain) {
  in_format(row, [=]<typename F>(F) {
    const float scale = inverse_rms<F>(row.width, x, eps);
    const auto term = [=](Index i) { return F::get(dy, i) * gain_at<F>(gain, i) * F::get(x, i); };
    const float along = sum_of(row.width, term) * scale / static_cast<float>(row.width);
#pragma omp simd
    for (Index i = 0; i < row.width; ++i) {
      const float unit = F::get(x, i) * scale;
      d_gain[i] += F::get(dy, i) * unit;
      F::put(dx, i, ((F::get(dy, i) * gain_at<F>(gain, i)) - (unit * along)) * scale);
    }
    if (!recomputes) return;
#pragma omp simd
    for (Index i = 0; i < row.width; ++i) F::put(dy, i, F::get(x, i) * scale * gain_at<F>(gain, i));
  });
}

TANDEM_CLONED void gate(Row row, Activation activation, const void* x, void* y) {
  in_format(row, activation, [=]<typename F, typename A>(F, A) {
#pragma omp simd
    for (Index i = 0; i < row.width; ++i) {
      const float input = F::get(x, i);
      F::put(y, i, input * sigmoid(A::inner(input)) * F::get(x, row.width + i));
    }
  });
}

TANDEM_CLONED void gate_backward(Row row, Activation activation, const void* x, void* dy,
                                 bool recomputes, void* dx) {
  in_format(row, activation, [=]<typename F, typename A>(F, A) {
    const auto loop = [=](auto recomputing) {
#pragma omp simd
      for (Index i = 0; i < row.width; ++i) {
        const float input = F::get(x, i);
        const float up = F::get(x, row.width + i);
        const float open = sigmoid(A::inner(input));
        const float gradient = F::get(dy, i);
        F::put(dx, i, gradient * up * open * (1 + (input * A::slope(input) * (1 - open))));
        F::put(dx, row.width + i, gradient * (input * open));
        if (recomputing) F::put(dy, i, input * open * up);
      }
    };
    recomputes ? loop(std::true_type()) : loop(std::false_type());
  });
}

TANDEM_CLONED void weighted_gate(Row row, Activation activation, const void* x, float weight,
                                 void* y) {
  in_format(row, activation, [=]<typename F, typename A>(F, A) {
#pragma omp simd
    for (Index i = 0; i < row.width; ++i) {
      const float gate = F::get(x, i);
      F::put(y, i, gate * sigmoid(A::inner(gate)) * F::get(x, row.width + i) * weight);
    }
  });
}

TANDEM_CLONED float weighted_gate_backward(Row row, Activation activation, const void* x,
                                           float weight, void* dy, void* dx) {
  float d_weight = 0;
  in_format(row, activation, [=, &d_weight]<typename F, typename A>(F, A) {
    d_weight = sum_of(row.width, [=](Index i) {
      const float gate = F::get(x, i), up = F::get(x, row.width + i), gradient = F::get(dy, i);
      const float open = sigmoid(A::inner(gate));
      const float y = gate * open * up;
      F::put(dx, i, gradient * weight * up * open * (1 + (gate * A::slope(gate) * (1 - open))));
      F::put(dx, row.width + i, gradient * weight * gate * open);
      F::put(dy, i, y * weight);
      return gradient * y;
    });
  });
  return d_weight;
}

TANDEM_CLONED void add_to_sum(Row row, const void* x, float* sum) {
  in_format(row, [=]<typename F>(F) {
#pragma omp simd
    for (Index i = 0; i < row.width; ++i) sum[i] += F::get(x, i);
  });
}

TANDEM_CLONED void store_sum(Row row, const float* sum, void* y) {
  in_format(row, [=]<typename F>(F) {
#pragma omp simd
    for (Index i = 0; i < row.width; ++i) F::put(y, i, sum[i]);
  });
}

TANDEM_CLONED void rotate(Row row, const void* x, const void* cos, const void* sin, bool backward,
                          void* y) {
  in_format(row, [=]<typename F>(F) {
    const Index half = row.width / 2;
    const Index of_first = backward ? half : 0;
    const float sign = backward ? -1 : 1;
#pragma omp simd
    for (Index i = 0; i < half; ++i) {
      const float first = F::get(x, i);
      const float second = F::get(x, half + i);
      F::put(y, i, (first * F::get(cos, i)) - (sign * second * F::get(sin, of_first + i)));
      F::put(y, half + i,
             (second * F::get(cos, half + i)) + (sign * first * F::get(sin, half - of_first + i)));
    }
  });
}

TANDEM_CLONED float cross_entropy(Row row, void* logits, Index target, const float* scale,
                                  Transform transform) {
  if (target < 0) {
    if (scale != nullptr) std::memset(logits, 0, row.width * (row.bf16 ? 2 : 4));
    return 0;
  }
  const auto run = [=]<typename F>(F, auto is_capped) {
    const auto bent = [=](Index i) {
      return std::tanh(F::get(logits, i) * transform.scale / transform.cap);
    };
    const auto logit = [=](Index i) {
      return is_capped ? transform.cap * bent(i) : F::get(logits, i) * transform.scale;
    };
    const auto slope = [=](Index i) { return is_capped ? 1 - (bent(i) * bent(i)) : 1; };
    float top = -std::numeric_limits<float>::infinity();
#pragma omp simd reduction(max : top)
    for (Index i = 0; i < row.width; ++i) top = logit(i) > top ? logit(i) : top;
    const auto odds = [=](Index i) { return exponential(logit(i) - top); };
    const float total = sum_of(row.width, odds);
    const float loss = std::log(total) - (logit(target) - top);
    if (scale == nullptr) return loss;
    const float factor = *scale * transform.scale / total;
    const float at_target = (odds(target) - total) * factor * slope(target);
#pragma omp simd
    for (Index i = 0; i < row.width; ++i) F::put(logits, i, odds(i) * factor * slope(i));
    F::put(logits, target, at_target);
    return loss;
  };
  return in_format(row, [=](auto format) {
    return transform.cap > 0 ? run(format, std::true_type()) : run(format, std::false_type());
  });
}

}  // namespace tandem::detail::loops
