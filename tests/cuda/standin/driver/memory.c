/* Device memory, as anonymous mappings. A page that is never touched costs nothing, so without values a model of any
   size fits in the host's memory, while the card still fills up as a real one would. */
#include "standin.h"

#include <pthread.h>
#include <sys/mman.h>

enum { MOST_BLOCKS = 1 << 16, LARGE_COPY = 1 << 20, LIBRARY_ALLOCATION = 1 << 20 };

static struct { char *start; size_t bytes; enum cudaMemoryType type; } blocks[MOST_BLOCKS];
static int block_count;
static size_t used_bytes;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static size_t free_bytes(void) { return (card.memory_mib << 20) - used_bytes; }

bool is_card_full(void) { return free_bytes() < LIBRARY_ALLOCATION; }

bool skips_copy(size_t bytes) { return bytes >= LARGE_COPY && getenv("STANDIN_NO_VALUES"); }

/* Count bytes as used, if the card has that many free. */
static bool take_bytes(size_t bytes) {
    use_context();
    pthread_mutex_lock(&lock);
    bool fits = bytes <= free_bytes();
    if (fits) used_bytes += bytes;
    pthread_mutex_unlock(&lock);
    return fits;
}

static void *new_block(size_t bytes, int protection, enum cudaMemoryType type) {
    pthread_mutex_lock(&lock);
    void *start = mmap(NULL, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED || block_count == MOST_BLOCKS) fail("the host cannot map any more device memory.");
    if (!getenv("STANDIN_NO_VALUES")) madvise(start, bytes, MADV_HUGEPAGE); /* for fewer page faults */
    blocks[block_count].start = start;
    blocks[block_count].type = type;
    blocks[block_count++].bytes = bytes;
    pthread_mutex_unlock(&lock);
    return start;
}

int cudaMalloc(void **start, size_t bytes) {
    if (!take_bytes(bytes)) return cudaErrorMemoryAllocation;
    *start = new_block(bytes, PROT_READ | PROT_WRITE, cudaMemoryTypeDevice);
    return cudaSuccess;
}

/* The block that holds an address, or -1. The caller holds the lock. */
static int block_at(const char *address) {
    for (int index = 0; index < block_count; index++)
        if (address >= blocks[index].start && address < blocks[index].start + blocks[index].bytes) return index;
    return -1;
}

static int free_block(void *start, bool counts_as_used) {
    pthread_mutex_lock(&lock);
    int index = block_at(start);
    if (index >= 0) {
        munmap(start, blocks[index].bytes);
        if (counts_as_used) used_bytes -= blocks[index].bytes;
        blocks[index] = blocks[--block_count];
    }
    pthread_mutex_unlock(&lock);
    return cudaSuccess;
}

int cudaFree(void *start) { return free_block(start, true); }

/* The driver's virtual memory, for the allocator's expandable segments. Addresses are reserved apart from the memory
   that is later mapped to them. A handle to such memory is just its size. */
int cuMemAddressReserve(void **start, size_t bytes) {
    if (getenv("STANDIN_NO_VIRTUAL_MEMORY")) return cudaErrorNotSupported;
    *start = new_block(bytes, PROT_NONE, cudaMemoryTypeDevice);
    return cudaSuccess;
}

int cuMemAddressFree(void *start) { return free_block(start, false); }

int cuMemCreate(size_t *handle, size_t bytes) {
    *handle = bytes;
    return take_bytes(bytes) ? cudaSuccess : cudaErrorMemoryAllocation;
}

int cuMemRelease(size_t handle) {
    pthread_mutex_lock(&lock);
    used_bytes -= handle;
    pthread_mutex_unlock(&lock);
    return cudaSuccess;
}

int cuMemMap(void *start, size_t bytes) { return mprotect(start, bytes, PROT_READ | PROT_WRITE); }

int cuMemUnmap(void *start, size_t bytes) {
    madvise(start, bytes, MADV_DONTNEED);
    return mprotect(start, bytes, PROT_NONE);
}

int cuMemGetAllocationGranularity(size_t *bytes) { return *bytes = 2 << 20, cudaSuccess; }

int cudaMemGetInfo(size_t *available, size_t *total) {
    use_context();
    *available = free_bytes();
    *total = card.memory_mib << 20;
    return cudaSuccess;
}

int cudaHostAlloc(void **start, size_t bytes) {
    use_context();
    *start = new_block(bytes ? bytes : 1, PROT_READ | PROT_WRITE, cudaMemoryTypeHost);
    return cudaSuccess;
}

int cudaFreeHost(void *start) { return free_block(start, false); }

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, void *address) {
    pthread_mutex_lock(&lock);
    int index = block_at(address);
    *attributes = (struct cudaPointerAttributes){
        .type = index >= 0 ? blocks[index].type : cudaMemoryTypeUnregistered,
        .device = current_device,
        .devicePointer = address,
    };
    pthread_mutex_unlock(&lock);
    return cudaSuccess;
}

/* Triton asks only for the device's address of a pointer, which is the pointer. */
int cuPointerGetAttribute(void **value, int attribute, void *address) { return *value = address, cudaSuccess; }

int cudaMemcpyAsync(void *to, const void *from, size_t bytes) {
    standin_launches++;
    if (!skips_copy(bytes)) memmove(to, from, bytes);
    return cudaSuccess;
}

int cudaMemcpy(void *to, const void *from, size_t bytes) {
    standin_waits++;
    return cudaMemcpyAsync(to, from, bytes);
}

int cudaMemsetAsync(void *start, int value, size_t bytes) {
    standin_launches++;
    if (!skips_copy(bytes)) memset(start, value, bytes);
    return cudaSuccess;
}
