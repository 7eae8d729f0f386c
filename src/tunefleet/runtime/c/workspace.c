#include "workspace.h"

#include <stdalign.h>
#include <string.h>

#include "pool.h"
#include "system.h"

typedef struct Block {
    struct Block *next;
    size_t size;
    alignas(64) uint8_t data[];
} Block;

/* Each thread has its own, the most recently returned first, as that one is likely in its cache. */
static struct {
    alignas(64) Block *first;
} free_blocks[MAX_THREADS];

static void release(Block **list) {
    while (*list) {
        Block *block = *list;
        *list = block->next;
        pages_free(block, sizeof(Block) + block->size);
    }
}

void *workspace_take(int device_type, int device_id, uint64_t size, int type_code, int type_bits) {
    (void)device_type, (void)device_id, (void)type_code, (void)type_bits;
    Block **link = &free_blocks[pool_lane()].first;
    while (*link && (*link)->size < size) link = &(*link)->next;
    Block *block = *link;
    if (block) {
        *link = block->next;
    } else {
        if (!(block = pages_allocate(sizeof(Block) + size))) return NULL;
        block->size = size;
    }
    return block->data;
}

int workspace_return(int device_type, int device_id, void *data) {
    (void)device_type, (void)device_id;
    Block *block = (Block *)data - 1, **list = &free_blocks[pool_lane()].first;
    block->next = *list;
    *list = block;
    return 0;
}

void workspace_forget(void) { memset(free_blocks, 0, sizeof free_blocks); }

void workspace_release(void) {
    for (int lane = 0; lane < MAX_THREADS; lane++) release(&free_blocks[lane].first);
}
