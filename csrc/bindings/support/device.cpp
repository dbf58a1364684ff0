#include "bindings/support/device.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include <map>
#include <stdexcept>
#include <system_error>

#include "bindings/support/binding.h"

namespace {

void* driver_function(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  void* const address = library ? dlsym(library, name) : nullptr;
  if (!address) throw std::runtime_error(std::string("no NVIDIA driver provides ") + name);
  return address;
}

// Looked up once per call site. cuda.h's macros add a name's version, as in cuMemAlloc_v2.
#define FIND(function)                                                         \
  [] {                                                                         \
    static void* const address = driver_function(PYBIND11_TOSTRING(function)); \
    return reinterpret_cast<decltype(&function)>(address);                     \
  }()

void check(CUresult status, const char* name) {
  if (status == CUDA_SUCCESS) return;
  const char* text = nullptr;
  FIND(cuGetErrorString)(status, &text);
  throw std::runtime_error(std::string(name) + " failed: " + (text ? text : "unknown error"));
}

#define DRIVER(function, ...) check(FIND(function)(__VA_ARGS__), #function)

// The calling thread may have another device's context current, or none.
class CurrentContext {
 public:
  explicit CurrentContext(CUcontext context) { DRIVER(cuCtxPushCurrent, context); }
  ~CurrentContext() {
    CUcontext popped;
    FIND(cuCtxPopCurrent)(&popped);
  }
};

// Ignores failure: at exit the driver may be gone already, and the memory with it.
template <class Address>
auto releaser(CUresult (*release)(Address), CUcontext context) {
  return [release, context](void* address) {
    try {
      const CurrentContext current(context);
      release(reinterpret_cast<Address>(address));
    } catch (const std::runtime_error&) {
    }
  };
}

const Binding device_binding([](py::module_& module) {
  module.def("capability", [](int device) {
    return std::pair(Device::at(device).capability_major(), Device::at(device).capability_minor());
  });
  module.def("sm_count", [](int device) { return Device::at(device).sm_count(); });
  module.def("limit_sms", [](int device, int count) { Device::at(device).limit_sms(count); });
  module.def("load_kernels",
             [](int device, const py::bytes& file, const std::vector<std::string>& kernels) {
               Device::at(device).load(file, kernels);
             });
});

}  // namespace

Device& Device::at(int index) {
  static std::map<int, Device> devices;  // guarded by the GIL
  auto found = devices.find(index);
  if (found == devices.end()) found = devices.emplace(index, Device(index)).first;
  return found->second;
}

Device::Device(int index) {
  CUdevice handle;
  DRIVER(cuInit, 0);
  DRIVER(cuDeviceGet, &handle, index);
  DRIVER(cuDevicePrimaryCtxRetain, &context_, handle);
  DRIVER(cuDeviceGetAttribute, &sm_count_, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, handle);
  DRIVER(cuDeviceGetAttribute, &capability_major_, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
         handle);
  DRIVER(cuDeviceGetAttribute, &capability_minor_, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
         handle);
}

std::shared_ptr<void> Device::allocate(size_t bytes) const {
  const CurrentContext current(context_);
  CUdeviceptr address;
  DRIVER(cuMemAlloc, &address, bytes);
  return {reinterpret_cast<void*>(address), releaser(FIND(cuMemFree), context_)};
}

CUipcMemHandle Device::share(void* allocation) const {
  const CurrentContext current(context_);
  CUipcMemHandle handle;
  DRIVER(cuIpcGetMemHandle, &handle, reinterpret_cast<CUdeviceptr>(allocation));
  return handle;
}

std::shared_ptr<void> Device::map(const CUipcMemHandle& handle) const {
  const CurrentContext current(context_);
  CUdeviceptr address;
  DRIVER(cuIpcOpenMemHandle, &address, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
  return {reinterpret_cast<void*>(address), releaser(FIND(cuIpcCloseMemHandle), context_)};
}

std::shared_ptr<void> Device::pin(int file, size_t bytes) const {
  void* const address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (address == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
  const std::shared_ptr<void> mapping(address, [bytes](void* start) { munmap(start, bytes); });
  const CurrentContext current(context_);
  DRIVER(cuMemHostRegister, address, bytes,
         CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP);
  const std::shared_ptr<void> registered(
      address, [mapping, unpin = releaser(FIND(cuMemHostUnregister), context_)](void* start) {
        unpin(start);
      });
  if (pinned(address) != address) throw std::runtime_error("kernels see host memory elsewhere");
  return registered;
}

void* Device::pinned(void* host_address) const {
  const CurrentContext current(context_);
  CUdeviceptr address;
  DRIVER(cuMemHostGetDevicePointer, &address, host_address, 0);
  return reinterpret_cast<void*>(address);
}

void Device::load(const std::string& file, const std::vector<std::string>& kernels) {
  const CurrentContext current(context_);
  CUmodule& module = modules_[file];
  if (!module) DRIVER(cuModuleLoad, &module, file.c_str());
  for (const std::string& kernel : kernels) {
    CUfunction function;
    DRIVER(cuModuleGetFunction, &function, module, kernel.c_str());
    functions_[kernel] = function;
  }
}

CUfunction Device::function(const std::string& kernel, size_t shared_bytes) const {
  const auto found = functions_.find(kernel);
  if (found == functions_.end()) throw std::runtime_error("kernel " + kernel + " is not loaded");
  constexpr size_t kSharedBytesUnasked = 48 << 10;
  if (shared_bytes > kSharedBytesUnasked) {
    DRIVER(cuFuncSetAttribute, found->second, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
           int(shared_bytes));
  }
  return found->second;
}

int Device::resident_blocks(const std::string& kernel, Block block) const {
  const CurrentContext current(context_);
  int per_sm;
  DRIVER(cuOccupancyMaxActiveBlocksPerMultiprocessor, &per_sm, function(kernel, block.shared_bytes),
         int(block.x * block.y * block.z), block.shared_bytes);
  return per_sm * sm_count();
}

int Device::max_threads(const std::string& kernel) const {
  const CurrentContext current(context_);
  int threads;
  DRIVER(cuFuncGetAttribute, &threads, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function(kernel));
  return threads;
}

void Device::launch_with(const std::string& kernel, Grid grid, Block block, uintptr_t stream,
                         void* args) const {
  const CurrentContext current(context_);
  DRIVER(cuLaunchKernel, function(kernel, block.shared_bytes), grid.x, grid.y, 1, block.x, block.y,
         block.z, block.shared_bytes, reinterpret_cast<CUstream>(stream), &args, nullptr);
}

void Device::launch_early_with(const std::string& kernel, Grid grid, Block block, uintptr_t stream,
                               void* args) const {
  const CurrentContext current(context_);
  int architecture;
  DRIVER(cuFuncGetAttribute, &architecture, CU_FUNC_ATTRIBUTE_PTX_VERSION, function(kernel));
  if (architecture < 90) return launch_with(kernel, grid, block, stream, args);

  CUlaunchAttribute early{};
  early.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  early.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config{unsigned(grid.x),
                              unsigned(grid.y),
                              1,
                              block.x,
                              block.y,
                              block.z,
                              unsigned(block.shared_bytes),
                              reinterpret_cast<CUstream>(stream),
                              &early,
                              1};
  DRIVER(cuLaunchKernelEx, &config, function(kernel), &args, nullptr);
}
