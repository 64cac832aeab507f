// Causal depthwise convolution over packed token-major rows, with its state update.
//
//   x, y               [batch, length, channels]
//   state, next_state  [batch, TAPS - 1, channels]   the rows before x; they must not overlap
//   counts             [batch]                       how many rows of x are real
//   taps               [TAPS, channels]              oldest first
//   bias               [channels]
//
// A row's history is its state followed by its x. One thread takes 16 bytes of channels in one row:
// rows 0 to length - 1 are outputs, and the TAPS - 1 rows after them are the new state.
//
// Compile with KERNEL (the entry's name), FORMAT (Fp32, Fp16 or Bf16) and TAPS defined. There are no
// includes, so NVRTC needs no CUDA toolkit.

#ifdef __CUDA_ARCH__
__device__ inline float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

__device__ inline unsigned short float_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}
#endif

struct Fp32 {
  using Stored = float;
  __device__ static float widen(Stored value) { return value; }
  __device__ static Stored narrow(float value) { return value; }
};

struct Fp16 {
  using Stored = unsigned short;
  __device__ static float widen(Stored bits) { return half_to_float(bits); }
  __device__ static Stored narrow(float value) { return float_to_half(value); }
};

struct Bf16 {
  using Stored = unsigned short;
  __device__ static float widen(Stored bits) { return __uint_as_float(static_cast<unsigned>(bits) << 16); }
  __device__ static Stored narrow(float value) {
    const unsigned bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;  // to nearest, ties to even
  }
};

using Stored = FORMAT::Stored;
constexpr int LANES = 16 / sizeof(Stored);

struct alignas(16) Pack {
  Stored lane[LANES];
};

template <bool VECTOR>
__device__ inline Pack load(const Stored* from, int live) {
  if (VECTOR) return *reinterpret_cast<const Pack*>(from);
  Pack pack;
#pragma unroll
  for (int i = 0; i < LANES; ++i) pack.lane[i] = i < live ? from[i] : Stored(0);
  return pack;
}

template <bool VECTOR>
__device__ inline void store(Stored* to, const Pack& pack, int live) {
  if (VECTOR) {
    *reinterpret_cast<Pack*>(to) = pack;
    return;
  }
#pragma unroll
  for (int i = 0; i < LANES; ++i)
    if (i < live) to[i] = pack.lane[i];
}

// Every pointer is already at this thread's sequence and first channel.
template <bool VECTOR>
__device__ inline void process(const Stored* x, const Stored* state, const Stored* taps, const Stored* bias,
                               Stored* y, Stored* next_state, int row, int count, int length,
                               long long channels, int live) {
  const auto history = [&](int at) {
    return at < TAPS - 1 ? state + at * channels : x + (at - (TAPS - 1)) * channels;
  };
  if (row >= length) {
    const int kept = row - length;
    store<VECTOR>(next_state + kept * channels, load<VECTOR>(history(count + kept), live), live);
    return;
  }
  float sum[LANES];
  Pack pack = load<VECTOR>(bias, live);
#pragma unroll
  for (int i = 0; i < LANES; ++i) sum[i] = FORMAT::widen(pack.lane[i]);
#pragma unroll
  for (int tap = 0; tap < TAPS; ++tap) {
    const Pack input = load<VECTOR>(history(row + tap), live);
    const Pack weight = load<VECTOR>(taps + tap * channels, live);
#pragma unroll
    for (int i = 0; i < LANES; ++i) sum[i] += FORMAT::widen(input.lane[i]) * FORMAT::widen(weight.lane[i]);
  }
#pragma unroll
  for (int i = 0; i < LANES; ++i) pack.lane[i] = FORMAT::narrow(sum[i]);
  store<VECTOR>(y + row * channels, pack, live);
}

// TensorRT passes the inputs, then the int32 scalars, then the outputs.
extern "C" __global__ void KERNEL(const Stored* __restrict__ x, const Stored* __restrict__ state,
                                  const int* __restrict__ counts, const Stored* __restrict__ taps,
                                  const Stored* __restrict__ bias, int batch, int length, int channels,
                                  Stored* __restrict__ y, Stored* __restrict__ next_state) {
  const unsigned packs = (channels + LANES - 1) / LANES, rows = length + TAPS - 1;
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  const int channel = index % packs * LANES, row = index / packs % rows;
  const long long sequence = index / packs / rows;
  if (sequence >= batch) return;

  const int given = counts[sequence];
  const int count = given < 0 ? 0 : given > length ? length : given;
  const long long tokens = sequence * length * channels + channel;
  const long long kept = sequence * (TAPS - 1) * channels + channel;
  using Address = unsigned long long;
  const Address low_bits = Address(x) | Address(state) | Address(taps) | Address(bias) | Address(y) |
                           Address(next_state) | channels * sizeof(Stored);
  if (low_bits % sizeof(Pack) == 0)
    process<true>(x + tokens, state + kept, taps + channel, bias + channel, y + tokens, next_state + kept,
                  row, count, length, channels, LANES);
  else
    process<false>(x + tokens, state + kept, taps + channel, bias + channel, y + tokens, next_state + kept,
                   row, count, length, channels, channels - channel);
}
