// The onnxruntime operator that runs a program. It checks its inputs against what the program declares, and every
// index in them, so the kernels need not.
#include <cpuid.h>
#include <stdlib.h>
#include <string.h>

#include "onnxruntime_abi.h"
#include "tasks.h"
#include "threads.h"

#define EXPORTED __attribute__((visibility("default")))
#define TRY(call) do { Status failed = (call); if (failed) return failed; } while (0)
#define REQUIRE(fact) do { if (!(fact)) return CreateStatus(INVALID_ARGUMENT, "expected " #fact); } while (0)

enum { MAX_RANK = 8, LINE = 64 };

// What each buffer is. ../program.py describes them.
enum { WEIGHTS, ROWS, SEGMENTS, INPUT, IDS, CACHE, SOURCE_CACHE, HISTORY, RECURRENT, BIAS, TEXT_BIAS, OUTPUT, SHARED, TEXT_CACHE, LOCAL };

typedef struct {
  int32_t role, index, rows, rank;  // `index` is of the input or output, and `rows` of the buffer that counts its rows.
  int64_t number, shape[4];
} Declaration;

typedef struct {
  int32_t first, count, rows, phase;
} StageDeclaration;

// Followed by the steps, the buffers' declarations and the stages' declarations.
typedef struct {
  int64_t steps, buffers, stages, local_bytes, set, threads, unused[2];
} Header;

typedef struct {
  void* data;
  int type;
  size_t rank;
  const int64_t* shape;
  int64_t size;
} Tensor;

void kernels_avx2(const Run*, const Stage*, int64_t, int64_t), kernels_avx_vnni(const Run*, const Stage*, int64_t, int64_t),
    kernels_avx512(const Run*, const Stage*, int64_t, int64_t), kernels_avx512_vnni(const Run*, const Stage*, int64_t, int64_t);
static const Kernels sets[] = {kernels_avx2, kernels_avx_vnni, kernels_avx512, kernels_avx512_vnni};

