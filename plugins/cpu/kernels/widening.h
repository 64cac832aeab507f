// MATMUL for many rows of int8, where 16-bit products are the faster. Each group's weights are widened once for a block
// of rows. The sums are exact, and are scaled in the order of `integer_tile`, so the bits are the same.
#pragma once

enum { WIDE_ROWS = 6, WIDE_BLOCK = 96, WIDE_GROUP = 64, LEAST_WIDE_ROWS = 6 };

typedef struct {
  Ints codes[PANEL / LANES][WIDE_GROUP / 2];  // Of each four inputs, the first and the third, and then the other two.
  Floats scales[PANEL / LANES];
} WideGroup;

INLINE void wide_tile(const WideGroup* w, const char* x, const char* groups, int64_t x_bytes, int64_t size, float* totals,
                      const int rows) {
  union {
    Ints vector[2];
    int32_t pair[2][LANES];
  } wide[WIDE_ROWS];
  UNROLLED for (int r = 0; r < rows; ++r) {
    const Ints bytes = as_ints(load_first((const float*)(x + r * x_bytes), size / 4));
    wide[r].vector[0] = widened(bytes, 0), wide[r].vector[1] = widened(bytes, 1);
  }
  for (int strip = 0; strip < PANEL / LANES; ++strip) {
    Ints sums[WIDE_ROWS];
    UNROLLED for (int r = 0; r < rows; ++r) sums[r] = splat_int(0);
    for (int64_t k = 0; k < size / 4; ++k)
      UNROLLED for (int odd = 0; odd < 2; ++odd) {
        const Ints codes = w->codes[strip][2 * k + odd];
        UNROLLED for (int r = 0; r < rows; ++r) sums[r] = add_short_dot(sums[r], codes, wide[r].pair[odd] + k);
        __asm__ volatile("" ::: "memory");
      }
    UNROLLED for (int r = 0; r < rows; ++r) {
      float* total = totals + r * PANEL + strip * LANES;
      const Floats factor = splat(((const Group*)(groups + r * x_bytes))->scale);
      store(total, multiply_add(multiply(to_floats(sums[r]), w->scales[strip]), factor, load(total)));
    }
  }
}

#define WIDE_TILES(n)                                                                                                  \
  KERNEL void wide_tile_##n(const WideGroup* w, const char* x, const char* groups, int64_t x_bytes, int64_t size, float* totals) { \
    wide_tile(w, x, groups, x_bytes, size, totals, n);                                                                 \
  }
WIDE_TILES(1) WIDE_TILES(2) WIDE_TILES(3) WIDE_TILES(4) WIDE_TILES(5) WIDE_TILES(6)

KERNEL void wide_block(const Matmul* p, int64_t panel, int64_t first, int64_t rows) {
  const int64_t size = p->m.padded_group, group_bytes = p->m.scale_bytes + size * PANEL, tiles = PARTS(rows, WIDE_ROWS);
  const int64_t fetched = PARTS(group_bytes, 64 * tiles) * 64;
  const uint8_t* at = p->m.data + panel * p->m.panel_bytes;
  _Alignas(64) float totals[WIDE_BLOCK][PANEL];
  _Alignas(64) WideGroup w;
  memset(totals, 0, rows * sizeof *totals);
  for (int64_t group = 0; group < p->m.groups; ++group) {
    for (int strip = 0; strip < PANEL / LANES; ++strip) {
      w.scales[strip] = p->m.half_scales ? load_halves(at + 2 * LANES * strip) : load((const float*)at + LANES * strip);
      for (int64_t k = 0; k < size / 4; ++k) {
        const Ints codes = to_signed(load_ints(at + p->m.scale_bytes + 4 * (k * PANEL + strip * LANES))).signs;
        w.codes[strip][2 * k] = widened(codes, 0), w.codes[strip][2 * k + 1] = widened(codes, 1);
      }
    }
    at += group_bytes;
    for (int64_t tile = 0; tile < tiles; ++tile) {
      const int64_t row = share(rows, tiles, tile);
      const char* x = p->x + (first + row) * p->x_bytes;
      for (int64_t line = 0; line < fetched; line += 64) __builtin_prefetch(at + tile * fetched + line, 0, 2);
      BY_ROWS(wide_tile, share(rows, tiles, tile + 1) - row)
      (&w, x + group * size, x + p->m.groups * size + group * sizeof(Group), p->x_bytes, size, totals[row]);
    }
  }
  store_totals(p, panel, first, rows, totals);
}
