#pragma once

// What the host hands to each kernel. NVRTC reads this file too, so it includes nothing.
//
// Untyped pointers lead to elements of the format that the kernel was compiled for. A thread takes
// them a vector at a time. `aligned` promises that every row starts at a vector's boundary.
// Unless it is null, `amax` is raised to the largest magnitude in the result, or in `dx`.
namespace tandem::detail::cuda {

using Index = long long;
using Key = unsigned long long;

inline constexpr int kWarp = 32;
inline constexpr int kVectorBytes = 16;
inline constexpr int kMostThreads = 1024;
/// Of the kernels whose blocks need not cover a whole row.
inline constexpr int kUsualThreads = 256;

struct NormArguments {
  const void* x;
  /// Unless it is null, `sum` gets x + branch, and that is normalised.
  const void* branch;
  void* sum;
  const void* gain;
  void* y;
  Index rows;
  Index width;
  float eps;
  bool aligned;
  float gain_offset;
  float* amax;
};

struct NormBackwardArguments {
  const void* x;
  const void* gain;
  /// With `recomputes` it is left holding the norm's result.
  void* dy;
  /// Unless it is null, it is added to `dx`.
  const void* d_stream;
  void* dx;
  /// [blocks, width]: each block's part of the gain's gradient. Null if none is wanted.
  float* d_gain_parts;
  Index rows;
  Index width;
  float eps;
  bool recomputes;
  bool aligned;
  float gain_offset;
  float* amax;
};

struct ColumnSumArguments {
  const float* parts;
  float* sums;
  Index rows;
  Index width;
  bool adds;
};

struct GateArguments {
  /// [rows, 2 * width], as is `dx`.
  const void* x;
  /// The result. Backward finds its gradient here, and with `recomputes` leaves the result.
  void* y;
  void* dx;
  Index rows;
  Index width;
  bool recomputes;
  bool aligned;
  float* amax;
};

struct Heads {
  const void* from;
  void* to;
  /// Between batch entries, heads and positions.
  Index from_strides[3];
  Index to_strides[3];
  Index count;
};

struct RotaryArguments {
  /// The first two are rotated, and the third is copied.
  Heads parts[3];
  /// [length, 2 * half], for each batch entry unless `table_stride` is 0.
  const void* cos;
  const void* sin;
  Index table_stride;
  Index batch;
  Index length;
  Index half;
  /// The elements of a head that follow its two halves, and are only copied.
  Index rest;
  bool backward;
  float* amax;
};

/// The query, the key or the value.
struct NormedHeads {
  /// The result, or in backward its gradient.
  void* heads;
  /// Between its batch entries, heads and positions.
  Index strides[3];
  /// [span], which is how many elements share a norm. Null for the value.
  const void* gain;
  /// [blocks along x, width]: their parts of the gain's gradient. Null if none is wanted.
  float* d_gain_parts;
  int span;
  int width;
  /// In the joined tensor, and along the grid's y.
  int first_column;
  int first_piece;
};

struct QkNormArguments {
  /// [tokens, channels]
  const void* joined;
  void* d_joined;
  NormedHeads parts[3];
  /// As in RotaryArguments.
  const void* cos;
  const void* sin;
  Index table_stride;
  unsigned tokens;
  unsigned length;
  int channels;
  int size;
  int half;
  /// The vectors of a span, a power of two within a warp; or 0, and a block covers one span.
  int lanes;
  float eps;
  float gain_offset;
  /// Only for backward.
  float* amax;
};

struct CrossEntropyArguments {
  void* logits;
  const Index* targets;
  /// Unless it is null, the logits are replaced by their gradient times these.
  const float* scales;
  float* losses;
  Index rows;
  Index classes;
  Index row_stride;
  Index ignore_index;
  bool aligned;
  /// For cross_entropy_scaled, as in LogitTransform.
  float logit_scale;
  float cap;
};

struct RouteArguments {
  /// [tokens, count]
  const void* logits;
  /// [tokens, top_k], as is `d_weights`.
  int* experts;
  float* weights;
  Index tokens;
  int count;
  int top_k;
  bool normalizes;
  /// The rest is for backward. Unless it is null, `d_other` is added to `d_logits`.
  const float* d_weights;
  const void* d_other;
  void* d_logits;
};

/// A block takes kUsualThreads choices. The rest is as in SortedChoices and ExpertRanges.
struct SortArguments {
  const int* experts;
  int* rows;
  int* choices;
  int* ends;
  /// [groups, blocks]: each block's choices of a group, and then those of the blocks before it.
  int* parts;
  /// [groups]
  int* totals;
  int count;
  int blocks;
  int top_k;
  int groups;
  int first;
  int span;
};

/// From tokens to their rows, or back.
struct DispatchArguments {
  const void* from;
  void* to;
  /// [tokens, top_k], where -1 is none.
  const int* rows;
  /// Unless it is null, combine adds it.
  const void* base;
  Index tokens;
  Index width;
  int top_k;
  bool aligned;
};

struct ExpertGateArguments {
  /// Backward always recomputes.
  GateArguments gate;
  const int* choices;
  const float* weights;
  float* d_weights;
  bool gelu;
};

struct StoreGradientArguments {
  /// [groups, count]
  const void* from;
  /// fp32 if `is_wide`.
  void* to;
  const int* ends;
  Index groups;
  Index count;
  bool is_wide;
  bool adds;
  bool aligned;
};

/// The elements of a slice that one block takes.
inline constexpr Index kChunk = 16384;

/// So many slices fit into a launch's arguments.
inline constexpr int kFewSlices = 40;

/// The tensors of one launch, none of them empty.
template <typename Entry>
struct SliceList {
  /// In device memory; or null, and they are in `few`.
  const Entry* table;
  Index count;
  Entry few[kFewSlices];
};

/// What a kernel does not use is null.
struct Slice {
  void* gradients;
  void* weights;
  /// AdamW's two moments and AMSGrad's maximum, or SGD's momentum.
  void* state[3];
  float* step;
  Index count;
  /// The chunks of all slices before it.
  Index first_chunk;
  /// As in SliceOrigin.
  Key key;
  Index first;
};

using Slices = SliceList<Slice>;

struct SquaresArguments {
  Slices slices;
  /// One for each chunk.
  float* parts;
};

struct TotalArguments {
  const float* parts;
  double* total;
  Index count;
};

struct UpdateArguments {
  Slices slices;
  const float* divisor;
  const float* skip;
  Key step_key;
};

/// What fp32 would work out badly from a beta near 1.
struct Beta {
  float value;
  float complement;
  float logarithm;
};

struct AdamWArguments {
  UpdateArguments update;
  Beta beta1;
  Beta beta2;
  float lr;
  float eps;
  /// lr * weight_decay
  float decay;
};

struct SgdArguments {
  UpdateArguments update;
  float lr;
  float momentum;
  float weight_decay;
  bool nesterov;
};

struct RoundArguments {
  /// fp32 if `is_wide`.
  const void* from;
  void* to;
  Index count;
  /// As in RandomQuarters.
  Key key;
  Index first;
  int quarter;
  bool is_wide;
  bool adds;
};

inline constexpr float kLargestFp8 = 448;
/// A smaller amax counts as this, so that the scale and its inverse are both normal numbers.
inline constexpr float kLeastAmax = 0x1p-117F;
/// Of the sides of an FP8 matrix that the products take.
inline constexpr int kFp8Multiple = 16;
/// The side of the square that a block casts or transposes.
inline constexpr int kTile = 128;

/// A matrix whose rows are whole, aligned vectors.
struct Fp8Matrix {
  const void* from;
  /// [width, padded_rows]. May be null.
  void* transposed;
  Index rows;
  Index padded_rows;
  Index width;
  Index row_stride;
  /// Along a row, and at least 1.
  unsigned tiles_across;
};

struct ToFp8Arguments {
  Fp8Matrix matrix;
  /// May be null.
  void* straight;
  const float* amax;
  float* inverse_scale;
};

struct Fp8Slice {
  const void* from;
  void* to;
  /// Its index among the amaxes.
  Index scale;
  Index count;
  Index first_chunk;
};

struct Fp8SlicesArguments {
  SliceList<Fp8Slice> slices;
  float* amaxes;
  float* inverse_scales;
  Index scales;
  /// Whether the slices are fp32.
  bool is_wide;
};

}  // namespace tandem::detail::cuda
