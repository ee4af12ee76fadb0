// silu(gate) * up. The grid's x goes over the rows, and its y along them.

// Far below 0 the divisor passes 2^126, for which the fast division gives 0.
__device__ inline float sigmoid(float x) { return __fdividef(1.F, 1.F + __expf(-x)); }

template <bool kWhole, bool kBackward>
__device__ inline void gate_vector(const SwigluArguments& a, Index row, Index column) {
  const Index left = a.width - column;
  const Index of_gate = (2 * row * a.width) + column;
  const Index of_y = (row * a.width) + column;
  Vector gate = load<kWhole>(a.x, of_gate, left);
  Vector up = load<kWhole>(a.x, of_gate + a.width, left);
  Vector y = kBackward ? load<kWhole>(a.y, of_y, left) : Vector{};
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    const float open = sigmoid(gate.at[i]);
    const float silu = gate.at[i] * open;
    const float dy = y.at[i];
    y.at[i] = silu * up.at[i];
    gate.at[i] = dy * up.at[i] * open * (1 + (gate.at[i] * (1 - open)));
    up.at[i] = dy * silu;
  }
  if (kBackward) {
    store<kWhole>(a.dx, of_gate, left, gate);
    store<kWhole>(a.dx, of_gate + a.width, left, up);
  }
  if (!kBackward || a.recomputes) store<kWhole>(a.y, of_y, left, y);
}

template <bool kWhole, bool kBackward>
__device__ inline void gate_rows(const SwigluArguments& a) {
  const Index first = (blockIdx.y * block_columns()) + own_column();
#pragma unroll 1
  for (Index row = blockIdx.x; row < a.rows; row += gridDim.x) {
#pragma unroll 1
    for (Index column = first; column < a.width; column += gridDim.y * block_columns())
      gate_vector<kWhole, kBackward>(a, row, column);
  }
}

TANDEM_KERNEL(swiglu, kUsualThreads, SwigluArguments) {
  a.aligned ? gate_rows<true, false>(a) : gate_rows<false, false>(a);
}

TANDEM_KERNEL(swiglu_backward, kUsualThreads, SwigluArguments) {
  a.aligned ? gate_rows<true, true>(a) : gate_rows<false, true>(a);
}