// A bit for each of `sets`.
EXPORTED int supported_sets(void) {
  unsigned a = 0, b, c = 0, d;
  const int f16c = __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C;
  const int avx_vnni = __get_cpuid_count(7, 0, &a, &b, &c, &d) && a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a & 1 << 4;
  if (!f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  const int avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return 1 | avx_vnni << 1 | avx512 << 2 | (avx512 && __builtin_cpu_supports("avx512vnni")) << 3;
}

static Status read_input(void* context, size_t index, Tensor* tensor) {
  void* value;
  TRY(KernelContext_GetInput(context, index, &value));
  REQUIRE(value);
  TRY(GetTensorMutableData(value, &tensor->data));
  TRY(GetTensorElementTypeAndShapeDataReference(value, &tensor->type, &tensor->shape, &tensor->rank));
  tensor->size = 1;
  for (size_t axis = 0; axis < tensor->rank; ++axis) tensor->size *= tensor->shape[axis];
  return NULL;
}

static Status make_output(void* context, size_t index, const int64_t* shape, size_t rank, char** data) {
  void* value;
  TRY(KernelContext_GetOutput(context, index, shape, rank, &value));
  return GetTensorMutableData(value, (void**)data);
}

static int64_t width_of(const Declaration* declared) {
  int64_t width = 1;
  for (int axis = 0; axis < declared->rank; ++axis) width *= declared->shape[axis];
  return width;
}

static Status check_segments(const Run* run, int64_t rows) {
  int64_t offset = 0;
  for (const Segment* s = run->segments; s < run->segments + run->segment_count; offset += s++->count) {
    REQUIRE(s->offset == offset && s->count > 0 && s->count <= rows - offset && s->position >= 0);
    REQUIRE(s->keep >= 0 && s->keep <= s->count);
  }
  REQUIRE(offset == rows);
  return NULL;
}

// The tensors that segments index. They are written in place, though onnxruntime takes them for inputs.
static Status bind_state(const Run* run, const Declaration* declared, Tensor t, Buffer* buffer) {
  const int role = declared->role;
  const int64_t* shape = buffer->shape;
  REQUIRE(t.rank <= 4 && t.size > 0 && (t.type == FLOAT || (t.type == FLOAT16 && (role == CACHE || role == SOURCE_CACHE))));
  for (size_t axis = 0; axis < 4; ++axis) buffer->shape[axis] = axis + t.rank < 4 ? 1 : t.shape[axis + t.rank - 4];
  buffer->half = t.type == FLOAT16;
  if (role == BIAS) {
    REQUIRE(shape[0] == 1 && (shape[1] == 1 || shape[1] == declared->number) && (shape[2] == 1 || shape[2] == buffer->rows));
  } else if (role == TEXT_BIAS) {
    REQUIRE((shape[0] == 1 || shape[0] == run->segment_count) && (shape[1] == 1 || shape[1] == declared->number));
  } else if (role == HISTORY || role == RECURRENT) {
    REQUIRE(t.rank == 3 && shape[3] == declared->shape[1] && shape[2] >= declared->shape[0]);
    buffer->row_bytes = shape[2] * shape[3] * 4;
  } else {
    REQUIRE(t.rank == 4 && !memcmp(shape + 1, declared->shape, 3 * sizeof *shape));
    buffer->row_bytes = shape[1] * shape[2] * token_bytes(buffer);
  }
  for (const Segment* s = run->segments; s < run->segments + run->segment_count; ++s) {
    if (role == BIAS) REQUIRE(s->position <= shape[3] - s->count);
    if (role == TEXT_BIAS) REQUIRE(s->count <= shape[3] && (shape[2] == 1 || s->count <= shape[2]));
    if (role == CACHE || role == SOURCE_CACHE) REQUIRE(s->slot >= 0 && s->slot < shape[0]);
    if (role == CACHE) REQUIRE(s->position <= shape[2] - s->count);
    if (role == SOURCE_CACHE) REQUIRE(s->source_length > 0 && s->source_length <= shape[2]);
    if (role == HISTORY || role == RECURRENT)
      REQUIRE(s->read >= 0 && s->read < shape[1] && s->write >= 0 && s->write < shape[1] && s->read != s->write);
    if (role == HISTORY) REQUIRE(s->start >= 0 && MOST(s->start, s->keep) <= shape[2] - declared->shape[0]);
  }
  return NULL;
}

// One layer's keys or values, of whole texts. A text's slot is the tile of keys at which it starts.
static Status bind_text_cache(const Run* run, const Declaration* declared, Buffer* buffer) {
  memcpy(buffer->shape, (int64_t[]){1, declared->shape[0], buffer->rows, declared->shape[1]}, sizeof buffer->shape);
  buffer->row_bytes = KEY_TILE * token_bytes(buffer);
  REQUIRE(buffer->rows % KEY_TILE == 0);
  for (const Segment* s = run->segments; s < run->segments + run->segment_count; ++s)
    REQUIRE(!s->position && s->source_length == s->count && s->slot >= 0 && s->slot <= buffer->rows / KEY_TILE - PARTS(s->count, KEY_TILE));
  return NULL;
}

// What a buffer takes of the program's working memory.
static int64_t working_bytes(const Declaration* declared, const Buffer* buffer) {
  if (declared->role == TEXT_CACHE) return buffer->rows * width_of(declared) * 4;
  return declared->role == SHARED ? buffer->rows * buffer->row_bytes : 0;
}

static Status bind(void* context, Run* run, const Declaration* all, Buffer* buffers, int64_t index) {
  const Declaration* declared = all + index;
  Buffer* buffer = buffers + index;
  const int role = declared->role;
  const int64_t width = width_of(declared);
  Tensor t = {0};
  buffer->rows = buffers[declared->rows].rows;
  if (role == SHARED) buffer->row_bytes = PARTS(width * 4, LINE) * LINE;
  if (role == SHARED || role == LOCAL) return NULL;
  if (role == TEXT_CACHE) return bind_text_cache(run, declared, buffer);
  if (role == OUTPUT) {  // Its first axes are those that its rows are counted over.
    int64_t shape[MAX_RANK + 4];
    TRY(read_input(context, all[declared->rows].index, &t));
    const size_t leading = t.rank - all[declared->rows].number;
    memcpy(shape, t.shape, leading * sizeof *shape), memcpy(shape + leading, declared->shape, sizeof declared->shape);
    buffer->row_bytes = width * 4;
    return make_output(context, declared->index, shape, leading + declared->rank, &buffer->data);
  }
  TRY(read_input(context, declared->index, &t));
  buffer->data = t.data;
  switch (role) {
    case WEIGHTS: return NULL;
    case ROWS:
      REQUIRE(t.rank <= MAX_RANK && (int64_t)t.rank >= declared->number);
      buffer->rows = 1;
      for (size_t axis = 0; axis < t.rank - declared->number; ++axis) buffer->rows *= t.shape[axis];
      return NULL;
    case SEGMENTS:
      REQUIRE(t.type == INT64 && t.rank == 2 && t.shape[1] * 8 == sizeof(Segment));
      run->segments = t.data, run->segment_count = t.shape[0];
      return check_segments(run, buffer->rows);
    case INPUT:
      REQUIRE(t.type == FLOAT && t.size == buffer->rows * width);
      buffer->row_bytes = width * 4;
      return NULL;
    case IDS: {
      REQUIRE(t.type == INT64 && t.size == buffer->rows * width);
      const int64_t *ids = t.data, limit = declared->number > 0 ? declared->number : buffers[-declared->number].rows;
      for (int64_t i = 0; i < t.size; ++i) REQUIRE(ids[i] < limit && ids[i] >= MOST(declared->number, 0) * -1);
      buffer->row_bytes = width * sizeof *ids;
      return NULL;
    }
    default: return bind_state(run, declared, t, buffer);
  }
}

static void parallel_for(void* context, void (*work)(void*, size_t), size_t count, void* data) {
  if (KernelContext_ParallelFor(context, work, count, 0, data)) work(data, 0);
}

static Status run_program(void* context, const Header* header, Buffer* buffers, Stage* stages) {
  const Step* steps = (const Step*)(header + 1);
  const Declaration* declared = (const Declaration*)(steps + header->steps);
  const StageDeclaration* listed = (const StageDeclaration*)(declared + header->buffers);
  atomic_int finished_parts[MAX_SPLIT_BLOCKS] = {0};
  Run run = {sets[header->set], buffers, NULL, stages, 0, header->stages, header->threads, NULL, finished_parts};
  for (int64_t i = 0; i < header->buffers; ++i) TRY(bind(context, &run, declared, buffers, i));
  for (int64_t i = 0; i < header->stages; ++i)
    stages[i] = (Stage){steps + listed[i].first, listed[i].count, buffers[listed[i].rows].rows, listed[i].phase};

  // The first output is the memory between the steps, so that it comes from the session's arena.
  const int64_t partial_bytes = plan_stages(&run) * 4, local_bytes = header->local_bytes * run.threads;
  int64_t bytes = LINE + local_bytes + partial_bytes;
  for (int64_t i = 0; i < header->buffers; ++i) bytes += working_bytes(declared + i, buffers + i);
  char* local;
  TRY(make_output(context, 0, &(int64_t){bytes / 4}, 1, &local));
  local += -(uintptr_t)local % LINE;
  run.partials = (float*)(local + local_bytes);
  char* shared = local + local_bytes + partial_bytes;
  for (int64_t i = 0; i < header->buffers; ++i) {
    if (declared[i].role == LOCAL) buffers[i].data = local, buffers[i].thread_bytes = header->local_bytes;
    if (declared[i].role == SHARED || declared[i].role == TEXT_CACHE) buffers[i].data = shared;
    shared += working_bytes(declared + i, buffers + i);
  }
  return run_stages(&run, parallel_for, context) ? NULL : CreateStatus(INVALID_ARGUMENT, "out of memory");
}

// The first input holds the weights and the programs. Both are the lowering's own, and are trusted.
static Status compute(void* kernel, void* context) {
  const int64_t offset = *(int64_t*)kernel;
  Tensor arena;
  TRY(read_input(context, 0, &arena));
  REQUIRE(arena.type == UINT8 && offset >= 0 && offset <= arena.size - (int64_t)sizeof(Header));
  const Header* header = (const Header*)((char*)arena.data + offset);
  Buffer* buffers = calloc(1, header->buffers * sizeof(Buffer) + header->stages * sizeof(Stage));
  REQUIRE(buffers);
  const Status status = run_program(context, header, buffers, (Stage*)(buffers + header->buffers));
  free(buffers);
  return status;
}

static Status create(const Operator* op, Table table, const void* info, void** kernel) {
  int64_t offset;
  TRY(KernelInfoGetAttribute_int64(info, "offset", &offset));
  REQUIRE((*kernel = malloc(sizeof offset)));
  memcpy(*kernel, &offset, sizeof offset);
  return NULL;
}

static const char* name(const Operator* op) { return "Program"; }
static const char* provider(const Operator* op) { return "CPUExecutionProvider"; }
static int any_type(const Operator* op, size_t index) { return ANY_TYPE; }
static int float_type(const Operator* op, size_t index) { return FLOAT; }
static size_t one_list(const Operator* op) { return 1; }
static int variadic(const Operator* op, size_t index) { return VARIADIC; }
static int default_memory(const Operator* op, size_t index) { return 0; }
static int zero(const Operator* op) { return 0; }
static int one(const Operator* op) { return 1; }
static int last_opset(const Operator* op) { return INT32_MAX; }

// One domain serves every session, and lives as long as the process. The caller serialises these calls.
EXPORTED Status RegisterCustomOps(void* options, const TableSource* source) {
  static const Operator program = {OPERATOR_VERSION, NULL, name, provider, any_type, one_list, float_type, one_list, NULL, free,
                                   variadic, variadic, default_memory, one, zero, one, one, create, compute, NULL, one, last_opset};
  static void* domain;
  if (!domain) {
    ort = source->table(TABLE_VERSION);
    TRY(CreateCustomOpDomain("mdha.cpu", &domain));
    TRY(CustomOpDomain_Add(domain, &program));
  }
  return AddCustomOpDomain(options, domain);
}
