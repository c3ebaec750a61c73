// A CUDA driver that launches nothing. It has the calls that Triton's launcher and the `cuda`
// backend make. Each returns 0 for success, and may leave its last parameters undeclared.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>

enum { kNoDevice = 100, kInvalidContext = 201, kNotSupported = 801 };

int64_t idle_launches, idle_loads;
// If set, it is shown each of Triton's launches.
void (*idle_observer)(const void* config, int64_t function, void** parameters);

// As with the real driver, a thread starts with none.
static _Thread_local int64_t context, context_beneath;

#define DOES_NOTHING(name) \
  int name(void) { return 0; }
#define ANSWERS(name, type, value) \
  int name(type* answer) {         \
    *answer = (value);             \
    return 0;                      \
  }

DOES_NOTHING(cuInit)
DOES_NOTHING(cuCtxGetLimit)
DOES_NOTHING(cuCtxSetLimit)
DOES_NOTHING(cuFuncSetAttribute)
DOES_NOTHING(cuFuncSetCacheConfig)
DOES_NOTHING(cuModuleUnload)
DOES_NOTHING(cuStreamIsCapturing)
ANSWERS(cuCtxGetCurrent, int64_t, context)
ANSWERS(cuCtxGetDevice, int, 0)
ANSWERS(cuDeviceGet, int, 0)
ANSWERS(cuDeviceGetAttribute, int, 228 << 10)  // of which only shared memory matters
ANSWERS(cuDevicePrimaryCtxRetain, int64_t, 1)
ANSWERS(cuDriverGetVersion, int, 13020)
ANSWERS(cuFuncGetAttribute, int, 1024)
ANSWERS(cuModuleLoadData, int64_t, ++idle_loads)

// These two tell the CUDA runtime, and so PyTorch, that there is no GPU.
int cuDeviceGetCount(void) { return kNoDevice; }
int cuGetExportTable(void) { return kNotSupported; }

int cuGetProcAddress_v2(const char* name, void** function) {
  *function = dlsym(RTLD_DEFAULT, name);
  return 0;
}

int cuGetErrorString(int error, const char** text) {
  *text = error == kInvalidContext ? "invalid device context" : "not supported";
  return 0;
}

int cuCtxSetCurrent(int64_t wanted) {
  context = wanted;
  return 0;
}

int cuCtxPushCurrent(int64_t wanted) {
  context_beneath = context;
  return cuCtxSetCurrent(wanted);
}

int cuCtxPopCurrent(void) { return cuCtxSetCurrent(context_beneath); }

int cuModuleGetFunction(int64_t* function, int64_t module) {
  *function = module;
  return 0;
}

// Triton asks for an address on the device, which is the same address.
int cuPointerGetAttribute(uint64_t* answer, int attribute, uint64_t address) {
  *answer = address;
  return 0;
}

// Holds what it was made from, so that different tensors give different maps.
typedef struct {
  uint64_t address, strides[4];
  uint32_t sizes[5], box[5], steps[5], type, rank, interleave, swizzle, promotion, fill, unused;
} TensorMap;
_Static_assert(sizeof(TensorMap) == 128, "the size of a CUtensorMap");

int cuTensorMapEncodeTiled(TensorMap* map, int type, int rank, uint64_t address,
                           const uint64_t* sizes, const uint64_t* strides, const uint32_t* box,
                           const uint32_t* steps, int interleave, int swizzle, int promotion,
                           int fill) {
  *map = (TensorMap){address, {0}, {0}, {0}, {0}, type, rank, interleave, swizzle, promotion, fill};
  for (int i = 0; i < rank; ++i) {
    map->sizes[i] = sizes[i], map->box[i] = box[i], map->steps[i] = steps[i];
    if (i > 0) map->strides[i - 1] = strides[i - 1];
  }
  return context ? 0 : kInvalidContext;
}

int cuLaunchKernel(void) {
  ++idle_launches;
  return context ? 0 : kInvalidContext;
}

int cuLaunchKernelEx(const void* config, int64_t function, void** parameters) {
  if (idle_observer) idle_observer(config, function, parameters);
  return cuLaunchKernel();
}
