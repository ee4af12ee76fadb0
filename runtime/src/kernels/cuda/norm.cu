// RMSNorm, with the residual sum before it. A block takes a row at a time.
//
// Where rows are aligned and the block has a thread for each vector, a row stays in registers and
// is read once. The general kernels take all other rows, and read them twice. They are kernels of
// their own, as a kernel gets the registers that its greediest path needs.

/// Returns what is to be normalised, and adds its squares to `squares`.
template <bool kWhole>
__device__ inline Vector take_input(const NormArguments& a, Index start, Index column, bool adds,
                                    float& squares) {
  const Index left = a.width - column;
  const Words words = load_words<kWhole>(a.x, start + column, left);
  const Words branch = adds ? load_words<kWhole>(a.branch, start + column, left) : Words{};
  Vector x = unpack(words);
  if (adds) {
    const Vector other = unpack(branch);
#pragma unroll
    for (int i = 0; i < kVector; ++i) x.at[i] += other.at[i];
    store<kWhole>(a.sum, start + column, left, x);
    x = unpack(pack(x));  // backward will see the rounded sum
  }
#pragma unroll
  for (const float value : x.at) squares += value * value;
  return x;
}

template <bool kWhole>
__device__ inline void store_normed(const NormArguments& a, Index start, Index column, Vector x,
                                    float scale, Amax& amax) {
  const Vector gain = load<kWhole>(a.gain, column, a.width - column);
#pragma unroll
  for (int i = 0; i < kVector; ++i) x.at[i] = x.at[i] * scale * (gain.at[i] + a.gain_offset);
  store<kWhole>(a.y, start + column, a.width - column, x);
  amax.include(x);
}

TANDEM_KERNEL(norm, kMostThreads, NormArguments) {
  const bool has_column = own_column() < a.width;
  Amax amax(a.amax);
#pragma unroll 1
  for (Index row = blockIdx.x; row < a.rows; row += gridDim.x) {
    const Index start = row * a.width;
    float squares[1] = {0};
    Vector x{};
    if (has_column) x = take_input<true>(a, start, own_column(), a.branch != nullptr, squares[0]);
    reduce_block<Sum>(squares);
    if (has_column)
      store_normed<true>(a, start, own_column(), x, inverse_rms(squares[0], a.width, a.eps), amax);
  }
  amax.finish();
}

template <bool kWhole>
__device__ inline void normalise_row(const NormArguments& a, Index start, Amax& amax) {
  const bool adds = a.branch != nullptr;
  float squares[1] = {0};
#pragma unroll 1
  for (Index column = own_column(); column < a.width; column += block_columns())
    take_input<kWhole>(a, start, column, adds, squares[0]);
  reduce_block<Sum>(squares);
  const float scale = inverse_rms(squares[0], a.width, a.eps);
#pragma unroll 1
  for (Index column = own_column(); column < a.width; column += block_columns()) {
    const Vector x = load<kWhole>(adds ? a.sum : a.x, start + column, a.width - column);
    store_normed<kWhole>(a, start, column, x, scale, amax);
  }
}

TANDEM_KERNEL(norm_general, kUsualThreads, NormArguments) {
  Amax amax(a.amax);
  for (Index row = blockIdx.x; row < a.rows; row += gridDim.x) {
    const Index start = row * a.width;
    a.aligned ? normalise_row<true>(a, start, amax) : normalise_row<false>(a, start, amax);
  }
  amax.finish();
}

/// Backward's inputs at one place, still packed, as registers are short.
struct NormInputs {
  Words x;
  Words dy;
  Words gain;
  Words d_stream;
};

template <bool kWhole>
__device__ inline NormInputs load_inputs(const NormBackwardArguments& a, Index start, Index column,
                                         bool with_stream) {
  const Index left = a.width - column;
  return {load_words<kWhole>(a.x, start + column, left),
          load_words<kWhole>(a.dy, start + column, left), load_words<kWhole>(a.gain, column, left),
          with_stream ? load_words<kWhole>(a.d_stream, start + column, left) : Words{}};
}

/// Adds to the row's sums of x * x and of dy * gain * x.
__device__ inline void add_to_sums(const NormInputs& in, float gain_offset, float (&sums)[2]) {
  const Vector x = unpack(in.x), dy = unpack(in.dy), gain = unpack(in.gain);
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    sums[0] += x.at[i] * x.at[i];
    sums[1] += dy.at[i] * (gain.at[i] + gain_offset) * x.at[i];
  }
}

