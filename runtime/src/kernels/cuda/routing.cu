// The router's choice of experts, and its derivative.

__device__ inline float load_element(const void* base, Index index) {
  return load<false>(base, index, 1).at[0];
}

/// An expert and its logit. The logits' keys order as they do, with NaN above all others.
struct Candidate {
  __device__ static Candidate of(float logit, int expert) {
    const unsigned bits = logit == 0 ? 0 : __float_as_uint(logit);
    if (isnan(logit)) return {~0U, expert};
    return {bits >> 31 != 0 ? ~bits : bits | 0x80000000U, expert};
  }

  __device__ bool beats(const Candidate& other) const {
    return key > other.key || (key == other.key && expert < other.expert);
  }

  unsigned key;
  int expert;
};

__device__ inline unsigned exchange_bits(unsigned bits, int distance) {
  return __float_as_uint(__shfl_xor_sync(~0U, __uint_as_float(bits), distance));
}

/// The best of the token's experts that `last` beats. All lanes of the warp get it.
__device__ inline Candidate next_choice(const RouteArguments& a, Index token, int lane,
                                        const Candidate& last) {
  Candidate best = {0, 0};  // no logit has this key
  for (int expert = lane; expert < a.count; expert += kWarp) {
    const auto own = Candidate::of(load_element(a.logits, (token * a.count) + expert), expert);
    if (last.beats(own) && own.beats(best)) best = own;
  }
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    const Candidate other = {
        exchange_bits(best.key, distance),
        static_cast<int>(exchange_bits(static_cast<unsigned>(best.expert), distance))};
    if (other.beats(best)) best = other;
  }
  return best;
}

__device__ inline void route_token(const RouteArguments& a, Index token, int lane) {
  const Index of_logits = token * a.count;
  const Index of_choices = token * a.top_k;
  Candidate choice = {~0U, -1};
  float largest = 0;
  float total = 0;
#pragma unroll 1
  for (int place = 0; place < a.top_k; ++place) {
    choice = next_choice(a, token, lane, choice);
    const float logit = load_element(a.logits, of_logits + choice.expert);
    if (place == 0) largest = logit;
    const float share = __expf(logit - largest);
    total += share;
    if (place % kWarp != lane) continue;
    write(a.experts, of_choices + place, choice.expert);
    write(a.weights, of_choices + place, share);
  }
  if (!a.normalizes) {
    total = 0;
    for (int expert = lane; expert < a.count; expert += kWarp)
      total += __expf(load_element(a.logits, of_logits + expert) - largest);
    total = reduce_warp<Sum>(total);
  }
  // Each lane reads what it wrote itself. The total lies between 1 and the count of experts.
  for (Index i = of_choices + lane; i < of_choices + a.top_k; i += kWarp)
    write(a.weights, i, __fdividef(read<float>(a.weights, i), total));
}

// A warp takes a token.
TANDEM_KERNEL(route, kUsualThreads, RouteArguments) {
  const Index warps = blockDim.x / kWarp;
#pragma unroll 1
  for (Index token = (blockIdx.x * warps) + (threadIdx.x / kWarp); token < a.tokens;
       token += gridDim.x * warps) {
    route_token(a, token, static_cast<int>(threadIdx.x % kWarp));
  }
}

__device__ inline float logit_gradient(const RouteArguments& a, Index token, int expert) {
  const Index of_choices = token * a.top_k;
  float mean = 0;
  float probability = 0;
  float own = 0;
  for (Index i = of_choices; i < of_choices + a.top_k; ++i) {
    const float weight = read<float>(a.weights, i), d_weight = read<float>(a.d_weights, i);
    mean += weight * d_weight;
    if (read<int>(a.experts, i) != expert) continue;
    probability = weight;
    own = d_weight;
  }
  if (!a.normalizes) {
    // The first choice's weight is 1 / total.
    const float largest =
        load_element(a.logits, (token * a.count) + read<int>(a.experts, of_choices));
    probability = read<float>(a.weights, of_choices) *
                  __expf(load_element(a.logits, (token * a.count) + expert) - largest);
  }
  return probability * (own - mean);
}

// A block takes a token.
TANDEM_KERNEL(route_backward, kUsualThreads, RouteArguments) {
#pragma unroll 1
  for (Index token = blockIdx.x; token < a.tokens; token += gridDim.x) {
#pragma unroll 1
    for (Index expert = threadIdx.x; expert < a.count; expert += blockDim.x) {
      const Index index = (token * a.count) + expert;
      Vector gradient{};
      gradient.at[0] = logit_gradient(a, token, static_cast<int>(expert));
      if (a.d_other != nullptr) gradient.at[0] += load_element(a.d_other, index);
      store<false>(a.d_logits, index, 1, gradient);
    }
  }
}
