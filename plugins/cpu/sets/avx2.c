// The kernels for AVX2.
#define KERNELS kernels_avx2
#define TARGET "avx2,fma,f16c"
#define VNNI 0
#include "vectors_256.h"

#include "../kernels/kernels.h"
