// From bf16 to E4M3, for matrices and for flat slices. All blocks have exactly kUsualThreads.

/// What an amax makes of the values. NaN if it is not finite, which then reaches every product.
__device__ inline float covered_range(float amax) {
  if (!(amax <= -kLowest)) return __uint_as_float(0x7fc00000U);
  return fmaxf(amax, kLeastAmax);
}

__device__ inline float scale_of(float amax) { return kLargestFp8 / covered_range(amax); }
__device__ inline float inverse_scale_of(float amax) { return covered_range(amax) / kLargestFp8; }

/// A vector in E4M3.
struct alignas(kVector) Bytes {
  unsigned at[kVector / 4];
};

__device__ inline Bytes to_bytes(const Vector& vector, float scale) {
  Bytes bytes{};
#pragma unroll
  for (int i = 0; i < kVector; i += 2)
    bytes.at[i / 4] |= to_e4m3_pair(vector.at[i] * scale, vector.at[i + 1] * scale)
                       << (8 * (i % 4));
  return bytes;
}

// A block takes a tile of a matrix, and each thread a patch of that: 4 rows of 16 bytes.
constexpr int kPatchRows = 4;
constexpr int kPatchesAcross = kTile / kVectorBytes;
static_assert(kPatchesAcross * kTile == kPatchRows * kUsualThreads);

struct Patch {
  __device__ explicit Patch(const Fp8Matrix& matrix)
      : tile_row(Index{blockIdx.x / matrix.tiles_across} * kTile),
        tile_column(Index{blockIdx.x % matrix.tiles_across} * kTile),
        across(threadIdx.x % kPatchesAcross),
        down(threadIdx.x / kPatchesAcross),
        row(tile_row + (Index{down} * kPatchRows)),
        column(tile_column + (Index{across} * kVectorBytes)),
        rows(column < matrix.width ? matrix.rows - row : 0) {}

  Index tile_row;
  Index tile_column;
  unsigned across;
  unsigned down;
  Index row;
  Index column;
  /// Its lines from this one on lie outside the matrix, and stay 0.
  Index rows;
  Words lines[kPatchRows] = {};
};

/// Four words as a square of bytes.
__device__ inline Words transposed(const Words& square) {
  const auto& [first, second, third, fourth] = square.at;
  const unsigned upper_left = __byte_perm(first, second, 0x5140);
  const unsigned upper_right = __byte_perm(first, second, 0x7362);
  const unsigned lower_left = __byte_perm(third, fourth, 0x5140);
  const unsigned lower_right = __byte_perm(third, fourth, 0x7362);
  return {{__byte_perm(upper_left, lower_left, 0x5410), __byte_perm(upper_left, lower_left, 0x7632),
           __byte_perm(upper_right, lower_right, 0x5410),
           __byte_perm(upper_right, lower_right, 0x7632)}};
}

__device__ inline void store_transposed(const Fp8Matrix& matrix, const Patch& patch) {
  // A line for each column. Its vectors are permuted by that column's patch, so that neither loop
  // has a conflict of banks.
  __shared__ Words tile[kTile][kPatchesAcross];
  const auto& lines = patch.lines;
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    const Words columns =
        transposed({{lines[0].at[word], lines[1].at[word], lines[2].at[word], lines[3].at[word]}});
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const unsigned column = (patch.across * kVectorBytes) + (4 * word) + i;
      tile[column][(patch.down / 4) ^ patch.across].at[patch.down % 4] = columns.at[i];
    }
  }
  __syncthreads();  // the tile is whole
  const Index row = patch.tile_row + (Index{patch.across} * kVectorBytes);
#pragma unroll
  for (int i = 0; i < kPatchRows; ++i) {
    const unsigned line = patch.down + (i * kTile / kPatchRows);
    const Words words = tile[line][patch.across ^ (line / kVectorBytes)];
    const Index column = patch.tile_column + line;
    if (row < matrix.padded_rows && column < matrix.width)
      write_words<unsigned char>(matrix.transposed, (column * matrix.padded_rows) + row, words);
  }
}

