// Each thread has its own share of every stage's tasks, so its rows stay in its cache from phase to phase, and it knows
// which weights to fetch while it waits. One that waits also takes over the tasks that others have not started. So it
// waits only for threads that have come, however few those are.
#include "threads.h"

#include <sched.h>
#include <stdlib.h>

#include "tasks.h"

enum { LINE = 64, LEAST_OWN_ROWS = 64, WAITING_FETCH_BYTES = 1 << 17 };
enum { SPINS_BEFORE_TAKING_OVER = 32, SPINS_BEFORE_YIELD = 4096 };

typedef struct {
  const Run* run;
  atomic_char* started;
  _Alignas(128) atomic_long finished;
  _Alignas(128) atomic_long ready;  // The stages before this one may run.
} Progress;

static int64_t common_factor(int64_t a, int64_t b) { return b ? common_factor(b, a % b) : a; }

static int64_t plan_attention(const Run* run, Stage* stage) {
  const Step* step = stage->steps;
  const int64_t kv_heads = run->buffers[step->a.buffer].shape[1], shared = step->numbers[0] / kv_heads;
  int64_t blocks = 0;
  for (const Segment* segment = run->segments; segment < run->segments + run->segment_count; ++segment) {
    const int64_t spans = PARTS(stop_key(step, segment, segment->count - 1), SPAN) - first_key(step, segment, 0) / SPAN;
    blocks += kv_heads * PARTS(segment->count * shared, BLOCK);
    stage->spans = MOST(stage->spans, spans);
    stage->queries = MOST(stage->queries, LEAST(BLOCK, segment->count * shared));
  }
  // Too few blocks to keep the threads level, as when 3 K/V heads meet 2 threads, are cut along their keys.
  const int few = blocks < 4 * run->threads && blocks <= MAX_SPLIT_BLOCKS;
  stage->parts = few ? LEAST(run->threads / common_factor(run->threads, blocks), stage->spans) : 1;
  stage->tasks = blocks * stage->parts;
  return stage->parts > 1 ? blocks * stage->spans * stage->queries * partial_size(run->buffers + step->b.buffer) : 0;
}

static int64_t count_tasks(const Run* run, Stage* stage) {
  const Step* step = stage->steps;
  const int64_t panels = PARTS(columns_of(step), PANEL);
  if (step->kind >= COPY) return PARTS(stage->rows, TASK_ROWS);
  if (step->kind == RECURRENCE) return run->segment_count * step->numbers[0] * state_parts(step);
  // With enough rows, reading all the weights costs a thread less than reading other threads' rows.
  const int by_rows = step->kind == MATMUL && !step->c.width;
  stage->parts = by_rows ? MOST(1, LEAST(run->threads, stage->rows / LEAST_OWN_ROWS)) : 1;
  if (stage->rows > STREAMED_ROWS) return stage->parts * panels;
  // Each task starts a new stream from memory, which is slow at first, so there are few.
  const int64_t bytes = step->kind == MATMUL ? panels * matrix_of(run, step).panel_bytes : 0;
  return LEAST(panels, (bytes / TASK_BYTES / run->threads + 1) * run->threads);
}

int64_t plan_stages(Run* run) {
  int64_t floats = 0, claimable = 0;
  for (int64_t first = 0, stop = 0; first < run->stage_count; first = stop) {
    int64_t tasks = 0;
    for (; stop < run->stage_count && run->stages[stop].phase == run->stages[first].phase; ++stop) {
      Stage* stage = run->stages + stop;
      if (stage->rows && stage->steps->kind == ATTENTION) {
        const int64_t needed = plan_attention(run, stage);
        floats = MOST(floats, needed);
      } else if (stage->rows) {
        stage->tasks = count_tasks(run, stage);
      }
      tasks += stage->tasks;
    }
    const int shared_out = tasks > 1 && run->threads > 1;
    for (Stage* stage = run->stages + first; stage < run->stages + stop; ++stage) {
      stage->first_task = claimable, stage->next_phase = stop, stage->phase_tasks = shared_out ? tasks : 0;
      claimable += shared_out ? stage->tasks : 0;
    }
  }
  return floats;
}

// For the thread that has finished all before stage `at`. It runs the phases that are not shared out itself.
static void open_phase(Progress* progress, int64_t at, int64_t thread) {
  const Run* run = progress->run;
  for (; at < run->stage_count && !run->stages[at].phase_tasks; ++at)
    for (int64_t task = 0; task < run->stages[at].tasks; ++task) run->kernels(run, run->stages + at, task, thread);
  atomic_store_explicit(&progress->finished, 0, memory_order_relaxed);
  atomic_store_explicit(&progress->ready, at < run->stage_count ? run->stages[at].next_phase : at + 1, memory_order_release);
}

