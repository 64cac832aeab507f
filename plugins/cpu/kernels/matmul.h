// MATMUL: y = x times the packed matrix a, plus the bias b. For int8 and int4 weights, x is a result of QUANTIZE.
#pragma once
#include "fetching.h"
#include "functions.h"

// A quantised row is its padded groups of int8, and then one of these for each.
typedef struct {
  float scale;
  int32_t offset;  // Cancels the weights' offset binary.
} Group;

typedef struct {
  Matrix m;
  const char* x;
  const float* bias;
  float* y;
  int64_t x_bytes, y_stride, columns;
} Matmul;

// `rows` and `bytes` are constants at each call, so the sums stay in registers. FLOAT_DEPTH inputs serve all the rows.
INLINE void float_tile(const Matmul* p, int64_t panel, int64_t row, int64_t start, Fetch fetch, const int rows, const int bytes) {
  const int vectors = FLOAT_VECTORS(rows);
  const int64_t stop = LEAST(start + FLOAT_DEPTH, p->m.inputs), stride = p->x_bytes / 4;
  const float* x = (const float*)p->x + row * stride;
  for (int64_t strip = 0; strip < PANEL; strip += vectors * LANES) {
    const int64_t column = panel * PANEL + strip, live = p->columns - column;
    const uint8_t* weights = p->m.data + ((panel * p->m.inputs + start) * PANEL + strip) * bytes;
    float* y = p->y + row * p->y_stride + column;
    Floats sums[FLOAT_ROWS][4];
    UNROLLED for (int r = 0; r < rows; ++r) {
      const float* so_far = start ? y + r * p->y_stride : p->bias ? p->bias + column : NULL;
      UNROLLED for (int v = 0; v < vectors; ++v)
        sums[r][v] = so_far ? load_first(so_far + v * LANES, live - v * LANES) : splat(0);
    }
    for (int64_t k = start; k < stop; ++k, weights += PANEL * bytes) {
      fetch_ahead(weights, fetch, PARTS(vectors * bytes, 4));
      Floats w[4];
      UNROLLED for (int v = 0; v < vectors; ++v) w[v] = bytes == 2 ? load_halves(weights + 32 * v) : load((const float*)weights + v * LANES);
      UNROLLED for (int r = 0; r < rows; ++r) {
        const Floats factor = splat(x[r * stride + k]);
        UNROLLED for (int v = 0; v < vectors; ++v) sums[r][v] = multiply_add(factor, w[v], sums[r][v]);
      }
    }
    UNROLLED for (int r = 0; r < rows; ++r)
      UNROLLED for (int v = 0; v < vectors; ++v) store_first(y + r * p->y_stride + v * LANES, sums[r][v], live - v * LANES);
  }
}

// Adds the products of `count` inputs to the sums. Without VNNI, those of nibbles are added up in 16 bits.
INLINE void add_products(Ints sums[][4], const uint8_t* codes, const char* x, int64_t x_bytes, int64_t count, Fetch fetch,
                         const int rows, const int bits) {
  const int vectors = INTEGER_VECTORS(rows);
  for (const char* end = x + count; x < end; codes += 4 * PANEL) {
    fetch_ahead(codes, fetch, vectors);
    UNROLLED for (int half = 0; half < 8 / bits; ++half, x += 4) {
      Ints w[4];
#if !VNNI
      Signed signed_w[4];
#endif
      UNROLLED for (int r = 0; r < rows; ++r) {
        int32_t bytes;  // Not _mm_loadu_si32, which early releases of GCC 11 get wrong.
        memcpy(&bytes, x + r * x_bytes, 4);
        const Ints four = splat_int(bytes);
        UNROLLED for (int v = 0; v < vectors; ++v) {
          if (r == 0) w[v] = bits == 4 ? nibbles(load_ints(codes + 64 * v), half) : load_ints(codes + 64 * v);
#if VNNI
          sums[r][v] = add_dot(sums[r][v], w[v], four);
#else
          if (r == 0 && bits == 8) signed_w[v] = to_signed(w[v]);
          sums[r][v] = bits == 8 ? add_signed_dot(sums[r][v], signed_w[v], four) : add_pairs(sums[r][v], w[v], four);
          SETTLE(sums[r][v]);
#endif
        }
      }
      __asm__ volatile("" ::: "memory");  // Or both halves' weights are held at once, and the sums spill.
    }
  }
}

INLINE void store_totals(const Matmul* p, int64_t panel, int64_t row, int64_t rows, float totals[][PANEL]) {
  const int64_t stride = p->y_stride;
  float* y = p->y + row * stride + panel * PANEL;
  EACH_VECTOR(LEAST(PANEL, p->columns - panel * PANEL), {
    const Floats bias = p->bias ? load_first(p->bias + panel * PANEL + i, left) : splat(0);
    for (int r = 0; r < rows; ++r) store_first(y + r * stride + i, add(load(totals[r] + i), bias), left);
  })
}

