// Runs a program's stages on several threads, which wake once for all of them.
#pragma once
#include "program.h"

// Calls work(data, 0) to work(data, count - 1), on as many threads as it has, and returns when all are done.
typedef void (*ParallelFor)(void* pool, void (*work)(void* data, size_t index), size_t count, void* data);

// Cuts the stages into tasks. Returns how many floats `partials` must hold.
int64_t plan_stages(Run* run);
// Returns 0 if it could not get memory.
int run_stages(const Run* run, ParallelFor parallel_for, void* pool);
