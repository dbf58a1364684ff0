#include "sm70/all_reduce.h"

#include <algorithm>

#include "bindings/support/device.h"
#include "bindings/support/norm.h"
#include "bindings/support/peer_memory.h"

namespace all_reduce_binding {

void all_reduce(const py::capsule& x_capsule, const std::optional<NormCapsules>& norm_capsules,
                const py::capsule& out_capsule, const PeerMemory* peers,
                const PartnerRanks& partners, uintptr_t stream) {
  const Tensor x(x_capsule, "x", kFloat16, {Tensor::kAnySize, Tensor::kAnySize});
  const int tokens = x.size(0), threads = norm_threads(x);
  const Norm norm(norm_capsules, x);
  const Tensor out(out_capsule, "out", kFloat16, {tokens, x.size(1)});
  const int index = Tensor::common_device(norm.with({&x, &out}));
  if (!peers) throw py::value_error("peers must be a channel");

  // The grid decides which cell a value takes, so nothing of this rank's card may enter it. It has
  // at most 160 warps, which fit any card beside the other lanes.
  const int in_flight = std::min({tokens, kTokensInFlight, kAllReduceCells / (2 * threads)});
  const std::string kernel = norm ? "all_reduce_normed" : "all_reduce_plain";
  Device::at(index).launch(
      partners ? kernel + "_pairs" : kernel, {threads / kWarpSize, in_flight}, kWarpSize, stream,
      AllReduceArgs{x.data(), norm.fields(), out.data(), tokens, int(x.size(1) / kGroupSize),
                    peers->links(Lane::kAllReduce, index), peers->warp_mailboxes(),
                    peers->partners(partners)});
}

const Binding binding([](py::module_& module) { module.def("all_reduce", &all_reduce); });

}  // namespace all_reduce_binding
