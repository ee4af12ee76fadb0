// What precedes every kernel's file: the formats, access to global memory, activations, sums over a
// block, lists of slices, and stochastic rounding. TANDEM_FORMAT names the format to compile for.

#ifdef __CUDACC__  // the tests have their own forms of these, for the host
#define TANDEM_PASTE(name, format) tandem_##name##_##format
#define TANDEM_ENTRY(name, format) TANDEM_PASTE(name, format)
#define TANDEM_KERNEL(name, threads, Arguments)         \
  extern "C" __global__ void __launch_bounds__(threads) \
      TANDEM_ENTRY(name, TANDEM_FORMAT)(const __grid_constant__ Arguments a)
#define TANDEM_ACCESS(base, place, writes)
#define TANDEM_REQUIRE(condition, message) assert((condition) && message)

__device__ inline float from_fp16(unsigned bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<unsigned short>(bits)));
  return value;
}

__device__ inline unsigned to_fp16(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

__device__ inline unsigned to_bf16_pair(float low, float high) {
  unsigned bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

/// To the nearest, and saturating. It needs sm_89.
__device__ inline unsigned to_e4m3_pair(float low, float high) {
  unsigned short bits;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bits) : "f"(high), "f"(low));
  return bits;
}

// Left to itself, the compiler splits some of these into four stores.
__device__ inline void store_words(void* place, const unsigned (&words)[4]) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(__cvta_generic_to_global(place)), "r"(words[0]), "r"(words[1]), "r"(words[2]),
                 "r"(words[3])
               : "memory");
}
#endif

// A format converts between floats and the elements that one 32-bit word holds.
struct Fp32 {
  using Bits = unsigned;
  __device__ static void unpack(unsigned word, float* to) { to[0] = __uint_as_float(word); }
  __device__ static unsigned pack(const float* from) { return __float_as_uint(from[0]); }
};

struct Bf16 {
  using Bits = unsigned short;
  __device__ static void unpack(unsigned word, float* to) {
    to[0] = __uint_as_float(word << 16);
    to[1] = __uint_as_float(word & 0xffff0000U);
  }
  __device__ static unsigned pack(const float* from) { return to_bf16_pair(from[0], from[1]); }
};

struct Fp16 {
  using Bits = unsigned short;
  __device__ static void unpack(unsigned word, float* to) {
    to[0] = from_fp16(word & 0xffffU);
    to[1] = from_fp16(word >> 16);
  }
  __device__ static unsigned pack(const float* from) {
    return to_fp16(from[0]) | (to_fp16(from[1]) << 16);
  }
};

using Format = TANDEM_FORMAT;
using Bits = Format::Bits;
constexpr int kBits = 8 * sizeof(Bits);
constexpr int kPerWord = 32 / kBits;
constexpr int kVector = kVectorBytes / sizeof(Bits);

struct alignas(kVectorBytes) Words {
  unsigned at[kVectorBytes / 4];
};

/// Consecutive elements, widened.
struct Vector {
  float at[kVector];
};

// Every access to global memory goes through these, which is how the tests learn of it.
template <typename T, typename Unit = T>
__device__ inline T read(const void* base, Index index) {
  const auto* place = reinterpret_cast<const T*>(static_cast<const Unit*>(base) + index);
  TANDEM_ACCESS(base, place, false);
  return *place;
}

template <typename T>
__device__ inline void write(void* base, Index index, T value) {
  auto* place = static_cast<T*>(base) + index;
  TANDEM_ACCESS(base, place, true);
  *place = value;
}

template <typename Unit = Bits>
__device__ inline void write_words(void* base, Index index, const Words& words) {
  auto* place = reinterpret_cast<Words*>(static_cast<Unit*>(base) + index);
  TANDEM_ACCESS(base, place, true);
  store_words(place, words.at);
}

/// Magnitudes order as their bits do, with NaN above all others.
__device__ inline void raise_magnitude(float* base, Index index, float magnitude) {
  auto* place = reinterpret_cast<unsigned*>(base + index);
  TANDEM_ACCESS(base, place, true);
  atomicMax(place, __float_as_uint(magnitude));
}

