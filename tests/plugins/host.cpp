// Runs the kernel's own source on the CPU, one thread of the grid after another.
#include <cstring>

#define __device__
#define __global__
struct { unsigned x; } blockIdx, blockDim, threadIdx;

template <typename To, typename From> To bits_as(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}
float __uint_as_float(unsigned bits) { return bits_as<float>(bits); }
unsigned __float_as_uint(float value) { return bits_as<unsigned>(value); }
float half_to_float(unsigned short bits) { return bits_as<_Float16>(bits); }
unsigned short float_to_half(float value) { return bits_as<unsigned short>(_Float16(value)); }

#include "causal_conv.cu"

extern "C" void launch(unsigned blocks, unsigned threads, Stored** inputs, int* scalars, Stored** outputs) {
  blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x)
      KERNEL(inputs[0], inputs[1], reinterpret_cast<int*>(inputs[2]), inputs[3], inputs[4], scalars[0],
             scalars[1], scalars[2], outputs[0], outputs[1]);
}
