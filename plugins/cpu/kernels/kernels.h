// Every kernel, over the vector layer that was included before this file. Each of ../sets/*.c compiles them once.
//
// No result depends on the other rows of a step, on the size of a tile or on how the work is cut into tasks.
#include "../tasks.h"
#include "attention.h"
#include "convolution.h"
#include "experts.h"
#include "matmul.h"
#include "recurrence.h"
#include "rows.h"

TARGETED void KERNELS(const Run* run, const Stage* stage, int64_t task, int64_t thread) {
  const Step* step = stage->steps;
  if (step->kind >= COPY) {
    for (int64_t row = task * TASK_ROWS; row < LEAST((task + 1) * TASK_ROWS, stage->rows); ++row)
      for (int64_t index = 0; index < stage->count; ++index) run_on_row(run, step + index, row, thread);
  } else if (step->kind == ATTENTION) {
    attend(run, stage, task);
  } else if (step->kind == RECURRENCE) {
    recur(run, step, task);
  } else {
    const Piece piece = piece_of(stage, task);
    if (step->kind == MATMUL) matmul(run, step, piece);
    if (step->kind == EXPERTS) multiply_by_experts(run, step, stage->rows, piece.first_panel, piece.stop_panel);
    // After a matmul, these columns are still in this thread's cache.
    if (step->c.width) convolve(run, step, piece.first_panel * PANEL, LEAST(piece.stop_panel * PANEL, step->y.width));
  }
}
