/* The forked process that runs one job, so that nothing a program does can reach the runner. */
#pragma once
#include "job.h"

/* Replaces any job still running. Returns an error or NULL. */
const char *child_start(const Job *job);
bool child_exists(void);
/* Waits at most `patience_ns`, and enforces the job's deadline. True once the job has ended. */
bool child_wait(uint64_t patience_ns);
/* Writes how the ended job went. */
void child_describe(Writer *reply);
void child_discard(void);
