// The kernels as onnxruntime operators. Every shape is checked here, so the kernels need not.
#include <stdlib.h>
#include <string.h>

#include "kernels.h"
#include "onnxruntime_abi.h"

#define EXPORTED __attribute__((visibility("default")))
#define TRY(call) do { Status failed = (call); if (failed) return failed; } while (0)
#define REQUIRE(fact) do { if (!(fact)) return CreateStatus(INVALID_ARGUMENT, "expected " #fact); } while (0)

enum { MAX_RANK = 8, MAX_INPUTS = 7, MAX_NUMBERS = 6, TASK_BYTES = 1 << 19 };

typedef struct {
  void* data;  // NULL for an input that is left out
  size_t rank;
  int64_t shape[MAX_RANK], size;
} Tensor;

typedef struct {
  Operator base;
  const char* name;
  Status (*compute)(const float scale, const int64_t* numbers, const Tensor* in, void* context);
  int types[MAX_INPUTS];
  size_t required, inputs, outputs;
  const char* attributes[MAX_NUMBERS];
} Definition;

typedef struct {
  const Definition* definition;
  float scale;
  int64_t numbers[MAX_NUMBERS];
} Kernel;

void run_tasks(void* pool, Task task, size_t count, void* data) {
  if (pool && count > 1 && !KernelContext_ParallelFor(pool, task, count, 0, data)) return;
  for (size_t index = 0; index < count; ++index) task(data, index);
}

static Status read_input(void* context, size_t index, Tensor* tensor) {
  void* value;
  int type;
  const int64_t* shape;
  TRY(KernelContext_GetInput(context, index, &value));
  if (!value) return NULL;
  TRY(GetTensorMutableData(value, &tensor->data));
  TRY(GetTensorElementTypeAndShapeDataReference(value, &type, &shape, &tensor->rank));
  REQUIRE(tensor->rank >= 1 && tensor->rank <= MAX_RANK);
  tensor->size = 1;
  for (size_t axis = 0; axis < tensor->rank; ++axis) tensor->size *= tensor->shape[axis] = shape[axis];
  return NULL;
}

// An output with the shape of `like`, except for its last axis.
static Status make_output(void* context, size_t index, Tensor like, int64_t last, float** data) {
  void* value;
  like.shape[like.rank - 1] = last;
  TRY(KernelContext_GetOutput(context, index, like.shape, like.rank, &value));
  return GetTensorMutableData(value, (void**)data);
}

// All but y.
static Status read_convolution(Tensor x, Tensor arena, Tensor state, int64_t offset, void* context, Convolution* c) {
  REQUIRE(x.rank == 3 && x.shape[1] > 0 && state.rank == 3 && state.shape[0] == x.shape[0] && state.size > 0);
  *c = (Convolution){x.data, state.data, .batch = x.shape[0], .length = x.shape[1], .channels = state.shape[2],
                     .taps = state.shape[1] + 1};
  REQUIRE(offset >= 0 && offset <= arena.size - (c->channels + PANEL - 1) / PANEL * PANEL * (c->taps + 1) * 4);
  c->weights = (const float*)((const uint8_t*)arena.data + offset);
  return make_output(context, 1, state, c->channels, &c->next_state);
}

static Status product(float scale, const int64_t* numbers, const Tensor* in, void* context) {
  const Tensor x = in[0], arena = in[1], bias = in[2];
  Product p = {x.data, .bias = bias.data, .inputs = x.shape[x.rank - 1], .outputs = numbers[0], .block = numbers[1],
               .bits = numbers[2], .squared_relu = numbers[4], .panels = (numbers[0] + PANEL - 1) / PANEL};
  REQUIRE(p.inputs > 0 && p.outputs > 0 && p.outputs < INT32_MAX && (!bias.data || bias.size == p.outputs));
  REQUIRE(p.bits == 32 || ((p.bits == 4 || p.bits == 8) && p.block > 0 && p.block % 16 == 0 && p.inputs % p.block == 0));
  const int64_t offset = numbers[3], count = p.panels * PANEL * p.inputs, bytes = count * p.bits / 8;
  REQUIRE(offset >= 0 && offset <= arena.size - bytes - (p.bits == 32 ? 0 : 4 * count / p.block));
  p.weights = (const uint8_t*)arena.data + offset, p.scales = (const float*)(p.weights + bytes);
  p.rows = x.size / p.inputs;
  // Each task starts a new stream from memory, which is slow at first, so a task has at least TASK_BYTES.
  p.tasks = p.rows > 8 ? p.panels : bytes / TASK_BYTES / 2 * 2 + 2;
  p.tasks = p.tasks < p.panels ? p.tasks : p.panels;
  TRY(make_output(context, 0, x, p.outputs, &p.y));
  Convolution c;
  if (in[3].rank) {
    TRY(read_convolution(x, arena, in[3], numbers[5], context, &c));
    REQUIRE(c.channels == p.outputs);
    c.x = c.y = p.y, p.convolution = &c;
  }
  if (p.bits == 32) multiply_floats(context, &p);
  else if (!multiply_integers(context, &p)) return CreateStatus(INVALID_ARGUMENT, "out of memory");
  return NULL;
}

static Status convolution(float scale, const int64_t* numbers, const Tensor* in, void* context) {
  Convolution c;
  TRY(read_convolution(in[0], in[1], in[2], numbers[0], context, &c));
  REQUIRE(c.channels == in[0].shape[2]);
  TRY(make_output(context, 0, in[0], c.channels, &c.y));
  convolve(context, &c);
  return NULL;
}

