// RMSNorm of query and key, their rotation, and the copy of the value, in one launch. All is
// aligned, and rotated halves are whole vectors.
//
// The grid's y goes over pieces of a token's query, key and value, and its x over the tokens. A
// thread keeps the same vector of every token that it takes, and so its own gain and gain gradient.

/// A thread's vector.
struct HeadPlace {
  const NormedHeads& heads;
  /// Within the query, the key or the value.
  int column;
  /// Within its head.
  int within;
  /// How far away the elements are that the rotation pairs it with; 0 for none.
  int partner;
  bool exists;
};

__device__ inline HeadPlace own_place(const QkNormArguments& a) {
  const int piece = static_cast<int>(blockIdx.y);
  const int part =
      (piece >= a.parts[1].first_piece ? 1 : 0) + (piece >= a.parts[2].first_piece ? 1 : 0);
  const NormedHeads& heads = a.parts[part];
  const int column =
      static_cast<int>(((piece - heads.first_piece) * blockDim.x) + threadIdx.x) * kVector;
  const int within = column % a.size;
  const int partner = within < a.half ? a.half : -a.half;
  return {heads, column, within, within < 2 * a.half ? partner : 0, column < heads.width};
}

/// Where a token has the thread's vector: in the joined tensor, in the heads, and in the tables.
struct TokenPlace {
  Index joined;
  Index heads;
  Index table;
};

__device__ inline TokenPlace token_place(const QkNormArguments& a, const HeadPlace& own,
                                         unsigned token) {
  const unsigned batch = token / a.length, position = token % a.length;
  const auto& strides = own.heads.strides;
  return {(Index{token} * a.channels) + own.heads.first_column + own.column,
          (batch * strides[0]) + (own.column / a.size * strides[1]) + (position * strides[2]) +
              own.within,
          (batch * a.table_stride) + (Index{position} * 2 * a.half) + own.within};
}

__device__ inline Words load_gain(const HeadPlace& own, int distance) {
  if (!own.exists || own.heads.gain == nullptr) return {};
  return load_words<true>(own.heads.gain, (own.column % own.heads.span) + distance, kVector);
}

/// Over the threads that share a norm: a head's neighbouring lanes, or the whole block.
template <int kCount>
__device__ inline void sum_over_span(const QkNormArguments& a, float (&sums)[kCount]) {
  if (a.lanes == 0) return reduce_block<Sum>(sums);
#pragma unroll 1
  for (int distance = a.lanes / 2; distance > 0; distance /= 2) {
#pragma unroll
    for (float& sum : sums) sum += __shfl_xor_sync(~0U, sum, distance);
  }
}

/// `mine * cos + other * sin`, with the sines `distance` away and times `sign`.
__device__ inline Vector turned(const QkNormArguments& a, Index table, int distance, float sign,
                                Vector mine, const Vector& other) {
  const Vector cos = load<true>(a.cos, table, kVector);
  const Vector sin = load<true>(a.sin, table + distance, kVector);
#pragma unroll
  for (int i = 0; i < kVector; ++i)
    mine.at[i] = (mine.at[i] * cos.at[i]) + (sign * other.at[i] * sin.at[i]);
  return mine;
}

__device__ inline Vector gained(Vector x, const Words& gain, float offset) {
  const Vector factors = unpack(gain);
#pragma unroll
  for (int i = 0; i < kVector; ++i) x.at[i] *= factors.at[i] + offset;
  return x;
}

TANDEM_KERNEL(qk_norm, kMostThreads, QkNormArguments) {
  const HeadPlace own = own_place(a);
  const Words gain = load_gain(own, 0), other_gain = load_gain(own, own.partner);
#pragma unroll 1
  for (unsigned token = blockIdx.x; token < a.tokens; token += gridDim.x) {
    const TokenPlace here = token_place(a, own, token);
    Vector y = own.exists ? load<true>(a.joined, here.joined, kVector) : Vector{};
    if (own.heads.gain != nullptr) {
      float squares[1] = {0};
#pragma unroll
      for (const float value : y.at) squares[0] += value * value;
      y = gained(y, gain, a.gain_offset);
      if (own.exists && own.partner != 0) {
        const Vector other = load<true>(a.joined, here.joined + own.partner, kVector);
        y = turned(a, here.table, 0, own.partner > 0 ? -1 : 1, y,
                   gained(other, other_gain, a.gain_offset));
      }
      sum_over_span(a, squares);
      const float scale = inverse_rms(squares[0], own.heads.span, a.eps);
#pragma unroll
      for (float& value : y.at) value *= scale;
    }
    if (own.exists) store<true>(own.heads.heads, here.heads, kVector, y);
  }
}

/// From the gradient of a vector's result to that of its input.
__device__ inline Vector differentiate_head(const QkNormArguments& a, const HeadPlace& own,
                                            const TokenPlace& here, const Words& gain, Vector dy,
                                            Vector& d_gain) {
  const Words input = own.exists ? load_words<true>(a.joined, here.joined, kVector) : Words{};
  if (own.exists && own.partner != 0) {
    dy = turned(a, here.table, own.partner, own.partner > 0 ? 1 : -1, dy,
                load<true>(own.heads.heads, here.heads + own.partner, kVector));
  }
  const Vector x = unpack(input), factors = unpack(gain);
  float sums[2] = {0, 0};
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    sums[0] += x.at[i] * x.at[i];
    sums[1] += dy.at[i] * (factors.at[i] + a.gain_offset) * x.at[i];
  }
  sum_over_span(a, sums);
  const float scale = inverse_rms(sums[0], own.heads.span, a.eps);
  const float along = sums[1] * scale / static_cast<float>(own.heads.span);
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    const float unit = x.at[i] * scale;
    d_gain.at[i] += dy.at[i] * unit;
    dy.at[i] = ((dy.at[i] * (factors.at[i] + a.gain_offset)) - (unit * along)) * scale;
  }
  return dy;
}

TANDEM_KERNEL(qk_norm_backward, kMostThreads, QkNormArguments) {
  const HeadPlace own = own_place(a);
  Vector d_gain{};
  Amax amax(a.amax);
#pragma unroll 1
  for (unsigned token = blockIdx.x; token < a.tokens; token += gridDim.x) {
    const TokenPlace here = token_place(a, own, token);
    Vector gradient = own.exists ? load<true>(own.heads.heads, here.heads, kVector) : Vector{};
    if (own.heads.gain != nullptr)
      gradient = differentiate_head(a, own, here, load_gain(own, 0), gradient, d_gain);
    if (!own.exists) continue;
    store<true>(a.d_joined, here.joined, kVector, gradient);
    amax.include(gradient);
  }
  amax.finish();
  if (!own.exists || own.heads.d_gain_parts == nullptr) return;
  const Index first = (Index{blockIdx.x} * own.heads.width) + own.column;
#pragma unroll
  for (int i = 0; i < kVector; ++i) write(own.heads.d_gain_parts, first + i, d_gain.at[i]);
}
