// Rotary positions for query and key, and the copy of the value, in one launch. The grid's x goes
// over the positions, and its y over the batch. A thread takes one vector from each half of a head,
// or one of the rest, which no table covers.

__device__ inline Index start_of(const Index (&strides)[3], Index batch, Index head,
                                 Index position) {
  return (batch * strides[0]) + (head * strides[1]) + (position * strides[2]);
}

template <bool kWhole>
__device__ inline void rotate_vectors(const RotaryArguments& a, Index batch, Index position,
                                      Index head, Index column, Index per_half, Amax& amax) {
  const Index queries = a.parts[0].count, keys = a.parts[1].count;
  const int part = (head >= queries ? 1 : 0) + (head >= queries + keys ? 1 : 0);
  head -= (part > 0 ? queries : 0) + (part > 1 ? keys : 0);
  const Heads& heads = a.parts[part];
  const Index left = a.half - column;
  const Index from = start_of(heads.from_strides, batch, head, position) + column;
  const Index to = start_of(heads.to_strides, batch, head, position) + column;
  if (left <= 0) {
    const Index past = column - (per_half * kVector), shift = (2 * a.half) + past - column;
    const Vector copied = load<kWhole>(heads.from, from + shift, a.rest - past);
    amax.include(copied);
    return store<kWhole>(heads.to, to + shift, a.rest - past, copied);
  }
  Vector low = load<kWhole>(heads.from, from, left);
  Vector high = load<kWhole>(heads.from, from + a.half, left);
  if (part < 2) {
    // The transpose swaps the halves of the sines, and their signs.
    const Index of_low = (batch * a.table_stride) + (2 * position * a.half) + column;
    const Index of_high = of_low + a.half;
    const Vector cos_low = load<kWhole>(a.cos, of_low, left);
    const Vector cos_high = load<kWhole>(a.cos, of_high, left);
    const Vector sin_low = load<kWhole>(a.sin, a.backward ? of_high : of_low, left);
    const Vector sin_high = load<kWhole>(a.sin, a.backward ? of_low : of_high, left);
    const float sign = a.backward ? -1 : 1;
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const float first = low.at[i], second = high.at[i];
      low.at[i] = (first * cos_low.at[i]) - (sign * second * sin_low.at[i]);
      high.at[i] = (second * cos_high.at[i]) + (sign * first * sin_high.at[i]);
    }
  }
  store<kWhole>(heads.to, to, left, low);
  store<kWhole>(heads.to, to + a.half, left, high);
  amax.include(low);
  amax.include(high);
}

template <bool kWhole>
__device__ inline void rotate_tokens(const RotaryArguments& a) {
  // A division of 64 bits would take longer than the rotation.
  const Index per_half = (a.half + kVector - 1) / kVector;
  const auto per_head = static_cast<unsigned>(per_half + ((a.rest + kVector - 1) / kVector));
  const Index items = per_head * (a.parts[0].count + a.parts[1].count + a.parts[2].count);
  Amax amax(a.amax);
#pragma unroll 1
  for (Index batch = blockIdx.y; batch < a.batch; batch += gridDim.y) {
#pragma unroll 1
    for (Index position = blockIdx.x; position < a.length; position += gridDim.x) {
#pragma unroll 1
      for (unsigned item = threadIdx.x; item < items; item += blockDim.x)
        rotate_vectors<kWhole>(a, batch, position, item / per_head,
                               Index{item % per_head} * kVector, per_half, amax);
    }
  }
  amax.finish();
}

TANDEM_KERNEL(rotary, kUsualThreads, RotaryArguments) { rotate_tokens<true>(a); }

// For heads that are not aligned. It needs twice the registers.
TANDEM_KERNEL(rotary_general, kUsualThreads, RotaryArguments) { rotate_tokens<false>(a); }
