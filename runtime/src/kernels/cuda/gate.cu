// activation(gate) * up. The grid's x goes over the rows, and its y along them.

// Far below 0 the divisor passes 2^126, for which the fast division gives 0.
__device__ inline float sigmoid(float x) { return __fdividef(1.F, 1.F + __expf(-x)); }

// An activation is x * sigmoid(inner(x)), and `slope` is the derivative of `inner`.
struct Silu {
  __device__ static float inner(float x) { return x; }
  __device__ static float slope(float /*x*/) { return 1; }
};

// 2 sqrt(2 / pi) (x + 0.044715 x^3), since (1 + tanh(u)) / 2 is sigmoid(2 u).
struct Gelu {
  __device__ static float inner(float x) { return x * (1.5957691216F + (0.0713548163F * x * x)); }
  __device__ static float slope(float x) { return 1.5957691216F + (0.2140644488F * x * x); }
};

template <typename Activation, bool kWhole, bool kBackward>
__device__ inline void gate_vector(const GateArguments& a, Index row, Index column, Amax& amax) {
  const Index left = a.width - column;
  const Index of_gate = (2 * row * a.width) + column;
  const Index of_y = (row * a.width) + column;
  Vector gate = load<kWhole>(a.x, of_gate, left);
  Vector up = load<kWhole>(a.x, of_gate + a.width, left);
  Vector y = kBackward ? load<kWhole>(a.y, of_y, left) : Vector{};
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    const float x = gate.at[i], dy = y.at[i];
    const float open = sigmoid(Activation::inner(x));
    const float activated = x * open;
    y.at[i] = activated * up.at[i];
    gate.at[i] = dy * up.at[i] * open * (1 + (x * Activation::slope(x) * (1 - open)));
    up.at[i] = dy * activated;
  }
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
