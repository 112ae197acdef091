/* NCCL between the processes of one machine. Each message is a file, so a send never blocks. A collective has
   finished when its function returns. */
#include "standin.h"

#include <limits.h>
#include <stdint.h>
#include <sys/random.h>
#include <unistd.h>

enum { MOST_RANKS = 64, MOST_GROUPED = 256, UNHANDLED_CUDA_ERROR = 1 };
/* NCCL's own numbers for its types and its reductions. */
enum { INT8, UINT8, INT32, UINT32, INT64, UINT64, FLOAT16, FLOAT32, FLOAT64, BFLOAT16, FLOAT8_E4M3, FLOAT8_E5M2 };
enum { SUM, PRODUCT, MAXIMUM, MINIMUM, AVERAGE };
static const size_t TYPE_BYTES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};

typedef struct { uint64_t words[16]; } UniqueId;
typedef struct {
    uint64_t id;
    int ranks, rank;
    int sent[MOST_RANKS], received[MOST_RANKS]; /* how many messages, for each peer */
} Communicator;

/* Communicators */

int ncclGetUniqueId(UniqueId *id) { return getrandom(id, sizeof *id, 0) != sizeof *id; }

int ncclCommInitRankConfig(Communicator **made, int ranks, UniqueId id, int rank) {
    if (is_card_full()) return UNHANDLED_CUDA_ERROR;
    *made = malloc(sizeof **made);
    **made = (Communicator){.id = id.words[0], .ranks = ranks, .rank = rank};
    return cudaSuccess;
}

const char *ncclGetLastError(void) { return is_card_full() ? "Cuda failure 2 'out of memory'" : ""; }
int ncclCommCount(Communicator *group, int *ranks) { return *ranks = group->ranks, cudaSuccess; }
int ncclCommUserRank(Communicator *group, int *rank) { return *rank = group->rank, cudaSuccess; }
int ncclCommGetAsyncError(Communicator *group, int *error) { return *error = 0, cudaSuccess; }

/* Messages */

static void name_message(char *path, Communicator *group, int sender, int receiver, int number) {
    snprintf(path, PATH_MAX, "%s/%lx-%d-%d-%d", getenv("STANDIN_MESSAGES"), group->id, sender, receiver, number);
}

static void send_to(Communicator *group, int peer, const void *data, size_t bytes) {
    char path[PATH_MAX], draft[PATH_MAX + 1];
    name_message(path, group, group->rank, peer, group->sent[peer]++);
    sprintf(draft, "%s~", path);
    FILE *file = fopen(draft, "w");
    if (!file || fwrite(data, 1, bytes, file) != bytes || fclose(file) || rename(draft, path))
        fail("a message cannot be written in STANDIN_MESSAGES.");
}

static void receive_from(Communicator *group, int peer, void *data, size_t bytes) {
    char path[PATH_MAX];
    name_message(path, group, peer, group->rank, group->received[peer]++);
    FILE *file;
    while (!(file = fopen(path, "r"))) usleep(1000);
    if (fread(data, 1, bytes, file) != bytes || fgetc(file) != EOF) fail("the ranks disagree on a collective's size.");
    fclose(file);
    unlink(path);
}

/* Sends rank r the `bytes` at `from + r * stride`, and receives as many from each rank, in the ranks' order. */
static int exchange(Communicator *group, const char *from, size_t stride, char *to, size_t bytes) {
    standin_launches++;
    if (skips_copy(bytes)) return cudaSuccess;
    for (int peer = 0; peer < group->ranks; peer++) send_to(group, peer, from + peer * stride, bytes);
    for (int peer = 0; peer < group->ranks; peer++) receive_from(group, peer, to + peer * bytes, bytes);
    return cudaSuccess;
}

/* Reductions. `parts` holds `count` values from each rank, one rank after another. */

#define DEFINE_REDUCTION(name, type)                                                   \
    static void name(const type *parts, type *out, size_t count, int ranks, int op) { \
        for (size_t index = 0; index < count; index++) {                               \
            type result = parts[index];                                                \
            for (int rank = 1; rank < ranks; rank++) {                                 \
                type value = parts[rank * count + index];                              \
                if (op == MAXIMUM) result = value > result ? value : result;           \
                else if (op == MINIMUM) result = value < result ? value : result;      \
                else result += value;                                                  \
            }                                                                          \
            out[index] = op == AVERAGE ? result / ranks : result;                      \
        }                                                                              \
    }

