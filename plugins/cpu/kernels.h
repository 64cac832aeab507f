// CPU kernels for x86-64 with AVX-512 VNNI. They know nothing of onnxruntime; operators.c wraps them.
#pragma once
#include <stddef.h>
#include <stdint.h>

// Runs task(data, 0) to task(data, count - 1) on the session's threads, and returns when all are done.
typedef void (*Task)(void* data, size_t index);
void run_tasks(void* pool, Task task, size_t count, void* data);

enum { PANEL = 64, MAX_HEAD_SIZE = 256 };

typedef struct {
  const float *x, *state;  // [batch, length, channels] and [batch, taps - 1, channels]
  const float* weights;    // [panels, taps + 1, PANEL], with the bias last
  float *y, *next_state;
  int64_t batch, length, channels, taps;
} Convolution;

typedef struct {
  const float* x;  // [rows, inputs]
  // With 32 bits, floats [panels, inputs, PANEL]. With 8, offset binary [panels, inputs / 4, PANEL, 4].
  // With 4, [panels, inputs / 8, PANEL, 4], where each high nibble is for the input four after its low one.
  const uint8_t* weights;
  const float* scales;  // [panels, inputs / block, PANEL], for integers
  const float* bias;    // [outputs] or NULL
  float* y;             // [rows, outputs]
  int64_t rows, inputs, outputs, block, bits, panels, tasks;
  int64_t squared_relu;            // whether it follows the product
  const Convolution* convolution;  // then this, from y to y, or NULL
} Product;

static inline int64_t first_panel(const Product* p, int64_t task) { return task * p->panels / p->tasks; }

typedef struct {
  const float* qkv;          // [batch, length, (heads + 2 * kv_heads) * size]
  float *keys, *values;      // [batch, kv_heads, capacity, size], written in place
  const int64_t* positions;  // [batch]
  const float *cos, *sin;    // [table_rows, size / 2] or NULL
  const float* slopes;       // [heads] or NULL
  float* y;                  // [batch, length, heads * size]
  int64_t batch, length, heads, kv_heads, size, capacity, table_rows;
  float scale;
} Attention;

void multiply_floats(void* pool, const Product* p);
int multiply_integers(void* pool, const Product* p);  // 0 if it could not get memory
void finish_task(const Product* p, int64_t task);
void convolve(void* pool, const Convolution* c);
void convolve_part(const Convolution* c, int64_t first_row, int64_t stop_row, int64_t start, int64_t stop);
void attend(void* pool, const Attention* a);