static Status attention(float scale, const int64_t* numbers, const Tensor* in, void* context) {
  const Tensor qkv = in[0], keys = in[1], values = in[2], positions = in[3], cos = in[4], sin = in[5], slopes = in[6];
  Attention a = {qkv.data, NULL, NULL, positions.data, cos.data, sin.data, slopes.data, .batch = qkv.shape[0],
                 .length = qkv.shape[1], .heads = numbers[0], .kv_heads = keys.shape[1], .size = keys.shape[3],
                 .capacity = keys.shape[2], .table_rows = cos.shape[0], .scale = scale};
  REQUIRE(qkv.rank == 3 && keys.rank == 4 && keys.shape[0] == a.batch && positions.size == a.batch);
  REQUIRE(!memcmp(keys.shape, values.shape, sizeof keys.shape) && qkv.shape[2] == (a.heads + 2 * a.kv_heads) * a.size);
  REQUIRE(a.size > 0 && a.size % 16 == 0 && a.size <= MAX_HEAD_SIZE && a.kv_heads > 0 && a.heads % a.kv_heads == 0);
  REQUIRE(cos.size == a.table_rows * a.size / 2 && sin.size == cos.size && (!slopes.data || slopes.size == a.heads));
  for (int64_t row = 0; row < a.batch; ++row) REQUIRE(a.positions[row] >= 0 && a.positions[row] <= a.capacity - a.length);
  TRY(make_output(context, 0, qkv, a.heads * a.size, &a.y));
  TRY(make_output(context, 1, keys, a.size, &a.keys));
  TRY(make_output(context, 2, values, a.size, &a.values));
  REQUIRE(a.keys == keys.data && a.values == values.data);
  attend(context, &a);
  return NULL;
}

#define PRODUCT_NUMBERS "columns", "block", "bits", "offset", "squared_relu"
static Definition definitions[] = {
    {{0}, "Product", product, {FLOAT, UINT8, FLOAT}, 2, 3, 1, {PRODUCT_NUMBERS}},
    {{0}, "ConvolvedProduct", product, {FLOAT, UINT8, FLOAT, FLOAT}, 2, 4, 2, {PRODUCT_NUMBERS, "taps_offset"}},
    {{0}, "Convolution", convolution, {FLOAT, UINT8, FLOAT}, 3, 3, 2, {"taps_offset"}},
    {{0}, "InPlaceAttention", attention, {FLOAT, FLOAT, FLOAT, INT64, FLOAT, FLOAT, FLOAT}, 4, 7, 3, {"heads"}},
};

static const Definition* of(const Operator* op) { return (const Definition*)op; }
static const char* name(const Operator* op) { return of(op)->name; }
static const char* provider(const Operator* op) { return "CPUExecutionProvider"; }
static int input_type(const Operator* op, size_t index) { return of(op)->types[index]; }
static int output_type(const Operator* op, size_t index) { return FLOAT; }
static size_t input_count(const Operator* op) { return of(op)->inputs; }
static size_t output_count(const Operator* op) { return of(op)->outputs; }
static int input_is_optional(const Operator* op, size_t index) { return index >= of(op)->required; }
static int zero(const Operator* op, size_t index) { return 0; }
static int first_opset(const Operator* op) { return 1; }
static int last_opset(const Operator* op) { return INT32_MAX; }

static Status create(const Operator* op, Table table, const void* info, void** result) {
  Kernel kernel = {of(op)};
  for (int i = 0; i < MAX_NUMBERS && of(op)->attributes[i]; ++i)
    TRY(KernelInfoGetAttribute_int64(info, of(op)->attributes[i], &kernel.numbers[i]));
  if (of(op)->compute == attention) TRY(KernelInfoGetAttribute_float(info, "scale", &kernel.scale));
  REQUIRE((*result = malloc(sizeof kernel)));
  memcpy(*result, &kernel, sizeof kernel);
  return NULL;
}

static Status compute(void* data, void* context) {
  const Kernel* kernel = data;
  Tensor in[MAX_INPUTS] = {0};
  size_t count;
  TRY(KernelContext_GetInputCount(context, &count));
  for (size_t index = 0; index < count && index < MAX_INPUTS; ++index) TRY(read_input(context, index, &in[index]));
  return kernel->definition->compute(kernel->scale, kernel->numbers, in, context);
}

EXPORTED int processor_is_supported(void) {
  return __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

// One domain serves every session, and lives as long as the process. The caller serialises these calls.
EXPORTED Status RegisterCustomOps(void* options, const TableSource* source) {
  static void* domain;
  if (!domain) {
    ort = source->table(TABLE_VERSION);
    TRY(CreateCustomOpDomain("mdha.cpu", &domain));
    for (size_t i = 0; i < sizeof definitions / sizeof *definitions; ++i) {
      definitions[i].base = (Operator){OPERATOR_VERSION, NULL, name, provider, input_type, input_count, output_type,
                                       output_count, NULL, free, input_is_optional, zero, zero, {NULL}, create,
                                       compute, NULL, first_opset, last_opset};
      TRY(CustomOpDomain_Add(domain, &definitions[i]));
    }
  }
  return AddCustomOpDomain(options, domain);
}
