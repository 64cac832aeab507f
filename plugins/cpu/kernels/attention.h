// ATTENTION: the queries x attend to the keys a and the values b, with ALiBi slopes c and a bias d [1, heads, rows, keys].
// The sinks e are one more score for each head, of a key whose value is 0. The numbers are the heads, the sliding window
// or 0, whether a query sees all of its source or text, and whether the bias is [texts, heads, tokens, keys].
// The factors are the scale and the soft cap or 0.
// As in the canonical graph, the bias is -3e4 at least.
//
// Values lie [slots, heads, capacity, size], and keys [slots, heads, capacity / KEY_TILE, size, KEY_TILE], so the
// lanes go across keys for the scores and no sum crosses lanes. Each SPAN of keys, counted from the start of the
// sequence, has a softmax of its own, and these are merged in order. So one query alone, a query among many, and a
// query whose spans went to several threads all give the same bits.
#pragma once
#include <float.h>

#include "functions.h"

// y[r] = the sum over k of x[r][k] times the cache's row k, where `along` steps through k and `across` through vectors.
typedef struct {
  const float* x[FLOAT_ROWS];
  float* y;
  const char *cache, *ahead;  // As many bytes as it reads are fetched from `ahead`, if that is not NULL.
  int64_t y_stride, depth, along, across, columns, half;
} CacheProduct;

// All but `column` are constants at each call, so the sums stay in registers. 0 vectors are the last few columns.
INLINE void cache_tile(CacheProduct* p, int64_t column, const int rows, const int whole_vectors, const int half) {
  const int vectors = MOST(whole_vectors, 1), bytes = vectors * LANES * (half ? 2 : 4);
  const int64_t live = p->columns - column, along = p->along, across = p->across, depth = p->depth;
  const int64_t apart = depth * p->columns * (half ? 1 : 2);  // Two streams come faster than one.
  const char *at = p->cache + column / LANES * across, *ahead = p->ahead;
  Floats sums[FLOAT_ROWS][4];
  UNROLLED for (int r = 0; r < rows; ++r)
    UNROLLED for (int v = 0; v < vectors; ++v) sums[r][v] = splat(0);
  for (int64_t k = 0; k < depth; ++k, at += along) {
    if (ahead) {
      UNROLLED for (int line = 0; line < bytes / 2; line += 64)
        __builtin_prefetch(ahead + line, 0, 3), __builtin_prefetch(ahead + apart + line, 0, 3);
      ahead += bytes / 2;
    }
    Floats cached[4];
    UNROLLED for (int v = 0; v < vectors; ++v)
      if (whole_vectors) cached[v] = half ? load_halves(at + v * across) : load((const float*)(at + v * across));
      else cached[v] = half ? load_first_halves(at, live) : load_first((const float*)at, live);
    UNROLLED for (int r = 0; r < rows; ++r) {
      const Floats factor = splat(p->x[r][k]);
      UNROLLED for (int v = 0; v < vectors; ++v) sums[r][v] = multiply_add(factor, cached[v], sums[r][v]);
    }
  }
  p->ahead = ahead;
  UNROLLED for (int r = 0; r < rows; ++r)
    UNROLLED for (int v = 0; v < vectors; ++v) store(p->y + r * p->y_stride + column + v * LANES, sums[r][v]);
}

INLINE void cache_tiles(CacheProduct* p, const int rows, const int half) {
  int64_t column = 0;
  if (FLOAT_VECTORS(rows) >= 4)
    for (; column + 4 * LANES <= p->columns; column += 4 * LANES) cache_tile(p, column, rows, 4, half);
  if (FLOAT_VECTORS(rows) >= 2)
    for (; column + 2 * LANES <= p->columns; column += 2 * LANES) cache_tile(p, column, rows, 2, half);
  for (; column + LANES <= p->columns; column += LANES) cache_tile(p, column, rows, 1, half);
  if (column < p->columns) cache_tile(p, column, rows, 0, half);
}

#define CACHE_TILES(n) \
  KERNEL void cache_product_##n(CacheProduct* p) { p->half ? cache_tiles(p, n, 1) : cache_tiles(p, n, 0); }
CACHE_TILES(1) CACHE_TILES(2) CACHE_TILES(3) CACHE_TILES(4) CACHE_TILES(5) CACHE_TILES(6)
static void (*const cache_products[])(CacheProduct*) = {NULL, cache_product_1, cache_product_2, cache_product_3,
                                                        cache_product_4, cache_product_5, cache_product_6};

typedef struct {
  const float *q, *bias;
  float* y;
  int64_t first, stop;  // the keys that it sees
  float slope, sink;
} Query;

