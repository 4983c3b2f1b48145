// Stands in for TVM's runtime where there is none: run_kernel LIBRARY FILE:CODE:BITS:2x3...
// Each argument is a file of elements of that DLPack type. It is read before the call and written after.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tvm/ffi/c_api.h>

typedef struct {
  void* barrier;
  int32_t tasks;
} Group;

static int launch(int (*task)(int, Group*, void*), void* data, int wanted) {
  Group group = {NULL, wanted ? wanted : 2};
  for (int number = 0; number < group.tasks; number++)
    if (task(number, &group, data)) return 1;
  return 0;
}

static void* allocate(int type, int id, uint64_t bytes, int code, int bits) {
  return aligned_alloc(64, (bytes + 63) / 64 * 64);
}

static int release(int type, int id, void* memory) {
  free(memory);
  return 0;
}

static void provide(void* library, const char* name, void* function) {
  void** slot = dlsym(library, name);
  if (slot) *slot = function;
}

int main(int count, char** words) {
  void* library = dlopen(words[1], RTLD_LAZY);
  if (!library) return puts(dlerror()), 1;
  provide(library, "__TVMBackendParallelLaunch", launch);
  provide(library, "__TVMBackendAllocWorkspace", allocate);
  provide(library, "__TVMBackendFreeWorkspace", release);

  static DLTensor tensors[8];
  static TVMFFIAny arguments[8], result;
  static int64_t shapes[8][8], sizes[8];
  count -= 2, words += 2;
  for (int at = 0; at < count; at++) {
    DLTensor* tensor = &tensors[at];
    *tensor = (DLTensor){.device = {kDLCPU, 0}, .dtype.lanes = 1, .shape = shapes[at]};
    strtok(words[at], ":");
    tensor->dtype.code = atoi(strtok(NULL, ":"));
    tensor->dtype.bits = atoi(strtok(NULL, ":"));
    sizes[at] = tensor->dtype.bits / 8;
    for (char* size; (size = strtok(NULL, "x"));)
      sizes[at] *= shapes[at][tensor->ndim++] = atol(size);
    tensor->data = allocate(0, 0, sizes[at], 0, 0);
    if (!fread(tensor->data, sizes[at], 1, fopen(words[at], "rb"))) return 1;
    arguments[at].type_index = kTVMFFIDLTensorPtr;
    arguments[at].v_ptr = tensor;
  }
  TVMFFISafeCallType kernel = (TVMFFISafeCallType)dlsym(library, "__tvm_ffi_main");
  if (kernel(NULL, arguments, count, &result)) return 1;
  for (int at = 0; at < count; at++) fwrite(tensors[at].data, sizes[at], 1, fopen(words[at], "wb"));
  return 0;
}
