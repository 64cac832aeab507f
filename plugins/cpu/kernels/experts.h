// EXPERTS: for each of a row's ids b, y has x times that expert's matrix. x has one input, or one for each id.
// The packed matrix a has the experts one after another, each in whole panels. Number 4 is how many there are.
#pragma once
#include "matmul.h"

enum { GATHERED_BYTES = 1 << 18, GATHERED_ROWS = 48 };

// An expert's rows are brought together, so its weights are read once for all of them, and not at all if it has none.
KERNEL void multiply_by_experts(const Run* run, const Step* step, int64_t rows, int64_t first_panel, int64_t stop_panel) {
  const Matrix m = matrix_of(run, step);
  const int64_t experts = step->numbers[4], slots = step->b.width, outputs = columns_of(step), x_bytes = input_bytes(&m);
  const int64_t first = first_panel * PANEL, columns = LEAST(stop_panel * PANEL, outputs) - first;
  const int64_t most = MOST(1, LEAST(GATHERED_ROWS, GATHERED_BYTES / (x_bytes + 4 * columns)));
  const int64_t slot_bytes = step->x.width * 4 > x_bytes ? x_bytes : 0, *ids = row_of(run, step->b, 0, 0);
  _Alignas(64) char x[most * x_bytes];
  _Alignas(64) float y[most * columns];
  for (int64_t expert = 0; expert < experts; ++expert) {
    Matmul p = {m, x, NULL, y, x_bytes, columns, columns};
    p.m.data += (expert * PARTS(outputs, PANEL) + first_panel) * m.panel_bytes;
    for (int64_t at = 0, count, places[GATHERED_ROWS]; at < rows * slots;) {
      for (count = 0; at < rows * slots && count < most; ++at)
        if (ids[at] == expert || ids[at] == expert - experts) {
          memcpy(x + count * x_bytes, (char*)row_of(run, step->x, at / slots, 0) + at % slots * slot_bytes, x_bytes);
          places[count++] = at;
        }
      if (count) multiply_panels(p, count, 0, stop_panel - first_panel);
      for (int64_t i = 0; i < count; ++i)
        memcpy((float*)row_of(run, step->y, places[i] / slots, 0) + places[i] % slots * outputs + first, y + i * columns, 4 * columns);
    }
  }
}