// Turns a query's products with the keys from `start` on into its scores. Returns the greatest.
INLINE float finish_scores(const Step* step, const Query* query, float* scores, int64_t start, int64_t count) {
  const Floats scale = splat(step->factors[0]), cap = splat(step->factors[1]), masked = splat(-INFINITY);
  Floats peak = splat(-FLT_MAX);  // Not infinite, so a span with no key to see has the weight 0.
  const int plain = !step->factors[1] && !query->bias && !query->slope;
  for (int64_t i = 0, key = start; i < count; i += LANES, key += LANES) {
    Floats score = multiply(load(scores + i), scale);
    if (!plain || key < query->first || key + LANES > query->stop) {
      const Floats distance = add(lane_numbers(), splat(key - query->stop + 1));
      if (step->factors[1]) score = multiply(cap, hyperbolic_tangent(divide(score, cap)));
      if (query->bias) score = add(score, maximum(splat(-3e4f), load_first(query->bias + key, query->stop - key)));
      if (query->slope) score = multiply_add(distance, splat(query->slope), score);
      score = if_less(splat(0), distance, masked, score);
      score = if_less(distance, splat(query->first - query->stop + 1), masked, score);
    }
    store(scores + i, score), peak = maximum(score, peak);
  }
  return greatest_of(peak);
}

// The partial results of some queries over one span. Returns 0 if they see none of it.
KERNEL int attend_span(const Run* run, const Step* step, const Block* block, const Query* queries, int rows, int64_t span,
                       int fetch, float* partials) {
  const Buffer *keys = run->buffers + step->a.buffer, *values = run->buffers + step->b.buffer;
  const int64_t first = MOST(span * SPAN, queries[0].first), stop = LEAST((span + 1) * SPAN, queries[rows - 1].stop);
  if (first >= stop) return 0;
  const int64_t start = first / KEY_TILE * KEY_TILE, count = PARTS(stop - start, KEY_TILE) * KEY_TILE;
  const int64_t slot = block->segment->slot, size = partial_size(values);
  const char* first_value = cache_at(values, slot, block->kv_head, first);
  _Alignas(64) float scores[FLOAT_ROWS][SPAN];

  CacheProduct p = {.y = scores[0], cache_at(keys, slot, block->kv_head, start), fetch ? first_value : NULL, SPAN, keys->shape[3],
                    KEY_TILE * (keys->half ? 2 : 4), KEY_TILE * token_bytes(keys), count, keys->half};
  for (int r = 0; r < rows; ++r) p.x[r] = queries[r].q;
  cache_products[rows](&p);

  for (int r = 0; r < rows; ++r) partials[(r + 1) * size - LANES] = finish_scores(step, queries + r, scores[r], start, count);
  for (int r = 0; r < rows; ++r) {
    const Floats peak = splat(partials[(r + 1) * size - LANES]);
    Floats total = splat(0);
    for (int64_t i = 0; i < count; i += LANES) {
      const Floats weights = exponential(subtract(load(scores[r] + i), peak));
      store(scores[r] + i, weights), total = add(total, weights);
    }
    partials[(r + 1) * size - LANES + 1] = sum_of(total);
  }

  // After a head's last span, this thread or another goes on to the next head.
  const int last = span + 1 == block->stop_span;
  const char* next_keys = cache_at(keys, slot, block->kv_head + last, (last ? block->first_span : span + 1) * SPAN);
  p = (CacheProduct){.y = partials, first_value, fetch ? next_keys : NULL, size, stop - first, token_bytes(values),
                     LANES * (values->half ? 2 : 4), values->shape[3], values->half};
  for (int r = 0; r < rows; ++r) p.x[r] = scores[r] + first - start;
  cache_products[rows](&p);
  return 1;
}

INLINE void clear_partials(float* partials, int64_t count, int64_t size) {
  memset(partials, 0, count * size * sizeof *partials);
  for (int64_t i = 1; i <= count; ++i) partials[i * size - LANES] = -FLT_MAX;
}

KERNEL void merge_partials(float* into, const float* from, int64_t count, int64_t size) {
  for (const int64_t last = size - LANES; count--; into += size, from += size) {
    const Floats ours = splat(into[last]), theirs = splat(from[last]);
    const Floats shrink = exponential(negate(absolute(subtract(ours, theirs))));
    const Floats keep = if_less(ours, theirs, shrink, splat(1)), take = if_less(ours, theirs, splat(1), shrink);
    for (int64_t i = 0; i < last; i += LANES)
      store(into + i, multiply_add(load(from + i), take, multiply(load(into + i), keep)));
    float total[LANES];
    store(total, multiply_add(splat(from[last + 1]), take, multiply(splat(into[last + 1]), keep)));
    into[last] = MOST(into[last], from[last]), into[last + 1] = total[0];
  }
}