__device__ inline bool is_aligned(const void* pointer) {
  return reinterpret_cast<unsigned long long>(pointer) % kVectorBytes == 0;
}

__device__ inline Vector unpack(const Words& words) {
  Vector vector;
#pragma unroll
  for (int i = 0; i < kVector; i += kPerWord) Format::unpack(words.at[i / kPerWord], vector.at + i);
  return vector;
}

__device__ inline Words pack(const Vector& vector) {
  Words words;
#pragma unroll
  for (int i = 0; i < kVector; i += kPerWord) words.at[i / kPerWord] = Format::pack(vector.at + i);
  return words;
}

/// From element `first` on. Unless it is whole and aligned, only `count` exist, and the rest are 0.
template <bool kWhole>
__device__ inline Words load_words(const void* base, Index first, [[maybe_unused]] Index count) {
  if constexpr (kWhole) {
    return read<Words, Bits>(base, first);
  } else {
    Words words{};
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const unsigned bits = i < count ? read<Bits>(base, first + i) : 0;
      words.at[i / kPerWord] |= bits << (kBits * (i % kPerWord));
    }
    return words;
  }
}

template <bool kWhole>
__device__ inline Vector load(const void* base, Index first, Index count) {
  return unpack(load_words<kWhole>(base, first, count));
}

/// As `load`, from fp32 elements if `kWide`.
template <bool kWhole, bool kWide>
__device__ inline Vector load_either(const void* base, Index first, Index count) {
  Vector vector;
  if constexpr (!kWide) {
    vector = load<kWhole>(base, first, count);
  } else if constexpr (kWhole) {
#pragma unroll
    for (int i = 0; i < kVector; i += 4) {
      const auto words = read<Words, float>(base, first + i);
#pragma unroll
      for (int j = 0; j < 4; ++j) vector.at[i + j] = __uint_as_float(words.at[j]);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kVector; ++i) vector.at[i] = i < count ? read<float>(base, first + i) : 0;
  }
  return vector;
}

template <bool kWhole>
__device__ inline void store(void* base, Index first, [[maybe_unused]] Index count,
                             const Words& words) {
  if constexpr (kWhole) {
    write_words(base, first, words);
  } else {
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const auto bits = static_cast<Bits>(words.at[i / kPerWord] >> (kBits * (i % kPerWord)));
      if (i < count) write(base, first + i, bits);
    }
  }
}

template <bool kWhole>
__device__ inline void store(void* base, Index first, Index count, const Vector& vector) {
  store<kWhole>(base, first, count, pack(vector));
}

// A thread takes the vectors of a row that start at own_column(), and block_columns() apart.
__device__ inline Index own_column() { return Index{threadIdx.x} * kVector; }
__device__ inline Index block_columns() { return Index{blockDim.x} * kVector; }

__device__ inline float inverse_rms(float squares, Index width, float eps) {
  return rsqrtf((squares / static_cast<float>(width)) + eps);
}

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

/// From the result's gradient in `y`, it leaves theirs in `gate` and `up`, and the result in `y`.
template <typename Activation>
__device__ inline void apply_gate(Vector& gate, Vector& up, Vector& y) {
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    const float x = gate.at[i], dy = y.at[i];
    const float open = sigmoid(Activation::inner(x));
    const float activated = x * open;
    y.at[i] = activated * up.at[i];
    gate.at[i] = dy * up.at[i] * open * (1 + (x * Activation::slope(x) * (1 - open)));
    up.at[i] = dy * activated;
  }
}

constexpr float kLowest = -3.402823466e38F;

struct Sum {
  static constexpr float kNeutral = 0;
  __device__ static float of(float a, float b) { return a + b; }
};

struct Maximum {
  static constexpr float kNeutral = kLowest;
  __device__ static float of(float a, float b) { return fmaxf(a, b); }
};

/// Of magnitudes. Unlike fmaxf it keeps NaN.
struct Largest {
  static constexpr float kNeutral = 0;
  __device__ static float of(float a, float b) {
    return __uint_as_float(umax(__float_as_uint(a), __float_as_uint(b)));
  }
};

