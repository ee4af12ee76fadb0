// activation(gate) * up. The grid's x goes over the rows, and its y along them.

template <typename Activation, bool kWhole, bool kBackward>
__device__ inline void gate_vector(const GateArguments& a, Index row, Index column, Amax& amax) {
  const Index left = a.width - column;
  const Index of_gate = (2 * row * a.width) + column;
  const Index of_y = (row * a.width) + column;
  Vector gate = load<kWhole>(a.x, of_gate, left);
  Vector up = load<kWhole>(a.x, of_gate + a.width, left);
  Vector y = kBackward ? load<kWhole>(a.y, of_y, left) : Vector{};
  apply_gate<Activation>(gate, up, y);
  if (kBackward) {
    store<kWhole>(a.dx, of_gate, left, gate);
    store<kWhole>(a.dx, of_gate + a.width, left, up);
    amax.include(gate);
    amax.include(up);
  } else {
    amax.include(y);
  }
  if (!kBackward || a.recomputes) store<kWhole>(a.y, of_y, left, y);
}

template <typename Activation, bool kWhole, bool kBackward>
__device__ inline void gate_rows(const GateArguments& a, Amax amax) {
  const Index first = (blockIdx.y * block_columns()) + own_column();
#pragma unroll 1
  for (Index row = blockIdx.x; row < a.rows; row += gridDim.x) {
#pragma unroll 1
    for (Index column = first; column < a.width; column += gridDim.y * block_columns())
      gate_vector<Activation, kWhole, kBackward>(a, row, column, amax);
  }
  amax.finish();
}

template <typename Activation, bool kBackward>
__device__ inline void gate_all(const GateArguments& a, float* amax) {
  a.aligned ? gate_rows<Activation, true, kBackward>(a, Amax(amax))
            : gate_rows<Activation, false, kBackward>(a, Amax(amax));
}

TANDEM_KERNEL(swiglu, kUsualThreads, GateArguments) { gate_all<Silu, false>(a, nullptr); }
TANDEM_KERNEL(swiglu_backward, kUsualThreads, GateArguments) { gate_all<Silu, true>(a, nullptr); }
TANDEM_KERNEL(geglu, kUsualThreads, GateArguments) { gate_all<Gelu, false>(a, nullptr); }
TANDEM_KERNEL(geglu_backward, kUsualThreads, GateArguments) { gate_all<Gelu, true>(a, nullptr); }

// These are kernels of their own, since the amax takes registers and so leaves room for fewer
// blocks.
TANDEM_KERNEL(swiglu_amax, kUsualThreads, GateArguments) { gate_all<Silu, false>(a, a.amax); }
TANDEM_KERNEL(swiglu_backward_amax, kUsualThreads, GateArguments) {
  gate_all<Silu, true>(a, a.amax);
}
TANDEM_KERNEL(geglu_amax, kUsualThreads, GateArguments) { gate_all<Gelu, false>(a, a.amax); }
TANDEM_KERNEL(geglu_backward_amax, kUsualThreads, GateArguments) {
  gate_all<Gelu, true>(a, a.amax);
}
