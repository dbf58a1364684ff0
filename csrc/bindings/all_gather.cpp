#include "sm70/all_gather.h"

#include <algorithm>
#include <climits>

#include "bindings/support/device.h"
#include "bindings/support/peer_memory.h"
#include "bindings/support/tensor.h"
#include "common/warp.h"

namespace all_gather_binding {

void all_gather(const py::capsule& x_capsule, const py::capsule& out_capsule,
                const PeerMemory* peers, uintptr_t stream) {
  constexpr int kWordBytes = 4, kBlockWords = 4 * kWarpSize, kMostBlocks = 40;
  const Tensor x(x_capsule, "x", kInt32, {Tensor::kAnySize, Tensor::kAnySize}, kWordBytes);
  const int64_t rows = x.size(0), width = x.size(1);
  if (rows * width > INT_MAX / kMaxRanks) x.refuse("have fewer than 2^29 words");
  const Tensor out(out_capsule, "out", kInt32, {rows, Tensor::kAnySize, width}, kWordBytes);
  const int index = Tensor::common_device({&x, &out});
  if (!peers) throw py::value_error("peers must be a channel");
  const PeerLinks links = peers->links(Lane::kAllReduce, index);
  if (out.size(1) != links.ranks) out.refuse("have room for each rank");

  // As in the all-reduce: at most 160 warps, and nothing of this rank's card enters the grid.
  const int64_t blocks = std::min<int64_t>(kMostBlocks, ceil_div(rows * width, kBlockWords));
  Device::at(index).launch(
      "all_gather", {blocks}, {kWarpSize, links.ranks}, stream,
      AllGatherArgs{static_cast<const unsigned*>(x.data()), static_cast<unsigned*>(out.data()),
                    int(rows), int(width), links});
}

const Binding binding([](py::module_& module) { module.def("all_gather", &all_gather); });

}  // namespace all_gather_binding
