// Stores or adds a flat tensor into one of bf16, and rounds stochastically. A block takes a chunk.

template <bool kWhole, bool kWide>
__device__ inline void round_span(const RoundArguments& a, const Span& span) {
#pragma unroll 2
  for (Index at = span.begin + own_column(); at < span.end; at += kUsualThreads * kVector) {
    const Index left = span.end - at;
    Vector sum = load_either<kWhole, kWide>(a.from, at, left);
    if (a.adds) {
      const Vector earlier = load<kWhole>(a.to, at, left);
#pragma unroll
      for (int i = 0; i < kVector; ++i) sum.at[i] += earlier.at[i];
    }
    store<kWhole>(a.to, at, left, pack(sum, Noise(a.key, a.first + at), a.quarter));
  }
}

// Its blocks have exactly kUsualThreads.
TANDEM_KERNEL(round_to_bf16, kUsualThreads, RoundArguments) {
  const Span span(blockIdx.x, a.count);
  if (span.end % kVector == 0 && is_aligned(a.from) && is_aligned(a.to)) {
    a.is_wide ? round_span<true, true>(a, span) : round_span<true, false>(a, span);
  } else {
    a.is_wide ? round_span<false, true>(a, span) : round_span<false, false>(a, span);
  }
}
