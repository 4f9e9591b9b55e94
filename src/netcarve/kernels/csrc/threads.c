#include "threads.h"

/* `torch_parallel_for`, of PyTorch's stable C interface. */
typedef int32_t ParallelFor(i64 begin, i64 end, i64 grain, void (*run)(i64 begin, i64 end, void *context),
                            void *context);
static ParallelFor *parallel_for;

EXPORT void use_threads(ParallelFor *function) { parallel_for = function; }

typedef struct {
    void (*work)(void *, Part);
    void *job;
    i64 parts;
} Task;

static void run_parts(i64 begin, i64 end, void *context) {
    const Task *task = context;
    for (i64 index = begin; index < end; index++) task->work(task->job, (Part){index, task->parts});
}

void in_parallel(void (*work)(void *, Part), void *job, i64 parts) {
    Task task = {work, job, parts};
    parallel_for(0, parts, 1, run_parts, &task);
}
