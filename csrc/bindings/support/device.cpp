#include "bindings/support/device.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include <map>
#include <stdexcept>
#include <system_error>

#include "bindings/support/binding.h"

namespace {

constexpr int kSmCountAttribute = 16;      // CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
constexpr int kMajorAttribute = 75;        // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
constexpr int kMinorAttribute = 76;        // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
constexpr unsigned kEnablePeerAccess = 1;  // CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS

template <class... Args>
auto driver_function(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  void* const address = library ? dlsym(library, name) : nullptr;
  if (!address) throw std::runtime_error(std::string("no NVIDIA driver provides ") + name);
  return reinterpret_cast<int (*)(Args...)>(address);
}

void check(int status, const char* name) {
  if (status == 0) return;
  const char* text = nullptr;
  driver_function<int, const char**>("cuGetErrorString")(status, &text);
  throw std::runtime_error(std::string(name) + " failed: " + (text ? text : "unknown error"));
}

// Calls a driver function, looked up once per call site. Arguments must have its exact types.
#define DRIVER(name, ...)                                              \
  [](auto... args) {                                                   \
    static const auto call = driver_function<decltype(args)...>(name); \
    check(call(args...), name);                                        \
  }(__VA_ARGS__)

// The calling thread may have another device's context current, or none.
class CurrentContext {
 public:
  explicit CurrentContext(void* context) { DRIVER("cuCtxPushCurrent_v2", context); }
  ~CurrentContext() {
    static const auto pop = driver_function<void**>("cuCtxPopCurrent_v2");
    void* popped;
    pop(&popped);
  }
};

// Ignores failure: at exit the driver may be gone already, and the memory with it.
auto releaser(const char* name, void* context) {
  return [release = driver_function<void*>(name), context](void* address) {
    try {
      const CurrentContext current(context);
      release(address);
    } catch (const std::runtime_error&) {
    }
  };
}

const Binding binding([](py::module_& module) {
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
  int handle;
  DRIVER("cuInit", 0u);
  DRIVER("cuDeviceGet", &handle, index);
  DRIVER("cuDevicePrimaryCtxRetain", &context_, handle);
  DRIVER("cuDeviceGetAttribute", &sm_count_, kSmCountAttribute, handle);
  DRIVER("cuDeviceGetAttribute", &capability_major_, kMajorAttribute, handle);
  DRIVER("cuDeviceGetAttribute", &capability_minor_, kMinorAttribute, handle);
}

std::shared_ptr<void> Device::allocate(size_t bytes) const {
  const CurrentContext current(context_);
  void* address;
  DRIVER("cuMemAlloc_v2", &address, bytes);
  return {address, releaser("cuMemFree_v2", context_)};
}

IpcHandle Device::share(void* allocation) const {
  const CurrentContext current(context_);
  IpcHandle handle;
  DRIVER("cuIpcGetMemHandle", &handle, allocation);
  return handle;
}

std::shared_ptr<void> Device::map(const IpcHandle& handle) const {
  const CurrentContext current(context_);
  void* address;
  DRIVER("cuIpcOpenMemHandle_v2", &address, handle, kEnablePeerAccess);
  return {address, releaser("cuIpcCloseMemHandle", context_)};
}

std::shared_ptr<void> Device::pin(int file, size_t bytes) const {
  constexpr unsigned kForKernels = 3;  // CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP
  void* const address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (address == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
  const std::shared_ptr<void> mapping(address, [bytes](void* start) { munmap(start, bytes); });
  const CurrentContext current(context_);
  DRIVER("cuMemHostRegister_v2", address, bytes, kForKernels);
  const std::shared_ptr<void> registered(
      address,
      [mapping, unpin = releaser("cuMemHostUnregister", context_)](void* start) { unpin(start); });
  if (pinned(address) != address) throw std::runtime_error("kernels see host memory elsewhere");
  return registered;
}

void* Device::pinned(void* host_address) const {
  const CurrentContext current(context_);
  void* address;
  DRIVER("cuMemHostGetDevicePointer_v2", &address, host_address, 0u);
  return address;
}

void Device::load(const std::string& file, const std::vector<std::string>& kernels) {
  const CurrentContext current(context_);
  void*& module = modules_[file];
  if (!module) DRIVER("cuModuleLoad", &module, file.c_str());
  for (const std::string& kernel : kernels) {
    void* function;
    DRIVER("cuModuleGetFunction", &function, module, kernel.c_str());
    functions_[kernel] = function;
  }
}

void* Device::function(const std::string& kernel, size_t shared_bytes) const {
  const auto found = functions_.find(kernel);
  if (found == functions_.end()) throw std::runtime_error("kernel " + kernel + " is not loaded");
  constexpr size_t kSharedBytesUnasked = 48 << 10;
  constexpr int kSharedAttribute = 8;  // CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
  if (shared_bytes > kSharedBytesUnasked) {
    DRIVER("cuFuncSetAttribute", found->second, kSharedAttribute, int(shared_bytes));
  }
  return found->second;
}

int Device::resident_blocks(const std::string& kernel, Block block) const {
  const CurrentContext current(context_);
  int per_sm;
  DRIVER("cuOccupancyMaxActiveBlocksPerMultiprocessor", &per_sm,
         function(kernel, block.shared_bytes), int(block.x * block.y * block.z),
         block.shared_bytes);
  return per_sm * sm_count();
}

int Device::max_threads(const std::string& kernel) const {
  constexpr int kMaxThreadsAttribute = 0;  // CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
  const CurrentContext current(context_);
  int threads;
  DRIVER("cuFuncGetAttribute", &threads, kMaxThreadsAttribute, function(kernel));
  return threads;
}

void Device::launch_with(const std::string& kernel, Grid grid, Block block, uintptr_t stream,
                         void* args) const {
  const CurrentContext current(context_);
  void** const no_extras = nullptr;
  DRIVER("cuLaunchKernel", function(kernel, block.shared_bytes), unsigned(grid.x), unsigned(grid.y),
         1u, block.x, block.y, block.z, unsigned(block.shared_bytes),
         reinterpret_cast<void*>(stream), &args, no_extras);
}

void Device::launch_early_with(const std::string& kernel, Grid grid, Block block, uintptr_t stream,
                               void* args) const {
  constexpr int kPtxVersionAttribute = 5;  // CU_FUNC_ATTRIBUTE_PTX_VERSION
  const CurrentContext current(context_);
  int architecture;
  DRIVER("cuFuncGetAttribute", &architecture, kPtxVersionAttribute, function(kernel));
  if (architecture < 90) return launch_with(kernel, grid, block, stream, args);

  struct {       // CUlaunchAttribute
    int id = 6;  // CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    alignas(8) int value[16] = {1};
  } early;
  struct {  // CUlaunchConfig
    unsigned grid[3], block[3], shared_bytes;
    uintptr_t stream;
    void* attributes;
    unsigned attribute_count;
  } config{{unsigned(grid.x), unsigned(grid.y), 1},
           {block.x, block.y, block.z},
           unsigned(block.shared_bytes),
           stream,
           &early,
           1};
  void** const no_extras = nullptr;
  DRIVER("cuLaunchKernelEx", &config, function(kernel), &args, no_extras);
}
