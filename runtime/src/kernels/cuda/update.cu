// The gradient's norm and the optimizers, over any number of slices in one launch. A block takes
// one chunk of one slice. They compute in fp32, and round bf16 stochastically.
//
// The optimizers spell out every fused multiply-add, so that the compiler cannot round whole
// vectors and the others differently.

struct Chunk : Span {
  Slice slice;
  /// Whether it consists of whole, aligned vectors.
  bool whole;
};

__device__ inline Chunk own_chunk(const Slices& slices) {
  const Slice slice = own_slice(slices);
  const Span span(blockIdx.x - slice.first_chunk, slice.count);
  return {span, slice,
          span.end % kVector == 0 && is_aligned(slice.gradients) && is_aligned(slice.weights) &&
              is_aligned(slice.state[0]) && is_aligned(slice.state[1]) &&
              is_aligned(slice.state[2])};
}

template <bool kWhole>
__device__ inline float sum_squares(const Chunk& chunk) {
  float sum = 0;
#pragma unroll 4
  for (Index at = chunk.begin + own_column(); at < chunk.end; at += kUsualThreads * kVector) {
    const Vector gradient = load<kWhole>(chunk.slice.gradients, at, chunk.end - at);
#pragma unroll
    for (const float value : gradient.at) sum += value * value;
  }
  return sum;
}

// Its blocks have exactly kUsualThreads.
TANDEM_KERNEL(squares, kUsualThreads, SquaresArguments) {
  const Chunk chunk = own_chunk(a.slices);
  float sum[1] = {chunk.whole ? sum_squares<true>(chunk) : sum_squares<false>(chunk)};
  reduce_block<Sum>(sum);
  if (threadIdx.x == 0) write(a.parts, blockIdx.x, sum[0]);
}

// One block, whose size is a power of two. The parts may be millions, so it sums in fp64.
TANDEM_KERNEL(total, kMostThreads, TotalArguments) {
  __shared__ double sums[kMostThreads];
  double sum = 0;
#pragma unroll 4
  for (Index i = threadIdx.x; i < a.count; i += blockDim.x) sum += read<float>(a.parts, i);
  sums[threadIdx.x] = sum;
  for (unsigned half = blockDim.x / 2; half > 0; half /= 2) {
    __syncthreads();  // the round before is done
    if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
  }
  if (threadIdx.x == 0) write(a.total, 0, sums[0]);
}

__device__ inline bool is_skipped(const UpdateArguments& update) {
  return read<float>(update.skip, 0) != 0;
}

/// As mix_keys.
__device__ inline Key key_of(const UpdateArguments& update, const Slice& slice) {
  return mix_bits(mix_bits(update.step_key) ^ slice.key);
}

// A thread for each slice. It is a launch of its own, since all of a slice's blocks read the count.
TANDEM_KERNEL(count_step, kUsualThreads, UpdateArguments) {
  const Index index = (Index{blockIdx.x} * blockDim.x) + threadIdx.x;
  if (index >= a.slices.count || is_skipped(a)) return;
  float* step = slice_at(a.slices, index).step;
  write(step, 0, read<float>(step, 0) + 1);
}

template <bool kWhole, bool kAmsGrad>
__device__ inline void adamw_chunk(const AdamWArguments& a, const Chunk& chunk) {
  const Slice& slice = chunk.slice;
  const Key key = key_of(a.update, slice);
  const float scale = 1 / read<float>(a.update.divisor, 0);
  const auto step = read<float>(slice.step, 0);
  const float rate = a.lr / -expm1f(step * a.beta1.logarithm);
  const float correction = 1 / sqrtf(-expm1f(step * a.beta2.logarithm));
#pragma unroll 1
  for (Index at = chunk.begin + own_column(); at < chunk.end; at += block_columns()) {
    const Index left = chunk.end - at;
    const Vector gradients = load<kWhole>(slice.gradients, at, left);
    Vector weights = load<kWhole>(slice.weights, at, left);
    Vector first = load<kWhole>(slice.state[0], at, left);
    Vector second = load<kWhole>(slice.state[1], at, left);
    Vector largest = kAmsGrad ? load<kWhole>(slice.state[2], at, left) : Vector{};
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const float gradient = gradients.at[i] * scale;
      first.at[i] = fmaf(a.beta1.value, first.at[i], a.beta1.complement * gradient);
      second.at[i] = fmaf(a.beta2.value, second.at[i], a.beta2.complement * gradient * gradient);
      largest.at[i] = kAmsGrad ? fmaxf(largest.at[i], second.at[i]) : second.at[i];
      weights.at[i] = fmaf(-a.decay, weights.at[i], weights.at[i]);
      weights.at[i] -= rate * first.at[i] / fmaf(sqrtf(largest.at[i]), correction, a.eps);
    }
    const Noise noise(key, slice.first + at);
    store<kWhole>(slice.weights, at, left, pack(weights, noise, 0));
    store<kWhole>(slice.state[0], at, left, pack(first, noise, 1));
    store<kWhole>(slice.state[1], at, left, pack(second, noise, 2));
    if (kAmsGrad) store<kWhole>(slice.state[2], at, left, pack(largest, noise, 3));
  }
}

