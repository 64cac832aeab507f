// The kernels for AVX2 with AVX-VNNI.
#define KERNELS kernels_avx_vnni
#define TARGET "avx2,fma,f16c"
#define VNNI 1
#include "vectors_256.h"

#include "../kernels/kernels.h"