#define EACH_SUM UNROLLED for (int r = 0; r < rows; ++r) UNROLLED for (int v = 0; v < vectors; ++v)

// `rows` and `bits` are constants at each call. Each group's sum is exact.
INLINE void integer_tile(const Matmul* p, int64_t panel, int64_t row, Fetch fetch, const int rows, const int bits) {
  const int vectors = INTEGER_VECTORS(rows);
  const int64_t size = p->m.padded_group, x_bytes = p->x_bytes;
  const uint8_t* scales = p->m.data + panel * p->m.panel_bytes;
  const char *x = p->x + row * x_bytes, *groups = x + p->m.groups * size;
  _Alignas(64) float totals[INTEGER_ROWS][PANEL];
  UNROLLED for (int r = 0; r < rows; ++r)
    UNROLLED for (int v = 0; v < 4; ++v) store(totals[r] + v * LANES, splat(0));

  for (const char* end = groups; x < end; x += size, groups += sizeof(Group)) {
    const uint8_t* codes = scales + p->m.scale_bytes;
    fetch_ahead(scales, fetch, 2);
    if (!p->m.half_scales) fetch_ahead(scales + 128, fetch, 2);
    for (int strip = 0; strip < PANEL; strip += vectors * LANES) {
      Ints sums[INTEGER_ROWS][4];
      EACH_SUM sums[r][v] = splat_int(VNNI || bits == 4 ? ((const Group*)(groups + r * x_bytes))->offset : 0);
#if !VNNI
      if (bits == 4)
        for (int64_t at = 0; at < size; at += 32) {  // 16 products of at most 15 * 127 fit in 16 bits.
          Ints pairs[INTEGER_ROWS][4];
          EACH_SUM pairs[r][v] = splat_int(0);
          add_products(pairs, codes + at * PANEL / 2 + 4 * strip, x + at, x_bytes, LEAST(32, size - at), fetch, rows, 4);
          EACH_SUM sums[r][v] = add_widened(sums[r][v], pairs[r][v]);
        }
      else
#endif
        add_products(sums, codes + 4 * strip, x, x_bytes, size, fetch, rows, bits);
      UNROLLED for (int v = 0; v < vectors; ++v) {
        const int column = strip + v * LANES;
        const Floats scale = p->m.half_scales ? load_halves(scales + 2 * column) : load((const float*)scales + column);
        UNROLLED for (int r = 0; r < rows; ++r) {
          const Floats factor = splat(((const Group*)(groups + r * x_bytes))->scale);
          store(totals[r] + column, multiply_add(multiply(to_floats(sums[r][v]), scale), factor, load(totals[r] + column)));
        }
      }
    }
    scales = codes + size * PANEL * bits / 8;
  }
  store_totals(p, panel, row, rows, totals);
}

// A function for each size of tile, so that each has the registers to itself.
#define TILES(n)                                                                                      \
  KERNEL void float_tile_##n(const Matmul* p, int64_t panel, int64_t row, int64_t start, Fetch fetch) { \
    if (p->m.bits == 32) float_tile(p, panel, row, start, fetch, n, 4);                               \
    else float_tile(p, panel, row, start, fetch, n, 2);                                               \
  }                                                                                                   \
  KERNEL void integer_tile_##n(const Matmul* p, int64_t panel, int64_t row, Fetch fetch) {              \
    if (n <= INTEGER_ROWS && p->m.bits == 8) integer_tile(p, panel, row, fetch, n, 8);                \
    if (n <= INTEGER_ROWS && p->m.bits == 4) integer_tile(p, panel, row, fetch, n, 4);                \
  }