// The memory that a task reads first. Returns how many bytes.
static int64_t first_read(const Run* run, const Stage* stage, int64_t task, const char** start) {
  const Step* step = stage->steps;
  if (step->kind == MATMUL) {
    const Matrix m = matrix_of(run, step);
    const Piece piece = piece_of(stage, task);
    *start = (const char*)m.data + piece.first_panel * m.panel_bytes;
    return (piece.stop_panel - piece.first_panel) * m.panel_bytes;
  }
  if (step->kind != ATTENTION) return 0;
  const Block block = block_of(run, stage, task);
  const Buffer* keys = run->buffers + step->a.buffer;
  *start = cache_at(keys, block.segment->slot, block.kv_head, block.from * SPAN);
  const int64_t older = stop_key(step, block.segment, 0) - KEY_TILE;  // The newest keys are being written.
  return (LEAST(block.to * SPAN, older) - block.from * SPAN) * token_bytes(keys);
}

// Returns 0 if another thread has started the task.
static int run_task(Progress* progress, const Stage* stage, int64_t task, int64_t thread) {
  atomic_char* started = progress->started + stage->first_task + task;
  if (atomic_load_explicit(started, memory_order_relaxed) || atomic_exchange_explicit(started, 1, memory_order_relaxed)) return 0;
  progress->run->kernels(progress->run, stage, task, thread);
  return 1;
}

static void finish(Progress* progress, const Stage* stage, int64_t count, int64_t thread) {
  if (count && atomic_fetch_add_explicit(&progress->finished, count, memory_order_acq_rel) + count == stage->phase_tasks)
    open_phase(progress, stage->next_phase, thread);
}

// From the last task of the open phase backwards, as their own threads go forwards.
static void take_over(Progress* progress, int64_t ready, int64_t thread) {
  const Run* run = progress->run;
  int64_t count = 0;
  for (int64_t at = ready - 1; at >= 0 && run->stages[at].next_phase == ready; --at)
    for (int64_t task = run->stages[at].tasks - 1; task >= 0; --task) count += run_task(progress, run->stages + at, task, thread);
  finish(progress, run->stages + ready - 1, count, thread);
}

// For stage `index`, or past the last one for the end.
static void wait_for(Progress* progress, int64_t index, int64_t thread) {
  if (atomic_load_explicit(&progress->ready, memory_order_acquire) > index) return;
  const Stage* stage = progress->run->stages + index;
  const int64_t tasks = index < progress->run->stage_count ? stage->tasks : 0, task = share(tasks, progress->run->threads, thread);
  const char* start = NULL;
  const int64_t bytes = task < tasks ? first_read(progress->run, stage, task, &start) : 0;
  for (int64_t at = 0, spins = 0, ready; (ready = atomic_load_explicit(&progress->ready, memory_order_acquire)) <= index;)
    if (at < LEAST(bytes, WAITING_FETCH_BYTES))
      for (int line = 0; line < 8; ++line, at += LINE) __builtin_prefetch(start + at, 0, 2);
    else if (++spins % SPINS_BEFORE_YIELD == 0) sched_yield();
    else if (spins % SPINS_BEFORE_TAKING_OVER == 1) take_over(progress, ready, thread);
    else __builtin_ia32_pause();
}

static void work(void* data, size_t thread) {
  Progress* progress = data;
  const Run* run = progress->run;
  for (const Stage* first = run->stages; first < run->stages + run->stage_count; first = run->stages + first->next_phase) {
    if (!first->phase_tasks) continue;
    wait_for(progress, first - run->stages, thread);
    int64_t count = 0;
    for (const Stage* stage = first; stage < run->stages + first->next_phase; ++stage)
      for (int64_t task = share(stage->tasks, run->threads, thread); task < share(stage->tasks, run->threads, thread + 1); ++task)
        count += run_task(progress, stage, task, thread);
    finish(progress, first, count, thread);
  }
  wait_for(progress, run->stage_count, thread);
}

int run_stages(const Run* run, ParallelFor parallel_for, void* pool) {
  const Stage* last = run->stages + run->stage_count - 1;
  const int64_t tasks = last->first_task + (last->phase_tasks ? last->tasks : 0);
  Progress progress = {run, calloc(tasks + 1, sizeof *progress.started)};
  if (!progress.started) return 0;
  open_phase(&progress, 0, 0);
  if (tasks) parallel_for(pool, work, run->threads, &progress);
  free(progress.started);
  return 1;
}
