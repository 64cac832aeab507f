// Threads claim tasks in order, and only then wait for the phase before. So a thread knows which weights to fetch in
// the meantime, and waits only for threads that have come, however few those are.
#include "threads.h"

#include <sched.h>
#include <stdlib.h>

#include "tasks.h"

enum { LINE = 64, STREAMED_ROWS = 32, WAITING_FETCH_BYTES = 1 << 17 };
enum { SPINS_BEFORE_TAKING_OVER = 32, SPINS_BEFORE_YIELD = 4096 };

typedef struct {
  const Run* run;
  int64_t tasks;
  atomic_char* started;
  _Alignas(128) atomic_long claimed;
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

static int64_t count_tasks(const Run* run, const Stage* stage) {
  const Step* step = stage->steps;
  const int64_t panels = PARTS(columns_of(step), PANEL);
  if (step->kind >= COPY) return PARTS(stage->rows, TASK_ROWS);
  if (step->kind == RECURRENCE) return run->segment_count * step->numbers[0] * state_parts(step);
  if (stage->rows > STREAMED_ROWS) return panels;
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
  if (at < run->stage_count) atomic_store_explicit(&progress->ready, run->stages[at].next_phase, memory_order_release);
}

// The memory that a task reads first. Returns how many bytes.
static int64_t first_read(const Run* run, const Stage* stage, int64_t task, const char** start) {
  const Step* step = stage->steps;
  if (step->kind == MATMUL) {
    const Matrix m = matrix_of(run, step);
    const int64_t panels = PARTS(step->y.width, PANEL), first = share(panels, stage->tasks, task);
    *start = (const char*)m.data + first * m.panel_bytes;
    return (share(panels, stage->tasks, task + 1) - first) * m.panel_bytes;
  }
  if (step->kind != ATTENTION) return 0;
  const Block block = block_of(run, stage, task);
  const Buffer* keys = run->buffers + step->a.buffer;
  *start = cache_at(keys, block.segment->slot, block.kv_head, block.from * SPAN);
  const int64_t older = stop_key(step, block.segment, 0) - KEY_TILE;  // The newest keys are being written.
  return (LEAST(block.to * SPAN, older) - block.from * SPAN) * token_bytes(keys);
}

// Does nothing if another thread has started the task.
static void run_task(Progress* progress, const Stage* stage, int64_t task, int64_t thread) {
  if (atomic_exchange_explicit(progress->started + stage->first_task + task, 1, memory_order_relaxed)) return;
  progress->run->kernels(progress->run, stage, task, thread);
  if (atomic_fetch_add_explicit(&progress->finished, 1, memory_order_acq_rel) + 1 == stage->phase_tasks)
    open_phase(progress, stage->next_phase, thread);
}

// Runs the tasks of the open phase whose threads have not started them, as when the system has put those aside.
static void take_over(Progress* progress, int64_t ready, int64_t thread) {
  const Stage* stages = progress->run->stages;
  for (int64_t at = ready - 1; at >= 0 && stages[at].next_phase == ready; --at)
    for (int64_t task = 0; task < stages[at].tasks; ++task)
      if (!atomic_load_explicit(progress->started + stages[at].first_task + task, memory_order_relaxed))
        run_task(progress, stages + at, task, thread);
}

static void wait_for(Progress* progress, const Stage* stage, int64_t task, int64_t thread) {
  const int64_t index = stage - progress->run->stages;
  if (atomic_load_explicit(&progress->ready, memory_order_acquire) > index) return;
  const char* start = NULL;
  const int64_t bytes = first_read(progress->run, stage, task, &start);
  for (int64_t at = 0, spins = 0, ready; (ready = atomic_load_explicit(&progress->ready, memory_order_acquire)) <= index;)
    if (at < LEAST(bytes, WAITING_FETCH_BYTES))
      for (int line = 0; line < 8; ++line, at += LINE) __builtin_prefetch(start + at, 0, 2);
    else if (++spins % SPINS_BEFORE_YIELD == 0) sched_yield();
    else if (spins % SPINS_BEFORE_TAKING_OVER == 0) take_over(progress, ready, thread);
    else __builtin_ia32_pause();
}

static void work(void* data, size_t thread) {
  Progress* progress = data;
  const Stage* stage = progress->run->stages;
  for (int64_t task; (task = atomic_fetch_add_explicit(&progress->claimed, 1, memory_order_relaxed)) < progress->tasks;) {
    while (!stage->phase_tasks || task >= stage->first_task + stage->tasks) ++stage;
    wait_for(progress, stage, task - stage->first_task, thread);
    run_task(progress, stage, task - stage->first_task, thread);
  }
}

int run_stages(const Run* run, ParallelFor parallel_for, void* pool) {
  const Stage* last = run->stages + run->stage_count - 1;
  Progress progress = {run, last->first_task + (last->phase_tasks ? last->tasks : 0)};
  if (!(progress.started = calloc(progress.tasks + 1, sizeof *progress.started))) return 0;
  open_phase(&progress, 0, 0);
  if (progress.tasks) parallel_for(pool, work, run->threads, &progress);
  free(progress.started);
  return 1;
}
