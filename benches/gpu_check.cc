// Checks and times the kernels that gpu_bundle.py has put beside this program.
//
// A line of kernels.txt is a name, a DLPack device type, a count of tensors, and each one's rank
// and sizes. NAME.bin holds those float32 tensors in order. The last is the expected output.

#include <dlfcn.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/function.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <vector>

namespace ffi = tvm::ffi;

constexpr double kTolerance = 1e-4;  // as a share of the largest expected value
constexpr int kCalls = 100;

static ffi::Function Runtime(const std::string& name) {
  return ffi::Function::GetGlobalRequired("runtime." + name);
}

static void LoadCuda() {
  for (const char* library : {"./libcudart.so.13", "./libtvm_runtime_cuda.so"}) {
    if (!dlopen(library, RTLD_NOW | RTLD_GLOBAL)) {
      throw std::runtime_error(std::string(dlerror()) + ". Is NVIDIA's driver installed?");
    }
  }
}

static bool Check(const std::string& name, std::istream& line) {
  int type, count;
  line >> type >> count;
  if (type == kDLCUDA) LoadCuda();
  DLDevice device{static_cast<DLDeviceType>(type), 0};

  std::ifstream data(name + ".bin", std::ios::binary);
  std::vector<ffi::Tensor> tensors;
  std::vector<float> expected, found;
  for (int number = 0; number < count; ++number) {
    size_t rank, elements = 1;
    line >> rank;
    std::vector<int64_t> shape(rank);
    for (int64_t& size : shape) {
      line >> size;
      elements *= size;
    }
    expected.resize(elements);
    if (!data.read(reinterpret_cast<char*>(expected.data()), 4 * elements)) {
      throw std::runtime_error(name + ".bin is missing or cut short");
    }
    // The output starts as NaN, so that an element that is never written is caught.
    found = number == count - 1 ? std::vector<float>(elements, NAN) : expected;
    DLDataType dtype{kDLFloat, 32, 1};
    auto tensor = Runtime("TVMTensorAllocWithScope")(ffi::Shape(shape), dtype, device, nullptr);
    tensors.push_back(tensor.cast<ffi::Tensor>());
    Runtime("TVMTensorCopyFromBytes")(tensor, static_cast<void*>(found.data()), 4 * elements);
  }

  ffi::Module library = ffi::Module::LoadFromFile("./" + name + ".so");
  ffi::Function kernel = library->GetFunction("main").value();
  std::vector<ffi::AnyView> arguments(tensors.begin(), tensors.end());
  auto run = [&](int calls) {
    ffi::Any result;
    auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < calls; ++call) kernel.CallPacked(arguments.data(), count, &result);
    Runtime("Device_StreamSync")(device, 0);
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / calls;
  };

  run(1);
  Runtime("TVMTensorCopyToBytes")(tensors.back(), static_cast<void*>(found.data()), 4 * found.size());
  double largest = 0, error = 0;
  for (size_t i = 0; i < found.size(); ++i) {
    largest = std::max<double>(largest, std::abs(expected[i]));
    error = std::max<double>(error, std::isnan(found[i]) ? INFINITY : std::abs(found[i] - expected[i]));
  }
  bool is_right = error <= kTolerance * largest;
  std::printf("%-28s %-5s  error %.1e  %.1f us\n", name.c_str(), is_right ? "right" : "WRONG",
              error / largest, 1e6 * run(kCalls));
  return is_right;
}

int main() try {
  std::filesystem::current_path(std::filesystem::read_symlink("/proc/self/exe").parent_path());
  std::ifstream manifest("kernels.txt");
  if (!manifest) throw std::runtime_error("kernels.txt is missing");
  bool is_right = true;
  for (std::string name; manifest >> name;) is_right &= Check(name, manifest);
  return is_right ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
