/* Runs a library with no Python: one float32 input of ones, and the start of the first output.
 *
 * FFI and TVM are the folders of the packages tvm_ffi and tvm. The program needs only their
 * libtvm_ffi.so and libtvm_runtime.so to run.
 *
 *   cc run_library.c -o run_library -I$FFI/include -L$FFI/lib -L$TVM/lib \
 *     -Wl,-rpath,$FFI/lib:$TVM/lib -Wl,--no-as-needed -ltvm_ffi -ltvm_runtime
 *   ./run_library ./net.so 1 3 224 224
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tvm/ffi/c_api.h>

#define INT(value) ((TVMFFIAny){.type_index = kTVMFFIInt, .v_int64 = (value)})
#define TEXT(value) ((TVMFFIAny){.type_index = kTVMFFIRawStr, .v_c_str = (value)})
#define POOLED_ALLOCATOR 2
#define MOST_AXES 8

static void check(int status) {
  if (status == 0) return;
  TVMFFIObjectHandle error;
  TVMFFIErrorMoveFromRaised(&error);
  TVMFFIErrorCell *cell = (TVMFFIErrorCell *)((TVMFFIObject *)error + 1);
  fprintf(stderr, "Error: %.*s\n", (int)cell->message.size, cell->message.data);
  exit(1);
}

/* The caller owns the result. A program that goes on releases it with TVMFFIObjectDecRef. */
static TVMFFIAny call(TVMFFIObjectHandle function, int count, TVMFFIAny *arguments) {
  TVMFFIAny result = {0};
  check(TVMFFIFunctionCall(function, arguments, count, &result));
  return result;
}

static TVMFFIObjectHandle global(const char *name) {
  TVMFFIObjectHandle function;
  check(TVMFFIFunctionGetGlobal(&(TVMFFIByteArray){name, strlen(name)}, &function));
  return function;
}

static TVMFFIObjectHandle function_of(TVMFFIAny module, const char *name) {
  TVMFFIAny arguments[] = {module, TEXT(name), {.type_index = kTVMFFIBool}};
  TVMFFIAny function = call(global("ffi.ModuleGetFunction"), 3, arguments);
  if (function.type_index == kTVMFFIFunction) return function.v_obj;
  fprintf(stderr, "Error: the library has no function %s\n", name);
  exit(1);
}

int main(int argc, char **argv) {
  if (argc < 2 || argc > 2 + MOST_AXES) {
    fprintf(stderr, "Usage: %s LIBRARY SIZE...\n", argv[0]);
    return 2;
  }
  /* Threads may share the library, but each needs a virtual machine of its own. */
  TVMFFIAny library = call(global("ffi.ModuleLoadFromFile"), 1, &TEXT(argv[1]));
  TVMFFIAny machine = call(function_of(library, "vm_load_executable"), 0, NULL);
  TVMFFIAny device[] = {INT(kDLCPU), INT(0), INT(POOLED_ALLOCATOR)};
  call(function_of(machine, "vm_initialization"), 3, device);

  int64_t shape[MOST_AXES], count = 1;
  for (int axis = 0; axis < argc - 2; axis++) count *= shape[axis] = atoll(argv[2 + axis]);
  /* Kernels crash on data that does not start at a multiple of 64 bytes. */
  float *data = aligned_alloc(64, (count * sizeof(float) / 64 + 1) * 64);
  if (data == NULL) return perror("Error"), 1;
  for (int64_t at = 0; at < count; at++) data[at] = 1;
  DLManagedTensor managed = {{data, {kDLCPU, 0}, argc - 2, {kDLFloat, 32, 1}, shape, NULL, 0}};
  TVMFFIAny input = {.type_index = kTVMFFITensor};
  check(TVMFFITensorFromDLPack(&managed, 64, 1, &input.v_ptr));

  TVMFFIAny result = call(function_of(machine, "main"), 1, &input);
  if (result.type_index == kTVMFFIArray) { /* the model has several outputs */
    result = call(global("ffi.ArrayGetItem"), 2, (TVMFFIAny[]){result, INT(0)});
  }
  DLTensor *output = (DLTensor *)(result.v_obj + 1);
  int64_t size = 1;
  for (int axis = 0; axis < output->ndim; axis++) size *= output->shape[axis];
  for (int64_t at = 0; at < size && at < 8; at++) printf("%g\n", ((float *)output->data)[at]);
  return 0;
}
