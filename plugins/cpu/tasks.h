// How each kind of step is cut into tasks, for the kernels and for the threads that run them.
#pragma once
#include "program.h"

enum { TASK_BYTES = 1 << 19, TASK_ROWS = 8, STREAMED_ROWS = 32, SPAN = 128, BLOCK = 72, MAX_SPLIT_BLOCKS = 64, STATE_COLUMNS = 256 };

// The first of `total` things that falls to `task`. The early tasks get the spare ones.
static inline int64_t share(int64_t total, int64_t tasks, int64_t task) { return PARTS(total * task, tasks); }

// A packed matrix, from MATMUL's or LOOKUP's numbers. It is a list of panels of PANEL columns.
//
// With 32 or 16 bits a panel is floats [inputs, PANEL]. Otherwise it is, for each group of inputs, PANEL scales and
// then the codes in offset binary, padded with zeros to 16 inputs: [inputs / 4, PANEL, 4] with 8 bits, and
// [inputs / 8, PANEL, 4] with 4, where each high nibble is for the input four after its low one.
typedef struct {
  const uint8_t* data;
  int64_t inputs, group, bits, half_scales, groups, padded_group, scale_bytes, panel_bytes;
} Matrix;

static inline Matrix matrix_of(const Run* run, const Step* step) {
  Matrix m = {row_of(run, step->a, 0, 0), step->numbers[0], step->numbers[1], step->numbers[2], step->numbers[3]};
  if (m.bits >= 16) return m.panel_bytes = m.inputs * PANEL * m.bits / 8, m;
  m.groups = PARTS((uint32_t)m.inputs, (uint32_t)m.group), m.padded_group = PARTS(m.group, LANES) * LANES;
  m.scale_bytes = PANEL * (m.half_scales ? 2 : 4);
  m.panel_bytes = m.groups * (m.scale_bytes + m.padded_group * PANEL * m.bits / 8);
  return m;
}

// The bytes of one input of the matrix: floats, or a result of QUANTIZE.
static inline int64_t input_bytes(const Matrix* m) { return m->bits >= 16 ? m->inputs * 4 : m->groups * (m->padded_group + 8); }

// The columns of one result of a MATMUL or a CONVOLUTION, or of one expert's.
static inline int64_t columns_of(const Step* step) { return step->y.width / (step->kind == EXPERTS ? step->b.width : 1); }

// One task of such a step. Its rows start where a thread's share of the steps that work a row at a time does.
typedef struct {
  int64_t first_row, rows, first_panel, stop_panel;
} Piece;

static inline Piece piece_of(const Stage* stage, int64_t task) {
  const int64_t across = stage->tasks / stage->parts, panels = PARTS(columns_of(stage->steps), PANEL);
  const int64_t row_tasks = PARTS(stage->rows, TASK_ROWS), first = share(row_tasks, stage->parts, task / across) * TASK_ROWS;
  const int64_t stop = LEAST(stage->rows, share(row_tasks, stage->parts, task / across + 1) * TASK_ROWS);
  return (Piece){first, stop - first, share(panels, across, task % across), share(panels, across, task % across + 1)};
}

// A RECURRENCE has so many tasks for each head of each segment.
static inline int64_t state_parts(const Step* step) { return PARTS(step->y.width / step->numbers[0], STATE_COLUMNS); }

// Up to BLOCK queries of one segment that share a K/V head. Query i is head i % shared of token i / shared.
typedef struct {
  const Segment* segment;
  int64_t index, kv_head, shared, first, count;
  int64_t first_span, stop_span;  // of the keys that any of them sees
  int64_t from, to;               // the spans among those that are this task's
} Block;

// A token sees the keys from `first_key` to before `stop_key`.
static inline int64_t stop_key(const Step* step, const Segment* segment, int64_t token) {
  return step->numbers[2] ? segment->source_length : segment->position + token + 1;
}

static inline int64_t first_key(const Step* step, const Segment* segment, int64_t token) {
  return step->numbers[1] ? MOST(0, stop_key(step, segment, token) - step->numbers[1]) : 0;
}

static inline Block block_of(const Run* run, const Stage* stage, int64_t task) {
  const Step* step = stage->steps;
  const int64_t kv_heads = run->buffers[step->a.buffer].shape[1];
  Block b = {run->segments, task / stage->parts, .shared = step->numbers[0] / kv_heads};
  int64_t index = b.index, blocks;
  for (; index >= (blocks = PARTS(b.segment->count * b.shared, BLOCK)) * kv_heads; ++b.segment) index -= blocks * kv_heads;
  b.kv_head = index % kv_heads;
  b.first = (blocks - 1 - index / kv_heads) * BLOCK;  // The last tokens have the most keys, so they start first.
  b.count = LEAST(BLOCK, b.segment->count * b.shared - b.first);
  b.first_span = first_key(step, b.segment, b.first / b.shared) / SPAN;
  b.stop_span = PARTS(stop_key(step, b.segment, (b.first + b.count - 1) / b.shared), SPAN);
  b.from = b.first_span + share(b.stop_span - b.first_span, stage->parts, task % stage->parts);
  b.to = b.first_span + share(b.stop_span - b.first_span, stage->parts, task % stage->parts + 1);
  return b;
}

static inline int64_t token_bytes(const Buffer* cache) { return cache->shape[3] * (cache->half ? 2 : 4); }

static inline char* cache_at(const Buffer* cache, int64_t slot, int64_t head, int64_t token) {
  return cache->data + slot * cache->row_bytes + (head * cache->shape[2] + token) * token_bytes(cache);
}

// The floats of one query's partial result: the weighted values, then the greatest score and the sum of the weights.
static inline int64_t partial_size(const Buffer* values) { return (PARTS(values->shape[3], LANES) + 1) * LANES; }
