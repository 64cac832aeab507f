/* Enough of the CUDA runtime for onnxruntime's CUDA provider to load, place a graph and launch its kernels.
   Device memory is host memory, and a kernel does nothing but report its name and its number of threads. */
#include <stdlib.h>
#include <string.h>

typedef struct { unsigned x, y, z; } dim3;
enum { HOST_TO_DEVICE = 1, MOST_KERNELS = 1 << 16 };

void (*report)(const char *name, size_t size); /* Set by mock_provider.py, as are the properties. */
char properties[800];
static struct { const void *stub; const char *name; } kernels[MOST_KERNELS];
static int kernel_count;

static void *give(void **pointer, size_t size) { return posix_memalign(pointer, 256, size + 1) ? NULL : *pointer; }
int cudaMalloc(void **pointer, size_t size) { return !give(pointer, size); }
int cudaMallocHost(void **pointer, size_t size) { return !give(pointer, size); }
int cudaHostAlloc(void **pointer, size_t size) { return !give(pointer, size); }
int cudaFree(void *pointer) { free(pointer); return 0; }
int cudaFreeHost(void *pointer) { free(pointer); return 0; }
int cudaMemcpy(void *to, const void *from, size_t size, int kind) {
    report(kind == HOST_TO_DEVICE ? "upload" : "copy", size);
    memmove(to, from, size);
    return 0;
}
int cudaMemcpyAsync(void *to, const void *from, size_t size, int kind) { return cudaMemcpy(to, from, size, kind); }
int cudaMemGetInfo(size_t *unused, size_t *total) { *unused = *total = 1UL << 34; return 0; }

int cudaGetDeviceCount(int *count) { *count = 1; return 0; }
int cudaGetDevice(int *device) { *device = 0; return 0; }
int cudaGetDeviceProperties(void *to) { memcpy(to, properties, sizeof properties); return 0; }
int cudaDeviceGetAttribute(int *value) { *value = 64; return 0; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { *blocks = 1; return 0; }
int cudaStreamIsCapturing(void *stream, int *status) { *status = 0; return 0; }
const char *cudaGetErrorString(void) { return "an error of the mock"; }

void **__cudaRegisterFatBinary(void) { static void *handle; return &handle; }
void __cudaRegisterFunction(void **binary, const void *stub, char *device_function, const char *name) {
    if (kernel_count == MOST_KERNELS) abort();
    kernels[kernel_count].stub = stub;
    kernels[kernel_count++].name = name;
}
int __cudaGetKernel(const void **kernel, const void *stub) { *kernel = stub; return 0; }
static dim3 pushed[2];
int __cudaPushCallConfiguration(dim3 grid, dim3 block) { pushed[0] = grid, pushed[1] = block; return 0; }
int __cudaPopCallConfiguration(dim3 *grid, dim3 *block) { *grid = pushed[0], *block = pushed[1]; return 0; }
int __cudaLaunchKernel(const void *stub, dim3 grid, dim3 block) {
    int at = 0;
    while (at < kernel_count && kernels[at].stub != stub) at++;
    if (at < kernel_count) report(kernels[at].name, 1UL * grid.x * grid.y * grid.z * block.x * block.y * block.z);
    return at == kernel_count;
}
int cudaLaunchKernel(const void *stub, dim3 grid, dim3 block) { return __cudaLaunchKernel(stub, grid, block); }

/* cuDNN offers one engine, which has no notes and needs no workspace. */
enum { INT64 = 3, DESCRIPTOR = 15, INT32 = 23 };
size_t cudnnGetVersion(void) { return 92000; }
const char *cudnnGetErrorString(void) { return cudaGetErrorString(); }
int cudnnCreate(void **handle) { *handle = properties; return 0; }
int cudnnBackendCreateDescriptor(int type, void **descriptor) { *descriptor = properties; return 0; }
int cudnnBackendGetAttribute(void *descriptor, int name, int type, long wanted, long *count, void *values) {
    if (count) *count = type == DESCRIPTOR || type == INT64;
    if (wanted) memset(values, 0, type == INT64 ? 8 : type == INT32 ? 4 : 0);
    return 0;
}
int cudnnGetReductionWorkspaceSize(void *handle, void *how, void *x, void *y, size_t *size) { return *size = 0; }
int cudnnGetReductionIndicesSize(void *handle, void *how, void *x, void *y, size_t *size) { return *size = 0; }
