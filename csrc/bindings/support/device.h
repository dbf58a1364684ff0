// A CUDA device and the kernels loaded on it. The driver is opened at first use, so the module
// imports, and refuses bad arguments, on a machine that has none.
#pragma once

#include <cuda.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

struct Grid {
  int64_t x, y = 1;
};

struct Block {
  Block(int x, int y = 1, int z = 1, size_t shared_bytes = 0)
      : x(x), y(y), z(z), shared_bytes(shared_bytes) {}
  unsigned x, y, z;
  size_t shared_bytes;  // beyond those that the kernel declares
};

class Device {
 public:
  static Device& at(int index);

  int capability_major() const { return capability_major_; }
  int capability_minor() const { return capability_minor_; }
  int sm_count() const { return std::min(sm_count_, sm_limit_); }
  // So that tests can launch the grids of a smaller card.
  void limit_sms(int count) { sm_limit_ = count; }

  // Straight from the driver: torch's expandable segments cannot be shared through IPC.
  std::shared_ptr<void> allocate(size_t bytes) const;
  CUipcMemHandle share(void* allocation) const;
  std::shared_ptr<void> map(const CUipcMemHandle& handle) const;
  // Maps a file that is held in memory, and pins it at one address for the host and for kernels.
  std::shared_ptr<void> pin(int file, size_t bytes) const;
  // Where kernels reach this address of pinned host memory. Fails for any other memory.
  void* pinned(void* host_address) const;

  // `file` is a cubin or PTX that defines `kernels`. They replace others of the same names.
  void load(const std::string& file, const std::vector<std::string>& kernels);

  // How many blocks of this kernel the whole device runs at once.
  int resident_blocks(const std::string& kernel, Block block) const;
  int max_threads(const std::string& kernel) const;

  template <class Args>
  void launch(const std::string& kernel, Grid grid, Block block, uintptr_t stream,
              Args args) const {
    launch_with(kernel, grid, block, stream, &args);
  }

  // For a kernel that, built for sm_90 or later, waits for the previous one itself.
  template <class Args>
  void launch_early(const std::string& kernel, Grid grid, Block block, uintptr_t stream,
                    Args args) const {
    launch_early_with(kernel, grid, block, stream, &args);
  }

 private:
  explicit Device(int index);
  CUfunction function(const std::string& kernel, size_t shared_bytes = 0) const;
  void launch_with(const std::string& kernel, Grid grid, Block block, uintptr_t stream,
                   void* args) const;
  void launch_early_with(const std::string& kernel, Grid grid, Block block, uintptr_t stream,
                         void* args) const;

  CUcontext context_;
  int sm_count_, sm_limit_ = INT32_MAX, capability_major_, capability_minor_;
  std::unordered_map<std::string, CUmodule> modules_;
  std::unordered_map<std::string, CUfunction> functions_;
};
