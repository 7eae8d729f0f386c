#include "workspace.h"

#include <pthread.h>
#include <stdalign.h>

#include "system.h"

typedef struct Block {
    struct Block *next;
    size_t size;
    alignas(64) uint8_t data[];
} Block;

/* The most recently returned block comes first, as it is the likeliest to be in cache. */
static Block *free_blocks;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void *workspace_take(int device_type, int device_id, uint64_t size, int type_code, int type_bits) {
    (void)device_type, (void)device_id, (void)type_code, (void)type_bits;
    pthread_mutex_lock(&lock);
    Block **link = &free_blocks;
    while (*link && (*link)->size < size) link = &(*link)->next;
    Block *block = *link;
    if (block) *link = block->next;
    pthread_mutex_unlock(&lock);
    if (!block) {
        block = pages_allocate(sizeof(Block) + size);
        if (!block) return NULL;
        block->size = size;
    }
    return block->data;
}

int workspace_return(int device_type, int device_id, void *data) {
    (void)device_type, (void)device_id;
    Block *block = (Block *)data - 1;
    pthread_mutex_lock(&lock);
    block->next = free_blocks;
    free_blocks = block;
    pthread_mutex_unlock(&lock);
    return 0;
}

void workspace_release(void) {
    while (free_blocks) {
        Block *block = free_blocks;
        free_blocks = block->next;
        pages_free(block, sizeof(Block) + block->size);
    }
}
