// A program is a run of graph nodes as a list of steps, which ../program.py writes. It has the same structures.
#pragma once
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

#define LEAST(a, b) ((a) < (b) ? (a) : (b))
#define MOST(a, b) ((a) > (b) ? (a) : (b))
#define PARTS(total, size) (((total) + (size) - 1) / (size))

enum { LANES = 16, PANEL = 64, KEY_TILE = 16, MAX_HEAD_SIZE = 256 };

// The kinds from COPY on work a row at a time, so that neighbours among them run as one stage.
typedef enum {
  MATMUL, CONVOLUTION, ATTENTION, RECURRENCE, EXPERTS,
  COPY, CONCAT, GATHER, SELECT, LOOKUP, QUANTIZE, NORM, SUM, ROTARY, WRITE_KEYS, WRITE_VALUES,
  ADD, SUBTRACT, MULTIPLY, DIVIDE, MAXIMUM, MINIMUM,
  SQRT, EXP, SIGMOID, TANH, ERF, SILU, GELU, GELU_TANH, SQUARED_RELU, ELU, SOFTPLUS, LOG, SIN, COS,
} Kind;

typedef struct {
  int64_t offset;         // in bytes, from the start of a row of the buffer
  int32_t buffer, width;  // A width of 0 leaves the operand out.
} Operand;

// Each kernel says what its operands and numbers are.
typedef struct {
  int32_t kind, numbers[5];
  float factors[2];
  Operand y, x, a, b, c, d, e;
} Step;

// One sequence's rows of a packed step.
typedef struct {
  int64_t offset, count, slot, position;
  int64_t read, start, write, keep;  // the places of convolution and recurrent state, and the former's rows
  int64_t source_length;
} Segment;

typedef struct {
  char* data;
  int64_t row_bytes, thread_bytes;  // What lives within one stage has a row for each thread, and no more.
  int64_t rows, shape[4], half;
} Buffer;

// Steps that run together, cut into tasks. The stages of a phase do not depend on each other.
typedef struct {
  const Step* steps;
  int64_t count, rows, phase, tasks;
  int64_t parts;           // The tasks for each block of attention, or for each panel of a matrix.
  int64_t spans, queries;  // The room for attention's partial results.
  int64_t first_task, phase_tasks, next_phase;
} Stage;

typedef struct Run Run;
typedef void (*Kernels)(const Run* run, const Stage* stage, int64_t task, int64_t thread);

struct Run {
  Kernels kernels;
  const Buffer* buffers;
  const Segment* segments;
  Stage* stages;
  int64_t segment_count, stage_count, threads;
  float* partials;
  atomic_int* finished_parts;
};

static inline void* row_of(const Run* run, Operand operand, int64_t row, int64_t thread) {
  const Buffer* buffer = run->buffers + operand.buffer;
  return operand.width ? buffer->data + row * buffer->row_bytes + thread * buffer->thread_bytes + operand.offset : NULL;
}

static inline int64_t stride_of(const Run* run, Operand operand) { return run->buffers[operand.buffer].row_bytes / 4; }

static inline const Segment* segment_of(const Run* run, int64_t row) {
  const Segment* first = run->segments;
  for (int64_t count = run->segment_count; count > 1; count -= count / 2)
    if (first[count / 2].offset <= row) first += count / 2;
  return first;
}