DEFINE_REDUCTION(reduce_uint8, uint8_t)
DEFINE_REDUCTION(reduce_int32, int32_t)
DEFINE_REDUCTION(reduce_int64, int64_t)
DEFINE_REDUCTION(reduce_float32, float)
DEFINE_REDUCTION(reduce_float64, double)

static int reduce(Communicator *group, const void *from, size_t stride, void *to, size_t count, int type, int op) {
    if (op == PRODUCT || op > AVERAGE) fail("it has no such reduction.");
    size_t bytes = count * TYPE_BYTES[type];
    if (skips_copy(bytes)) return standin_launches++, cudaSuccess;
    void *parts = malloc(bytes * group->ranks);
    exchange(group, from, stride, parts, bytes);
    switch (type) {
    case UINT8: reduce_uint8(parts, to, count, group->ranks, op); break;
    case INT32: reduce_int32(parts, to, count, group->ranks, op); break;
    case INT64: reduce_int64(parts, to, count, group->ranks, op); break;
    case FLOAT32: reduce_float32(parts, to, count, group->ranks, op); break;
    case FLOAT64: reduce_float64(parts, to, count, group->ranks, op); break;
    default: fail("it has no reduction for this type.");
    }
    free(parts);
    return cudaSuccess;
}

/* Collectives */

int ncclAllReduce(void *from, void *to, size_t count, int type, int op, Communicator *group) {
    return reduce(group, from, 0, to, count, type, op);
}

int ncclReduceScatter(void *from, void *to, size_t count, int type, int op, Communicator *group) {
    return reduce(group, from, count * TYPE_BYTES[type], to, count, type, op);
}

int ncclAllGather(void *from, void *to, size_t count, int type, Communicator *group) {
    return exchange(group, from, 0, to, count * TYPE_BYTES[type]);
}

int ncclAlltoAll(void *from, void *to, size_t count, int type, Communicator *group) {
    size_t bytes = count * TYPE_BYTES[type];
    return exchange(group, from, bytes, to, bytes);
}

int ncclBroadcast(void *from, void *to, size_t count, int type, int root, Communicator *group) {
    size_t bytes = count * TYPE_BYTES[type];
    standin_launches++;
    if (skips_copy(bytes)) return cudaSuccess;
    if (group->rank == root)
        for (int peer = 0; peer < group->ranks; peer++) send_to(group, peer, from, bytes);
    receive_from(group, root, to, bytes);
    return cudaSuccess;
}

int ncclBcast(void *data, size_t count, int type, int root, Communicator *group) {
    return ncclBroadcast(data, data, count, type, root, group);
}

int ncclGather(void *from, char *to, size_t count, int type, int root, Communicator *group) {
    size_t bytes = count * TYPE_BYTES[type];
    send_to(group, root, from, bytes);
    if (group->rank == root)
        for (int peer = 0; peer < group->ranks; peer++) receive_from(group, peer, to + peer * bytes, bytes);
    return cudaSuccess;
}

/* Point to point. Between ncclGroupStart and ncclGroupEnd the receives are put off, so that all sends come first. */

typedef struct { Communicator *group; int peer; void *to; size_t bytes; } Receive;
static __thread Receive postponed[MOST_GROUPED];
static __thread int postponed_count, open_groups;

int ncclGroupStart(void) { return open_groups++, cudaSuccess; }

int ncclGroupEnd(void) {
    if (--open_groups > 0) return cudaSuccess;
    for (Receive *next = postponed; next < postponed + postponed_count; next++)
        receive_from(next->group, next->peer, next->to, next->bytes);
    postponed_count = 0;
    return cudaSuccess;
}

int ncclSend(void *from, size_t count, int type, int peer, Communicator *group) {
    send_to(group, peer, from, count * TYPE_BYTES[type]);
    return cudaSuccess;
}

int ncclRecv(void *to, size_t count, int type, int peer, Communicator *group) {
    if (postponed_count == MOST_GROUPED) fail("one group has too many receives.");
    ncclGroupStart();
    postponed[postponed_count++] = (Receive){group, peer, to, count * TYPE_BYTES[type]};
    return ncclGroupEnd();
}
