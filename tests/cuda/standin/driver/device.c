/* The cards: how many there are, what they can do, and which one a thread is using. */
#include "standin.h"

#include <dlfcn.h>

static const Card CARDS[] = {
    {"H100", "NVIDIA H100 80GB HBM3", 9, 0, 132, 227, 81079},
    {"A100", "NVIDIA A100-SXM4-80GB", 8, 0, 108, 163, 81153},
    {"A10", "NVIDIA A10G", 8, 6, 80, 99, 22591},
    {"L4", "NVIDIA L4", 8, 9, 58, 99, 22563},
    {"L40S", "NVIDIA L40S", 8, 9, 142, 99, 45589},
    {"T4", "Tesla T4", 7, 5, 40, 64, 14913},
    {"B200", "NVIDIA B200", 10, 0, 148, 227, 182632},
    {"5090", "NVIDIA GeForce RTX 5090", 12, 0, 170, 99, 32109},
};
enum { CUDA_13 = 13000 };

Card card;
__thread int current_device;
static int device_with_context = -1;

void fail(const char *reason) {
    fprintf(stderr, "Stand-in GPU: %s\n", reason);
    abort();
}

__attribute__((constructor)) static void choose_card(void) {
    const char *wanted = getenv("STANDIN_GPU") ? getenv("STANDIN_GPU") : "H100";
    for (size_t index = 0; index < sizeof CARDS / sizeof *CARDS; index++)
        if (strcmp(wanted, CARDS[index].key) == 0) card = CARDS[index];
    if (!card.key) fail("STANDIN_GPU should be H100, A100, A10, L4, L40S, T4, B200 or 5090.");
    if (getenv("STANDIN_MIB")) card.memory_mib = atol(getenv("STANDIN_MIB"));
}

static int installed_cards(void) { return getenv("STANDIN_COUNT") ? atoi(getenv("STANDIN_COUNT")) : 1; }

int cudaGetDeviceCount(int *count) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (!visible) {
        *count = installed_cards();
    } else {
        *count = *visible != '\0';
        for (; *visible; visible++) *count += *visible == ',';
    }
    return *count ? cudaSuccess : cudaErrorNoDevice;
}

/* A real context takes about half a gigabyte. If every rank opened one on GPU 0, that GPU would run out first, and
   nothing would say why. So here a second context ends the process. */
void use_context(void) {
    if (device_with_context >= 0 && device_with_context != current_device)
        fail("this process opens a context on a second GPU. Does one of its threads never set its device?");
    device_with_context = current_device;
}

int cudaSetDevice(int device) {
    current_device = device;
    use_context();
    return cudaSuccess;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    *flags = 0;
    *active = device == device_with_context;
    return cudaSuccess;
}

RETURNS_VALUE(cudaGetDevice, int, current_device)
RETURNS_VALUE(cuCtxGetDevice, int, current_device)
RETURNS_VALUE(cuCtxGetCurrent, void *, 1)
RETURNS_VALUE(cuDeviceGet, int, 0)
RETURNS_VALUE(cudaDriverGetVersion, int, CUDA_13)
RETURNS_VALUE(cudaRuntimeGetVersion, int, CUDA_13)
RETURNS_VALUE(cuDriverGetVersion, int, CUDA_13)

int cudaGetDeviceProperties(struct cudaDeviceProp *properties) {
    *properties = (struct cudaDeviceProp){
        .totalGlobalMem = card.memory_mib << 20,
        .major = card.major,
        .minor = card.minor,
        .multiProcessorCount = card.processors,
        .sharedMemPerBlock = 48 << 10,
        .sharedMemPerBlockOptin = card.shared_memory_kib << 10,
        .sharedMemPerMultiprocessor = (card.shared_memory_kib + 1) << 10,
        .warpSize = 32,
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 2048,
        .maxBlocksPerMultiProcessor = 32,
        .regsPerBlock = 65536,
        .regsPerMultiprocessor = 65536,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {2147483647, 65535, 65535},
        .l2CacheSize = 50 << 20,
        .memoryBusWidth = 5120,
    };
    strcpy(properties->name, card.name);
    return cudaSuccess;
}

static int attribute_of(int attribute) {
    struct cudaDeviceProp properties;
    cudaGetDeviceProperties(&properties);
    switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return properties.major;
    case cudaDevAttrComputeCapabilityMinor: return properties.minor;
    case cudaDevAttrMultiProcessorCount: return properties.multiProcessorCount;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return properties.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return properties.sharedMemPerMultiprocessor;
    case cudaDevAttrMaxRegistersPerBlock: return properties.regsPerBlock;
    case cudaDevAttrMaxGridDimX: return properties.maxGridSize[0];
    case cudaDevAttrWarpSize: return properties.warpSize;
    default: return 1024;
    }
}

int cudaDeviceGetAttribute(int *value, int attribute) { return *value = attribute_of(attribute), cudaSuccess; }
int cuDeviceGetAttribute(int *value, int attribute) { return *value = attribute_of(attribute), cudaSuccess; }

const char *cudaGetErrorString(int error) {
    return error == cudaErrorMemoryAllocation ? "out of memory" : "an error of the stand-in GPU";
}
const char *cudaGetErrorName(int error) { return cudaGetErrorString(error); }
int cuGetErrorString(int error, const char **text) { return *text = cudaGetErrorString(error), cudaSuccess; }

/* NVRTC asks for this table, and does without it. */
int cuGetExportTable(void **table) { return *table = NULL, cudaErrorNotSupported; }

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, long flags, int *missing) {
    *function = dlsym(RTLD_DEFAULT, name);
    if (missing) *missing = *function == NULL;
    return cudaSuccess;
}

/* NVML, which is where Ray counts GPUs. */
RETURNS_VALUE(nvmlDeviceGetCount_v2, int, installed_cards())
int nvmlDeviceGetName(void *device, char *name) { return strcpy(name, card.name), cudaSuccess; }
int nvmlDeviceGetComputeRunningProcesses(void *device, int *count) { return *count = 0, cudaSuccess; }
