// Asking for memory before it is needed. Decoding waits for little else.
#pragma once

enum { FETCH_NOTHING, FETCH_TO_KEEP, FETCH_ONCE, FETCH_TWO_PAGES };

// On AMD's processors, weights that are read once bypass the last cache, which then keeps the K/V cache and the
// interpreter. On Intel's that hint nearly halves the rate, and reading from two pages in turn raises it.
INLINE int fetch_for_one_pass(void) { return __builtin_cpu_is("amd") ? FETCH_ONCE : FETCH_TWO_PAGES; }

// As many lines as lie at `at`, from about 8 KiB further on.
INLINE void fetch_ahead(const void* at, int how, const int lines) {
  const uintptr_t ahead = (uintptr_t)at + 8192;
  if (how == FETCH_NOTHING) return;
  if (how == FETCH_ONCE) {
    UNROLLED for (int line = 0; line < lines; ++line) __builtin_prefetch((char*)ahead + 64 * line, 0, 0);
  } else if (how == FETCH_TWO_PAGES && lines > 1) {
    const char* first = (char*)(ahead - ahead % 8192 / 2);
    UNROLLED for (int line = 0; line < lines; ++line) __builtin_prefetch(first + line % 2 * 4096 + line / 2 * 64, 0, 3);
  } else {
    UNROLLED for (int line = 0; line < lines; ++line) __builtin_prefetch((char*)ahead + 64 * line, 0, 3);
  }
}
