// Asking for weights before they are needed. Decoding waits for little else.
#pragma once

enum { FETCH_NOTHING, FETCH_TO_KEEP, FETCH_ONCE, FETCH_TWO_PAGES, FETCH_PART };

typedef struct {
  int how, shift;
  uintptr_t base;  // FETCH_PART asks for base + (at >> shift) while the weights at `at` are read.
} Fetch;

// For one of the `tiles` tiles of rows that all read the `bytes` of weights at `start`.
INLINE Fetch plan_fetch(int64_t tile, int64_t tiles, const void* start, int64_t bytes, int first, int last) {
  // On AMD's processors, weights that are read once bypass the last cache, which then keeps the K/V cache and the
  // interpreter. On Intel's that hint nearly halves the rate, and reading from two pages in turn raises it.
  if (tiles == 1) return (Fetch){__builtin_cpu_is("amd") ? FETCH_ONCE : FETCH_TWO_PAGES};
  if (tile == 0 && first) return (Fetch){FETCH_TO_KEEP};
  // The last two or four tiles each ask for a part of the next weights, so memory is busy while they compute.
  const int shift = tiles < 4 ? 1 : 2, part = tile - (tiles - (1 << shift));
  if (last || part < 0) return (Fetch){FETCH_NOTHING};
  return (Fetch){FETCH_PART, shift, (uintptr_t)start + bytes + (part * bytes >> shift) - ((uintptr_t)start >> shift)};
}

// To be called for each `lines` cache lines that are read at `at`. A stream is fetched about 8 KiB ahead.
INLINE void fetch_ahead(const void* at, Fetch fetch, const int lines) {
  const uintptr_t ahead = (uintptr_t)at + 8192;
  if (fetch.how == FETCH_NOTHING) return;
  if (fetch.how == FETCH_ONCE) {
    UNROLLED for (int line = 0; line < lines; ++line) __builtin_prefetch((char*)ahead + 64 * line, 0, 0);
  } else if (fetch.how == FETCH_PART) {
    const char* first = (char*)(fetch.base + ((uintptr_t)at >> fetch.shift));
    UNROLLED for (int line = 0; 2 * line < lines; ++line) __builtin_prefetch(first + 64 * line, 0, 2);
  } else if (fetch.how == FETCH_TWO_PAGES && lines > 1) {
    const char* first = (char*)(ahead - ahead % 8192 / 2);
    UNROLLED for (int line = 0; line < lines; ++line) __builtin_prefetch(first + line % 2 * 4096 + line / 2 * 64, 0, 3);
  } else {
    UNROLLED for (int line = 0; line < lines; ++line) __builtin_prefetch((char*)ahead + 64 * line, 0, 3);
  }
}