TANDEM_KERNEL(to_fp8, kUsualThreads, ToFp8Arguments) {
  const Fp8Matrix& matrix = a.matrix;
  Patch patch(matrix);
  // All loads are under way before the first is waited for.
  Words halves[kPatchRows][2] = {};
#pragma unroll
  for (int i = 0; i < kPatchRows; ++i) {
    if (i >= patch.rows) continue;
    const Index first = ((patch.row + i) * matrix.row_stride) + patch.column;
    halves[i][0] = load_words<true>(matrix.from, first, kVector);
    halves[i][1] = load_words<true>(matrix.from, first + kVector, kVector);
  }
  const auto amax = read<float>(a.amax, 0);
  if (blockIdx.x == 0 && threadIdx.x == 0) write(a.inverse_scale, 0, inverse_scale_of(amax));
  const float scale = scale_of(amax);
#pragma unroll
  for (int i = 0; i < kPatchRows; ++i) {
    if (i >= patch.rows) continue;
    const Bytes left = to_bytes(unpack(halves[i][0]), scale);
    const Bytes right = to_bytes(unpack(halves[i][1]), scale);
    patch.lines[i] = {{left.at[0], left.at[1], right.at[0], right.at[1]}};
    const Index first = ((patch.row + i) * matrix.width) + patch.column;
    if (a.straight != nullptr) write_words<unsigned char>(a.straight, first, patch.lines[i]);
  }
  if (matrix.transposed != nullptr) store_transposed(matrix, patch);
}

TANDEM_KERNEL(transpose_fp8, kUsualThreads, Fp8Matrix) {
  Patch patch(a);
#pragma unroll
  for (int i = 0; i < kPatchRows; ++i) {
    const Index first = ((patch.row + i) * a.row_stride) + patch.column;
    if (i < patch.rows) patch.lines[i] = read<Words, unsigned char>(a.from, first);
  }
  store_transposed(a, patch);
}

// For slices, a block takes a chunk.
struct Fp8Chunk : Span {
  Fp8Slice slice;
  /// Whether it consists of whole, aligned vectors.
  bool whole;
};

__device__ inline Fp8Chunk own_chunk(const Fp8SlicesArguments& a) {
  const Fp8Slice slice = own_slice(a.slices);
  const Span span(blockIdx.x - slice.first_chunk, slice.count);
  return {span, slice, span.end % kVector == 0 && is_aligned(slice.from) && is_aligned(slice.to)};
}

/// Calls `take(at, vector)` for each of the thread's vectors.
template <bool kWhole, bool kWide, typename Take>
__device__ inline void take_vectors(const Fp8Chunk& chunk, const Take& take) {
  // The compiler would not move a load ahead of a store.
  constexpr int kAtOnce = !kWhole ? 1 : kWide ? 2 : 4;
  constexpr Index kApart = Index{kUsualThreads} * kVector;
#pragma unroll 1
  for (Index first = chunk.begin + own_column(); first < chunk.end; first += kAtOnce * kApart) {
    Vector vectors[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const Index at = first + (i * kApart) < chunk.end ? first + (i * kApart) : first;
      vectors[i] = load_either<kWhole, kWide>(chunk.slice.from, at, chunk.end - at);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + (i * kApart) < chunk.end) take(first + (i * kApart), vectors[i]);
    }
  }
}

template <typename Take>
__device__ inline void take_vectors(const Fp8Chunk& chunk, bool is_wide, const Take& take) {
  if (chunk.whole) {
    is_wide ? take_vectors<true, true>(chunk, take) : take_vectors<true, false>(chunk, take);
  } else {
    is_wide ? take_vectors<false, true>(chunk, take) : take_vectors<false, false>(chunk, take);
  }
}

TANDEM_KERNEL(raise_amaxes, kUsualThreads, Fp8SlicesArguments) {
  const Fp8Chunk chunk = own_chunk(a);
  Amax amax(a.amaxes);
  take_vectors(chunk, a.is_wide, [&](Index /*at*/, const Vector& vector) { amax.include(vector); });
  amax.finish(chunk.slice.scale);
}

// It has one block even if there is no slice.
TANDEM_KERNEL(slices_to_fp8, kUsualThreads, Fp8SlicesArguments) {
  if (blockIdx.x == 0) {
#pragma unroll 1
    for (Index i = threadIdx.x; i < a.scales; i += kUsualThreads)
      write(a.inverse_scales, i, inverse_scale_of(read<float>(a.amaxes, i)));
  }
  if (a.slices.count == 0) return;
  const Fp8Chunk chunk = own_chunk(a);
  const float scale = scale_of(read<float>(a.amaxes, chunk.slice.scale));
  take_vectors(chunk, a.is_wide, [&](Index at, const Vector& vector) {
    const Bytes bytes = to_bytes(unpack(pack(vector)), scale);
    if (chunk.whole) return write(chunk.slice.to, at / kVector, bytes);
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const auto byte = static_cast<unsigned char>(bytes.at[i / 4] >> (8 * (i % 4)));
      if (at + i < chunk.end) write(chunk.slice.to, at + i, byte);
    }
  });
}
