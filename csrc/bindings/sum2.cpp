#include "sm70/sum2.h"

#include <algorithm>

#include "bindings/support/device.h"
#include "bindings/support/peer_memory.h"
#include "common/units.h"

namespace sum2_binding {

void sum2(const py::capsule& a_capsule, const py::capsule& b_capsule,
          const py::capsule& out_capsule, const PeerMemory* peers, uintptr_t stream) {
  const DType dtype = Tensor::dtype_among(a_capsule, "a", {kFloat16, kBfloat16});
  const Tensor a(a_capsule, "a", dtype, {Tensor::kAnySize, kUnitValues});
  const int units = a.size(0);
  if (units > kPeerCells) a.refuse("have at most " + std::to_string(kPeerCells) + " units");
  const Tensor b(b_capsule, "b", dtype, {units, kUnitValues});
  const Tensor out(out_capsule, "out", dtype, {units, kUnitValues}, 2);
  const int index = Tensor::common_device({&a, &b, &out});
  if (!peers) throw py::value_error("peers must be a channel");
  const Device& device = Device::at(index);

  // Waiting blocks hold their SM. These leave half of the SMs to the other lane.
  const int64_t room = std::max(1, device.sm_count() / (2 * peers->cohabitants()));
  device.launch(std::string("sum2_") + dtype.name,
                {std::min(room, ceil_div(units * kMaxRanks, kSum2Threads))}, kSum2Threads, stream,
                Sum2Args{a.data(), b.data(), out.data(), units, peers->links(Lane::kSum2, index)});
}

const Binding binding([](py::module_& module) { module.def("sum2", &sum2); });

}  // namespace sum2_binding
