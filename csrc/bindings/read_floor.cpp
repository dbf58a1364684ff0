#include "sm70/read_floor.h"

#include "bindings/support/device.h"
#include "bindings/support/tensor.h"

namespace read_floor_binding {

void read_floor(const py::capsule& bytes_capsule, const py::capsule& checksum_capsule,
                uintptr_t stream) {
  const Tensor bytes(bytes_capsule, "bytes", kUint8, {Tensor::kAnySize, 16});
  const Tensor checksum(checksum_capsule, "checksum", kInt32, {1}, 4);
  const Device& device = Device::at(Tensor::common_device({&bytes, &checksum}));

  device.launch(
      "read_floor", {ceil_div(bytes.size(0), kReadFloorThreads * kReadFloorLoads)},
      kReadFloorThreads, stream,
      ReadFloorArgs{bytes.data(), static_cast<unsigned*>(checksum.data()), bytes.size(0)});
}

const Binding binding([](py::module_& module) { module.def("read_floor", &read_floor); });

}  // namespace read_floor_binding