TILES(1) TILES(2) TILES(3) TILES(4) TILES(5) TILES(6)
#define BY_ROWS(name, rows) \
  ((rows) == 1 ? name##_1 : (rows) == 2 ? name##_2 : (rows) == 3 ? name##_3 : (rows) == 4 ? name##_4 : (rows) == 5 ? name##_5 : name##_6)

#if WIDENS_BYTES
#include "widening.h"
#endif

KERNEL void multiply_panels(const Matmul p, int64_t rows, int64_t first_panel, int64_t stop_panel) {
#if WIDENS_BYTES
  if (p.m.bits == 8 && rows >= LEAST_WIDE_ROWS && p.m.padded_group <= WIDE_GROUP) {
    for (int64_t panel = first_panel, blocks = PARTS(rows, WIDE_BLOCK); panel < stop_panel; ++panel)
      for (int64_t block = 0; block < blocks; ++block)
        wide_block(&p, panel, share(rows, blocks, block), share(rows, blocks, block + 1) - share(rows, blocks, block));
    return;
  }
#endif
  const int floats = p.m.bits >= 16;
  const int64_t height = floats ? FLOAT_ROWS : INTEGER_ROWS, depth = floats ? FLOAT_DEPTH : p.m.inputs, tiles = PARTS(rows, height);
  // With many rows a task has one panel, and its thread goes on to the next.
  const int64_t from = rows > STREAMED_ROWS ? 0 : first_panel, to = rows > STREAMED_ROWS ? PARTS(p.columns, PANEL) : stop_panel;
  for (int64_t panel = first_panel; panel < stop_panel; ++panel)
    for (int64_t start = 0; start < p.m.inputs; start += depth) {
      const uint8_t* weights = p.m.data + panel * p.m.panel_bytes + start * PANEL * p.m.bits / 8;
      const int64_t bytes = floats ? LEAST(depth, p.m.inputs - start) * PANEL * p.m.bits / 8 : p.m.panel_bytes;
      const int first = panel == from && !start, last = panel + 1 == to && start + depth >= p.m.inputs;
      for (int64_t tile = 0, row = 0; tile < tiles; ++tile, row += height) {
        const Fetch fetch = plan_fetch(tile, tiles, weights, bytes, first, last);
        if (floats) BY_ROWS(float_tile, LEAST(rows - row, height))(&p, panel, row, start, fetch);
        else BY_ROWS(integer_tile, LEAST(rows - row, height))(&p, panel, row, fetch);
      }
    }
}

INLINE void matmul(const Run* run, const Step* step, Piece piece) {
  const Matmul p = {matrix_of(run, step), row_of(run, step->x, piece.first_row, 0), row_of(run, step->b, 0, 0),
                    row_of(run, step->y, piece.first_row, 0), run->buffers[step->x.buffer].row_bytes, stride_of(run, step->y), step->y.width};
  multiply_panels(p, piece.rows, piece.first_panel, piece.stop_panel);
}

// QUANTIZE: y is x rounded to int8 group by group. The numbers are those of the matrix that it is for.
KERNEL void quantize(const Run* run, const Step* step, const float* x, int8_t* y) {
  const Matrix m = matrix_of(run, step);
  Group* group = (Group*)(y + m.groups * m.padded_group);
  for (int64_t left = m.inputs; left > 0; left -= m.group, x += m.group, y += m.padded_group, ++group) {
    const int64_t count = LEAST(left, m.group);
    Floats peak = splat(1e-30f), sum = splat(0);
    EACH_VECTOR(count, {
      const Floats part = load_first(x + i, left);
      peak = maximum(absolute(part), peak), sum = multiply_add(part, splat(0), sum);  // NaN must stay NaN.
    })
    const float largest = greatest_of(peak);
    const Floats factor = splat(127 / largest);
    EACH_VECTOR(count, {
      const Ints codes = to_ints(multiply(load_first(x + i, left), factor));
      store_bytes(y + i, codes), sum = add(sum, to_floats(codes));
    })
    for (int64_t i = PARTS(count, LANES) * LANES; i < m.padded_group; i += LANES) store_bytes(y + i, splat_int(0));
    const float total = sum_of(sum);
    *group = total == total ? (Group){largest / 127, -(int32_t)total * (1 << (m.bits - 1))} : (Group){total, 0};
  }
}

// LOOKUP: y is one column of the packed matrix a, so a table that is also the head is held once.
KERNEL void look_up(const Run* run, const Step* step, int64_t column, float* y) {
  const Matrix m = matrix_of(run, step);
  const uint8_t* at = m.data + column / PANEL * m.panel_bytes;
  column %= PANEL;
  if (m.bits >= 16) {
    for (int64_t i = 0; i < m.inputs; ++i)
      y[i] = m.bits == 16 ? from_half(((const uint16_t*)at)[i * PANEL + column]) : ((const float*)at)[i * PANEL + column];
    return;
  }
  for (int64_t left = m.inputs; left > 0; left -= m.group, y += m.group) {
    const float scale = m.half_scales ? from_half(((const uint16_t*)at)[column]) : ((const float*)at)[column];
    const uint8_t* codes = at + m.scale_bytes + 4 * column;
    for (uint64_t i = 0; i < (uint64_t)LEAST(left, m.group); ++i)
      y[i] = scale * (m.bits == 8 ? codes[i / 4 * 4 * PANEL + i % 4] - 128 : (codes[i / 8 * 4 * PANEL + i % 4] >> (i & 4) & 15) - 8);
    at += m.scale_bytes + m.padded_group * PANEL * m.bits / 8;
  }
}