template <typename Operation>
__device__ inline float reduce_warp(float value) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2)
    value = Operation::of(value, __shfl_xor_sync(~0U, value, distance));
  return value;
}

/// Reduces each of `values` over a block of whole warps, in a fixed order. All get the results.
template <typename Operation, int kCount>
__device__ inline void reduce_block(float (&values)[kCount]) {
  __shared__ float of_warps[kCount][kWarp];
  const unsigned lane = threadIdx.x % kWarp;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    values[i] = reduce_warp<Operation>(values[i]);
    if (lane == 0) of_warps[i][threadIdx.x / kWarp] = values[i];
  }
  __syncthreads();  // all warps have written
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    values[i] = Operation::kNeutral;
    if (lane < blockDim.x / kWarp) values[i] = of_warps[i][lane];
    values[i] = reduce_warp<Operation>(values[i]);
  }
  __syncthreads();  // all have read, before the next call writes
}

/// The largest magnitude that a thread has seen, for an amax that may be null.
class Amax {
 public:
  __device__ explicit Amax(float* base) : base_(base) {}

  /// As it is stored.
  __device__ void include(const Vector& vector) {
    if (base_ == nullptr) return;
    const Words words = pack(vector);
#pragma unroll
    for (const unsigned word : words.at) {
      word_ = kPerWord == 1 ? umax(word_, word & 0x7fffffffU) : __vmaxu2(word_, word & 0x7fff7fffU);
    }
  }

  /// All threads of the block call it.
  __device__ void finish(Index index = 0) const {
    if (base_ == nullptr) return;
    float elements[kPerWord];
    Format::unpack(word_, elements);
    float largest[1] = {Largest::of(elements[0], elements[kPerWord - 1])};
    reduce_block<Largest>(largest);
    if (threadIdx.x == 0) raise_magnitude(base_, index, largest[0]);
  }

 private:
  float* base_;
  /// The largest in each of a word's places.
  unsigned word_ = 0;
};

template <typename Entry>
__device__ inline Entry slice_at(const SliceList<Entry>& slices, Index index) {
  return slices.table != nullptr ? read<Entry>(slices.table, index) : slices.few[index];
}

/// The elements that a block takes.
struct Span {
  __device__ Span(Index chunk, Index count)
      : begin(chunk * kChunk), end(begin + kChunk < count ? begin + kChunk : count) {}

  Index begin;
  Index end;
};

/// The slice of which this block takes a chunk.
template <typename Entry>
__device__ inline Entry own_slice(const SliceList<Entry>& slices) {
  Index low = 0;
  for (Index high = slices.count; high - low > 1;) {
    const Index middle = (low + high) / 2;
    if (slice_at(slices, middle).first_chunk <= blockIdx.x) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return slice_at(slices, low);
}

// What follows gives the bits that random_bits.h describes.
constexpr Key kKeyStep = 0x9e3779b97f4a7c15ULL;

__device__ inline Key mix_bits(Key value) {
  value += kKeyStep;
  value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9ULL;
  value = (value ^ (value >> 27)) * 0x94d049bb133111ebULL;
  return value ^ (value >> 31);
}

/// Random bits for the elements of a vector, of which each tensor takes a quarter.
struct Noise {
  __device__ Noise(Key key, Index first) {
    const Key start = key + (static_cast<Key>(first) * kKeyStep);
#pragma unroll
    for (int i = 0; i < kVector; ++i) at[i] = mix_bits(start + (i * kKeyStep));
  }

  Key at[kVector];
};

/// bf16 is rounded stochastically, and fp32 kept.
__device__ inline Words pack(const Vector& vector, const Noise& noise, int quarter) {
  constexpr float kLargestBf16 = 0x1.fep127F;
  if (kPerWord == 1) return pack(vector);
  Words words{};
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    const float value = vector.at[i];
    unsigned bits = __float_as_uint(value);
    if (fabsf(value) < kLargestBf16)
      bits += static_cast<unsigned short>(noise.at[i] >> (16 * quarter));
    if (isnan(value)) bits = 0x7fc00000U;
    words.at[i / kPerWord] |= bits >> 16 << (kBits * (i % kPerWord));
  }
  return words;
}