TANDEM_KERNEL(adamw, kUsualThreads, AdamWArguments) {
  if (is_skipped(a.update)) return;
  const Chunk chunk = own_chunk(a.update.slices);
  if (chunk.slice.state[2] != nullptr) {
    chunk.whole ? adamw_chunk<true, true>(a, chunk) : adamw_chunk<false, true>(a, chunk);
  } else {
    chunk.whole ? adamw_chunk<true, false>(a, chunk) : adamw_chunk<false, false>(a, chunk);
  }
}

template <bool kWhole>
__device__ inline void sgd_chunk(const SgdArguments& a, const Chunk& chunk) {
  const Slice& slice = chunk.slice;
  const Key key = key_of(a.update, slice);
  const float scale = 1 / read<float>(a.update.divisor, 0);
  const bool has_momentum = slice.state[0] != nullptr;
#pragma unroll 1
  for (Index at = chunk.begin + own_column(); at < chunk.end; at += block_columns()) {
    const Index left = chunk.end - at;
    const Vector gradients = load<kWhole>(slice.gradients, at, left);
    Vector weights = load<kWhole>(slice.weights, at, left);
    Vector momentum = has_momentum ? load<kWhole>(slice.state[0], at, left) : Vector{};
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const float gradient = fmaf(gradients.at[i], scale, a.weight_decay * weights.at[i]);
      momentum.at[i] = fmaf(a.momentum, momentum.at[i], gradient);
      const float ahead = fmaf(a.momentum, momentum.at[i], gradient);
      weights.at[i] = fmaf(-a.lr, a.nesterov ? ahead : momentum.at[i], weights.at[i]);
    }
    const Noise noise(key, slice.first + at);
    store<kWhole>(slice.weights, at, left, pack(weights, noise, 0));
    if (has_momentum) store<kWhole>(slice.state[0], at, left, pack(momentum, noise, 1));
  }
}

TANDEM_KERNEL(sgd, kUsualThreads, SgdArguments) {
  if (is_skipped(a.update)) return;
  const Chunk chunk = own_chunk(a.update.slices);
  chunk.whole ? sgd_chunk<true>(a, chunk) : sgd_chunk<false>(a, chunk);
}

template <bool kWhole>
__device__ inline void muon_momentum_chunk(const SgdArguments& a, const Chunk& chunk) {
  const Slice& slice = chunk.slice;
  const Key key = key_of(a.update, slice);
  const float scale = 1 / read<float>(a.update.divisor, 0);
  const float share = 1 - a.momentum;
#pragma unroll 1
  for (Index at = chunk.begin + own_column(); at < chunk.end; at += block_columns()) {
    const Index left = chunk.end - at;
    Vector gradients = load<kWhole>(slice.gradients, at, left);
    Vector average = load<kWhole>(slice.state[0], at, left);
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const float added = share * scale * gradients.at[i];
      average.at[i] = fmaf(a.momentum, average.at[i], added);
      gradients.at[i] = a.nesterov ? fmaf(a.momentum, average.at[i], added) : average.at[i];
    }
    store<kWhole>(slice.gradients, at, left, gradients);
    store<kWhole>(slice.state[0], at, left, pack(average, Noise(key, slice.first + at), 1));
  }
}

TANDEM_KERNEL(muon_momentum, kUsualThreads, SgdArguments) {
  if (is_skipped(a.update)) return;
  const Chunk chunk = own_chunk(a.update.slices);
  chunk.whole ? muon_momentum_chunk<true>(a, chunk) : muon_momentum_chunk<false>(a, chunk);
}
