// What stands around the experts' grouped products. Except in the last kernel, a block takes a
// token or a row.

template <bool kWhole>
__device__ inline void dispatch_tokens(const DispatchArguments& a) {
#pragma unroll 1
  for (Index token = blockIdx.x; token < a.tokens; token += gridDim.x) {
#pragma unroll 1
    for (Index column = own_column(); column < a.width; column += block_columns()) {
      const Words words = load_words<kWhole>(a.from, (token * a.width) + column, a.width - column);
      for (int place = 0; place < a.top_k; ++place) {
        const int row = read<int>(a.rows, (token * a.top_k) + place);
        if (row >= 0) store<kWhole>(a.to, (row * a.width) + column, a.width - column, words);
      }
    }
  }
}

TANDEM_KERNEL(dispatch, kUsualThreads, DispatchArguments) {
  a.aligned ? dispatch_tokens<true>(a) : dispatch_tokens<false>(a);
}

template <bool kWhole>
__device__ inline void combine_vector(const DispatchArguments& a, Index token, Index column) {
  // So many loads are under way at once.
  constexpr int kAtOnce = kWhole ? 4 : 1;
  const Index left = a.width - column;
  const Index own = (token * a.width) + column;
  Vector sum = a.base != nullptr ? load<kWhole>(a.base, own, left) : Vector{};
#pragma unroll 1
  for (int first = 0; first < a.top_k; first += kAtOnce) {
    Words terms[kAtOnce];
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) {
      const int row = first + j < a.top_k ? read<int>(a.rows, (token * a.top_k) + first + j) : -1;
      terms[j] = row >= 0 ? load_words<kWhole>(a.from, (row * a.width) + column, left) : Words{};
    }
#pragma unroll
    for (const Words& words : terms) {
      const Vector term = unpack(words);
#pragma unroll
      for (int i = 0; i < kVector; ++i) sum.at[i] += term.at[i];
    }
  }
  store<kWhole>(a.to, own, left, sum);
}

TANDEM_KERNEL(combine, kUsualThreads, DispatchArguments) {
#pragma unroll 1
  for (Index token = blockIdx.x; token < a.tokens; token += gridDim.x) {
#pragma unroll 1
    for (Index column = own_column(); column < a.width; column += block_columns())
      a.aligned ? combine_vector<true>(a, token, column) : combine_vector<false>(a, token, column);
  }
}

/// Returns this vector's part of the weight's gradient.
template <bool kWhole, bool kBackward>
__device__ inline float weigh_gate(const ExpertGateArguments& all, Index row, Index column,
                                   float weight) {
  const auto& a = all.gate;
  const Index left = a.width - column;
  const Index of_gate = (2 * row * a.width) + column;
  const Index of_y = (row * a.width) + column;
  Vector gate = load<kWhole>(a.x, of_gate, left);
  Vector up = load<kWhole>(a.x, of_gate + a.width, left);
  const Vector dy = kBackward ? load<kWhole>(a.y, of_y, left) : Vector{};
  Vector y = dy;
  all.gelu ? apply_gate<Gelu>(gate, up, y) : apply_gate<Silu>(gate, up, y);
  float d_weight = 0;
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    d_weight += dy.at[i] * y.at[i];
    y.at[i] *= weight;
    gate.at[i] *= weight;
    up.at[i] *= weight;
  }
  store<kWhole>(a.y, of_y, left, y);
  if (kBackward) {
    store<kWhole>(a.dx, of_gate, left, gate);
    store<kWhole>(a.dx, of_gate + a.width, left, up);
  }
  return d_weight;
}

template <bool kWhole, bool kBackward>
__device__ inline void weigh_gates(const ExpertGateArguments& a) {
#pragma unroll 1
  for (Index row = blockIdx.x; row < a.gate.rows; row += gridDim.x) {
    const int choice = read<int>(a.choices, row);
    const float weight = read<float>(a.weights, choice);
    float d_weight[1] = {0};
#pragma unroll 1
    for (Index column = own_column(); column < a.gate.width; column += block_columns())
      d_weight[0] += weigh_gate<kWhole, kBackward>(a, row, column, weight);
    if constexpr (kBackward) {
      reduce_block<Sum>(d_weight);
      if (threadIdx.x == 0) write(a.d_weights, choice, d_weight[0]);
    }
  }
}

TANDEM_KERNEL(expert_gate, kUsualThreads, ExpertGateArguments) {
  a.gate.aligned ? weigh_gates<true, false>(a) : weigh_gates<false, false>(a);
}

TANDEM_KERNEL(expert_gate_backward, kUsualThreads, ExpertGateArguments) {
  a.gate.aligned ? weigh_gates<true, true>(a) : weigh_gates<false, true>(a);
}

template <bool kWhole, bool kWide>
__device__ inline void store_gradient_vector(const StoreGradientArguments& a, Index first,
                                             Index left, bool has_rows) {
  Vector sum = has_rows ? load<kWhole>(a.from, first, left) : Vector{};
  if (a.adds) {
    const Vector earlier = load_either<kWhole, kWide>(a.to, first, left);
#pragma unroll
    for (int i = 0; i < kVector; ++i) sum.at[i] += earlier.at[i];
  }
  if constexpr (!kWide) {
    store<kWhole>(a.to, first, left, sum);
  } else if constexpr (kWhole) {
#pragma unroll
    for (int i = 0; i < kVector; i += 4) {
      Words words;
#pragma unroll
      for (int j = 0; j < 4; ++j) words.at[j] = __float_as_uint(sum.at[i + j]);
      write_words<float>(a.to, first + i, words);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kVector; ++i)
      if (i < left) write(a.to, first + i, sum.at[i]);
  }
}

template <bool kWhole, bool kWide>
__device__ inline void store_gradients(const StoreGradientArguments& a) {
#pragma unroll 1
  for (Index group = blockIdx.y; group < a.groups; group += gridDim.y) {
    const bool has_rows = read<int>(a.ends, group) > (group > 0 ? read<int>(a.ends, group - 1) : 0);
    if (!has_rows && a.adds) continue;
#pragma unroll 1
    for (Index at = (blockIdx.x * block_columns()) + own_column(); at < a.count;
         at += gridDim.x * block_columns()) {
      store_gradient_vector<kWhole, kWide>(a, (group * a.count) + at, a.count - at, has_rows);
    }
  }
}

// The grid's y goes over the groups, and its x along them.
TANDEM_KERNEL(store_expert_gradient, kUsualThreads, StoreGradientArguments) {
  if (a.is_wide) {
    a.aligned ? store_gradients<true, true>(a) : store_gradients<false, true>(a);
  } else {
    a.aligned ? store_gradients<true, false>(a) : store_gradients<false, false>(a);
  }
}
