// Each row's loss, and in place of its logits their gradient. A block takes a row at a time, and
// no thread touches another's vectors. Only a row's last vector may be short.

/// The sum of exp(logit - top) over what a thread has seen, and the largest of those logits.
struct RunningSum {
  float top;
  float sum;
};

template <bool kWhole, bool kTransforms>
__device__ inline Vector load_logits(const CrossEntropyArguments& a, Index first, Index count) {
  Vector logits = load<kWhole>(a.logits, first, count);
  if constexpr (kTransforms) {
    const float factor = a.cap > 0 ? __fdividef(a.logit_scale, a.cap) : a.logit_scale;
#pragma unroll
    for (float& logit : logits.at)
      logit = a.cap > 0 ? a.cap * tanhf(logit * factor) : logit * factor;
  }
  return logits;
}

/// The transform's derivative, from its result.
__device__ inline float transform_slope(const CrossEntropyArguments& a, float logit) {
  const float bent = a.cap > 0 ? __fdividef(logit, a.cap) : 0;
  return a.logit_scale * (1 - (bent * bent));
}

template <bool kWhole, bool kTransforms>
__device__ inline void add_logits(const CrossEntropyArguments& a, Index start, Index column,
                                  RunningSum& running) {
  const Index left = a.classes - column;
  const Vector logits = load_logits<kWhole, kTransforms>(a, start + column, left);
  float top = running.top;
#pragma unroll
  for (int i = 0; i < kVector; ++i) top = kWhole || i < left ? fmaxf(top, logits.at[i]) : top;
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kVector; ++i) sum += kWhole || i < left ? __expf(logits.at[i] - top) : 0;
  running = {top, (running.sum * __expf(running.top - top)) + sum};
}

template <bool kWhole, bool kTransforms>
__device__ inline void store_gradient(const CrossEntropyArguments& a, Index start, Index column,
                                      Index target, RunningSum row, float factor) {
  const Index left = a.classes - column;
  const Index distance = target - column;
  const int place = distance >= 0 && distance < kVector ? static_cast<int>(distance) : -1;
  Vector values = load_logits<kWhole, kTransforms>(a, start + column, left);
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    const float weight = kTransforms ? factor * transform_slope(a, values.at[i]) : factor;
    values.at[i] = (__expf(values.at[i] - row.top) - (i == place ? row.sum : 0)) * weight;
  }
  store<kWhole>(a.logits, start + column, left, values);
}

template <bool kWhole, bool kTransforms>
__device__ inline void score_row(const CrossEntropyArguments& a, Index row) {
  const Index start = row * a.row_stride;
  const auto target = read<Index>(a.targets, row);
  if (target == a.ignore_index) {
    if (threadIdx.x == 0) write(a.losses, row, 0.F);
    if (a.scales == nullptr) return;
#pragma unroll 1
    for (Index column = own_column(); column < a.classes; column += block_columns()) {
      const Index left = a.classes - column;
      left >= kVector ? store<kWhole>(a.logits, start + column, left, Vector{})
                      : store<false>(a.logits, start + column, left, Vector{});
    }
    return;
  }
  TANDEM_REQUIRE(threadIdx.x != 0 || (target >= 0 && target < a.classes),
                 "[linear_cross_entropy] a target is neither a class of the head nor ignore_index");

  RunningSum own{kLowest, 0};
  Index column = own_column();
#pragma unroll 1
  for (; column + kVector <= a.classes; column += block_columns())
    add_logits<kWhole, kTransforms>(a, start, column, own);
  if (column < a.classes) add_logits<false, kTransforms>(a, start, column, own);
  float top[1] = {own.top};
  reduce_block<Maximum>(top);
  float sum[1] = {own.sum * __expf(own.top - top[0])};
  reduce_block<Sum>(sum);
  if (target / kVector % blockDim.x == threadIdx.x) {
    const float logit = load_logits<false, kTransforms>(a, start + target, 1).at[0];
    write(a.losses, row, logf(sum[0]) - (logit - top[0]));
  }
  if (a.scales == nullptr) return;

  // Backwards, to start on what is still in the cache.
  const RunningSum all{top[0], sum[0]};
  const float factor = read<float>(a.scales, row) / all.sum;
  if (column < a.classes) store_gradient<false, kTransforms>(a, start, column, target, all, factor);
#pragma unroll 1
  for (column -= block_columns(); column >= 0; column -= block_columns())
    store_gradient<kWhole, kTransforms>(a, start, column, target, all, factor);
}

TANDEM_KERNEL(cross_entropy, kMostThreads, CrossEntropyArguments) {
  for (Index row = blockIdx.x; row < a.rows; row += gridDim.x)
    a.aligned ? score_row<true, false>(a, row) : score_row<false, false>(a, row);
}

TANDEM_KERNEL(cross_entropy_scaled, kMostThreads, CrossEntropyArguments) {
  for (Index row = blockIdx.x; row < a.rows; row += gridDim.x)
    a.aligned ? score_row<true, true>(a, row) : score_row<false, true>(a, row);
}
