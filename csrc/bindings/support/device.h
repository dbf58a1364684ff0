// A CUDA device and the kernels loaded on it. The driver is opened at first use, so the module
// imports, and refuses bad arguments, on a machine that has none.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

struct Grid {
  int64_t x, y = 1;
};

struct Block {
  Block(int x, int y = 1) : x(x), y(y) {}
  unsigned x, y;
};

struct IpcHandle {
  char bytes[64];
};

class Device {
 public:
  static Device& at(int index);

  int capability_major() const { return capability_major_; }
  int sm_count() const { return sm_count_; }

  // Straight from the driver: torch's expandable segments cannot be shared through IPC.
  std::shared_ptr<void> allocate(size_t bytes) const;
  IpcHandle share(void* allocation) const;
  std::shared_ptr<void> map(const IpcHandle& handle) const;
  // Where kernels reach this address of pinned host memory. Fails for any other memory.
  void* pinned(void* host_address) const;

  // `image` is a cubin or PTX that defines `kernels`.
  void load(const std::string& image, const std::vector<std::string>& kernels);

  // How many blocks of this kernel the whole device runs at once.
  int resident_blocks(const std::string& kernel, int threads) const;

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
  void* function(const std::string& kernel) const;
  void launch_with(const std::string& kernel, Grid grid, Block block, uintptr_t stream,
                   void* args) const;
  void launch_early_with(const std::string& kernel, Grid grid, Block block, uintptr_t stream,
                         void* args) const;

  void* context_;
  int sm_count_, capability_major_;
  std::unordered_map<std::string, void*> functions_;
};
