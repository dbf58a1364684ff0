#include "sm70/row_maxima.h"

#include "bindings/support/device.h"
#include "bindings/support/tensor.h"
#include "common/units.h"

namespace row_maxima_binding {

void row_maxima(const py::capsule& rows_capsule, const py::capsule& maxima_capsule,
                uintptr_t stream) {
  const Tensor rows(rows_capsule, "rows", kFloat16, {Tensor::kAnySize, Tensor::kAnySize}, 16,
                    Tensor::Layout::kAnyFirstStride);
  const Tensor maxima(maxima_capsule, "maxima", kFloat32, {rows.size(0), Tensor::kAnySize}, 4);
  const Device& device = Device::at(Tensor::common_device({&rows}));
  if (rows.size(1) % kUnitValues) rows.refuse("be a multiple of 8 wide");
  device.launch("row_maxima", {rows.size(0), maxima.size(1)}, kMaximaThreads, stream,
                RowMaximaArgs{rows.data(), static_cast<float*>(device.pinned(maxima.data())),
                              rows.first_stride() / kUnitValues, int(rows.size(1) / kUnitValues)});
}

const Binding binding([](py::module_& module) { module.def("row_maxima", &row_maxima); });

}  // namespace row_maxima_binding
