/* Scratch memory for kernels. Blocks are kept, so only a program's first runs allocate. */
#pragma once
#include <stdint.h>

void *workspace_take(int device_type, int device_id, uint64_t size, int type_code, int type_bits);
int workspace_return(int device_type, int device_id, void *data);
void workspace_release(void);
/* For the child of a fork, which may have caught the lists half changed. */
void workspace_forget(void);
