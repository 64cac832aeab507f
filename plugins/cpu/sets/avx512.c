// The kernels for AVX-512.
#define KERNELS kernels_avx512
#define TARGET "avx512f,avx512bw,avx512dq,avx512vl,fma,f16c"
#define VNNI 0
#include "vectors_512.h"

#include "../kernels/kernels.h"