INLINE Query query_of(const Run* run, const Step* step, const Block* block, int64_t token, int64_t head) {
  const int64_t row = block->segment->offset + token;
  const float *slopes = row_of(run, step->c, 0, 0), *bias = row_of(run, step->d, 0, 0), *sinks = row_of(run, step->e, row, 0);
  const int64_t* shape = run->buffers[step->d.buffer].shape;
  const int64_t text = shape[0] > 1 ? block->segment - run->segments : 0, line = step->numbers[3] ? token : row;
  return (Query){(float*)row_of(run, step->x, row, 0) + head * run->buffers[step->a.buffer].shape[3],
                 bias ? bias + ((text * shape[1] + (shape[1] > 1 ? head : 0)) * shape[2] + (shape[2] > 1 ? line : 0)) * shape[3] : NULL,
                 (float*)row_of(run, step->y, row, 0) + head * run->buffers[step->b.buffer].shape[3],
                 first_key(step, block->segment, token), stop_key(step, block->segment, token), slopes ? slopes[head] : 0,
                 sinks ? sinks[head] : 0};
}

KERNEL void attend(const Run* run, const Stage* stage, int64_t task) {
  const Step* step = stage->steps;
  const Block block = block_of(run, stage, task);
  const int64_t size = partial_size(run->buffers + step->b.buffer), value_size = run->buffers[step->b.buffer].shape[3];
  const int64_t span_floats = stage->queries * size, split = stage->parts > 1;
  Query queries[BLOCK];
  for (int64_t i = 0, token = block.first / block.shared, head = block.first % block.shared; i < block.count; ++i) {
    queries[i] = query_of(run, step, &block, token, block.kv_head * block.shared + head);
    if (++head == block.shared) head = 0, ++token;
  }
  _Alignas(64) float merged[block.count * size], own[FLOAT_ROWS * size];
  float* shared = split ? run->partials + block.index * stage->spans * span_floats : NULL;
  clear_partials(merged, block.count, size);
  for (int64_t i = 0; i < block.count && step->e.width; ++i)  // A softmax that has seen the sink alone.
    merged[(i + 1) * size - LANES] = MOST(-3e4f, queries[i].sink), merged[(i + 1) * size - LANES + 1] = 1;

  for (int64_t span = block.from; span < block.to; ++span)
    for (int64_t i = 0; i < block.count; i += FLOAT_ROWS) {
      const int rows = LEAST(FLOAT_ROWS, block.count - i);
      float* partials = split ? shared + (span - block.first_span) * span_floats + i * size : own;
      const int seen = attend_span(run, step, &block, queries + i, rows, span, i == 0, partials);
      if (seen && !split) merge_partials(merged + i * size, partials, rows, size);
      if (!seen && split) clear_partials(partials, rows, size);
    }
  if (split) {  // The part that ends last merges them all.
    if (atomic_fetch_add_explicit(run->finished_parts + block.index, 1, memory_order_acq_rel) + 1 < stage->parts) return;
    atomic_store_explicit(run->finished_parts + block.index, 0, memory_order_relaxed);
    for (int64_t span = 0; span < block.stop_span - block.first_span; ++span)
      merge_partials(merged, shared + span * span_floats, block.count, size);
  }
  for (int64_t i = 0; i < block.count; ++i) {
    const Floats share = splat(1 / merged[(i + 1) * size - LANES + 1]);
    for (int64_t at = 0; at < value_size; at += LANES)
      store_first(queries[i].y + at, multiply(load(merged + i * size + at), share), value_size - at);
  }
}

// WRITE_KEYS and WRITE_VALUES: the row x goes to its token's place in the cache a, or without one in y.
KERNEL void write_cache(const Run* run, const Step* step, const float* x, int64_t row) {
  const Buffer* cache = run->buffers + (step->a.width ? step->a : step->y).buffer;
  const Segment* segment = segment_of(run, row);
  const int64_t position = segment->position + row - segment->offset, size = cache->shape[3];
  const int64_t lane = step->kind == WRITE_KEYS ? position % KEY_TILE : 0;
  for (int64_t head = 0; head < cache->shape[1]; ++head, x += size) {
    void* to = cache_at(cache, segment->slot, head, position - lane);
    uint16_t halves[MAX_HEAD_SIZE];
    for (int64_t i = 0; cache->half && i < size; i += LANES) store_halves(halves + i, load_first(x + i, size - i));
    if (step->kind == WRITE_VALUES) memcpy(to, cache->half ? (void*)halves : x, token_bytes(cache));
    else if (cache->half) UNROLLED for (int64_t i = 0; i < size; ++i) ((uint16_t*)to)[i * KEY_TILE + lane] = halves[i];
    else UNROLLED for (int64_t i = 0; i < size; ++i) ((float*)to)[i * KEY_TILE + lane] = x[i];
  }
}
