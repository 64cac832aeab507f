// The kernels for AVX-512 with VNNI.
#define KERNELS kernels_avx512_vnni
#define TARGET "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,fma,f16c"
#define VNNI 1
#include "vectors_512.h"

#include "../kernels/kernels.h"
