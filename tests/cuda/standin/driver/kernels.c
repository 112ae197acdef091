/* Streams, events, kernels and cuBLAS. Nothing runs: launches and waits are counted. */
#include "standin.h"

enum { CUBLAS_ALLOC_FAILED = 3, FUNCTION_MAX_THREADS = 0, FUNCTION_REGISTERS = 4 };

long standin_launches, standin_waits;

/* A handle for something that takes device memory outside torch's allocator, and so fails on a full card. */
#define ALLOCATES_HANDLE(function, error)  \
    int function(void **handle) {          \
        use_context();                     \
        if (is_card_full()) return error;  \
        *handle = calloc(1, 64);           \
        return cudaSuccess;                \
    }

/* Streams and events */
ALLOCATES_HANDLE(cudaStreamCreateWithPriority, cudaErrorMemoryAllocation)
ALLOCATES_HANDLE(cudaStreamCreateWithFlags, cudaErrorMemoryAllocation)
RETURNS_HANDLE(cudaEventCreate)
RETURNS_HANDLE(cudaEventCreateWithFlags)
RETURNS_VALUE(cudaEventElapsedTime, float, 100) /* in milliseconds: so slow that autotuning repeats little */
COUNTS(cudaEventSynchronize, standin_waits)

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, *greatest = -5, cudaSuccess; }
int cudaStreamIsCapturing(void *stream, int *status) { return *status = cudaStreamCaptureStatusNone, cudaSuccess; }
int cudaStreamGetCaptureInfo(void *stream, int *status) { return cudaStreamIsCapturing(stream, status); }

int cudaDeviceSynchronize(void) {
    use_context();
    standin_waits++;
    return cudaSuccess;
}

int cudaStreamSynchronize(void) { return cudaDeviceSynchronize(); }

/* Kernels */
COUNTS(cudaLaunchKernel, standin_launches)
COUNTS(__cudaLaunchKernel, standin_launches)
COUNTS(cudaLaunchKernelExC, standin_launches)
COUNTS(cuLaunchKernel, standin_launches)
COUNTS(cuLaunchKernelEx, standin_launches)
ALLOCATES_HANDLE(cuModuleLoad, cudaErrorMemoryAllocation)
ALLOCATES_HANDLE(cuModuleLoadData, cudaErrorMemoryAllocation)
RETURNS_HANDLE(cuModuleGetFunction)
RETURNS_VALUE(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)
RETURNS_VALUE(cuOccupancyMaxActiveBlocksPerMultiprocessor, int, 2)

void *__cudaRegisterFatBinary(void) { return &card; }

int cuFuncGetAttribute(int *value, int attribute) {
    switch (attribute) {
    case FUNCTION_MAX_THREADS: *value = 1024; break;
    case FUNCTION_REGISTERS: *value = 32; break;
    default: *value = 0;
    }
    return cudaSuccess;
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
    int capability = 10 * card.major + card.minor;
    int built_for = capability == 89 ? 86 : capability; /* torch has no kernels for Ada, which runs Ampere's */
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = 1024,
        .ptxVersion = built_for,
        .binaryVersion = built_for,
    };
    return cudaSuccess;
}

/* cuBLAS */
ALLOCATES_HANDLE(cublasCreate_v2, CUBLAS_ALLOC_FAILED)
ALLOCATES_HANDLE(cublasLtCreate, CUBLAS_ALLOC_FAILED)
COUNTS(cublasGemmEx, standin_launches)
COUNTS(cublasGemmStridedBatchedEx, standin_launches)
COUNTS(cublasSgemm_v2, standin_launches)
COUNTS(cublasSgemmStridedBatched, standin_launches)
COUNTS(cublasLtMatmul, standin_launches)

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *algorithms, int *found) {
    *found = 1;
    return cudaSuccess;
}