template <bool kWhole>
__device__ inline void store_gradients(const NormBackwardArguments& a, Index start, Index column,
                                       const NormInputs& in, const float (&sums)[2], Vector& d_gain,
                                       Amax& amax) {
  const float scale = inverse_rms(sums[0], a.width, a.eps);
  const float along = sums[1] * scale / static_cast<float>(a.width);
  const Vector dy = unpack(in.dy), gain = unpack(in.gain);
  Vector x = unpack(in.x), dx = unpack(in.d_stream);
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    const float unit = x.at[i] * scale, factor = gain.at[i] + a.gain_offset;
    d_gain.at[i] += dy.at[i] * unit;
    dx.at[i] += ((dy.at[i] * factor) - (unit * along)) * scale;
    x.at[i] = unit * factor;
  }
  store<kWhole>(a.dx, start + column, a.width - column, dx);
  amax.include(dx);
  if (a.recomputes) store<kWhole>(a.dy, start + column, a.width - column, x);
}

__device__ inline void store_gain_part(const NormBackwardArguments& a, Index column,
                                       const Vector& d_gain, bool adds) {
  if (a.d_gain_parts == nullptr) return;
  const Index first = (blockIdx.x * a.width) + column;
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    if (column + i >= a.width) continue;
    const float earlier = adds ? read<float>(a.d_gain_parts, first + i) : 0;
    write(a.d_gain_parts, first + i, earlier + d_gain.at[i]);
  }
}

// There are no more blocks than rows. Each sums the gain's gradient over its own, without atomics.
TANDEM_KERNEL(norm_backward, kMostThreads, NormBackwardArguments) {
  const bool has_column = own_column() < a.width;
  Vector d_gain{};
  Amax amax(a.amax);
#pragma unroll 1
  for (Index row = blockIdx.x; row < a.rows; row += gridDim.x) {
    NormInputs in{};
    if (has_column) in = load_inputs<true>(a, row * a.width, own_column(), a.d_stream != nullptr);
    float sums[2] = {0, 0};
    add_to_sums(in, a.gain_offset, sums);
    reduce_block<Sum>(sums);
    if (has_column) store_gradients<true>(a, row * a.width, own_column(), in, sums, d_gain, amax);
  }
  store_gain_part(a, own_column(), d_gain, false);
  amax.finish();
}

template <bool kWhole>
__device__ inline void differentiate_row(const NormBackwardArguments& a, Index row, Amax& amax) {
  const Index start = row * a.width;
  float sums[2] = {0, 0};
#pragma unroll 1
  for (Index column = own_column(); column < a.width; column += block_columns())
    add_to_sums(load_inputs<kWhole>(a, start, column, false), a.gain_offset, sums);
  reduce_block<Sum>(sums);
#pragma unroll 1
  for (Index column = own_column(); column < a.width; column += block_columns()) {
    const NormInputs in = load_inputs<kWhole>(a, start, column, a.d_stream != nullptr);
    Vector d_gain{};
    store_gradients<kWhole>(a, start, column, in, sums, d_gain, amax);
    store_gain_part(a, column, d_gain, row != blockIdx.x);
  }
}

TANDEM_KERNEL(norm_backward_general, kUsualThreads, NormBackwardArguments) {
  Amax amax(a.amax);
  for (Index row = blockIdx.x; row < a.rows; row += gridDim.x)
    a.aligned ? differentiate_row<true>(a, row, amax) : differentiate_row<false>(a, row, amax);
  amax.finish();
}

// A block for every 32 columns, whose warps share out the rows.
TANDEM_KERNEL(column_sums, kMostThreads, ColumnSumArguments) {
  __shared__ float of_warps[kWarp][kWarp];
  const unsigned lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  const Index column = (Index{blockIdx.x} * kWarp) + lane;
  float sum = 0;
  if (column < a.width) {
#pragma unroll 8
    for (Index row = warp; row < a.rows; row += warps)
      sum += read<float>(a.parts, (row * a.width) + column);
  }
  of_warps[warp][lane] = sum;
  __syncthreads();  // all rows are in
  if (warp != 0 || column >= a.width) return;
  for (unsigned other = 1; other < warps; ++other) sum += of_warps[other][lane];
  write(a.sums, column, a.adds ? read<float>(a.sums, column) + sum : sum);
}
