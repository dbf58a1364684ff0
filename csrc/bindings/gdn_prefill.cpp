#include "sm70/gdn_prefill.h"

#include "bindings/support/device.h"
#include "bindings/support/tensor.h"

namespace {

constexpr int64_t kAny = Tensor::kAnySize;

void gdn_prefill(const py::capsule& queries_capsule, const py::capsule& keys_capsule,
                 const py::capsule& values_capsule, const py::capsule& log_decays_capsule,
                 const py::capsule& rates_capsule, const py::capsule& starts_capsule,
                 const py::capsule& states_capsule, const py::capsule& out_capsule,
                 uintptr_t stream) {
  const Tensor queries(queries_capsule, "queries", kFloat16, {kAny, kAny, kGdnKeySize});
  const int64_t tokens = queries.size(0), key_heads = queries.size(1);
  const Tensor keys(keys_capsule, "keys", kFloat16, {tokens, key_heads, kGdnKeySize});
  const Tensor values(values_capsule, "values", kFloat16, {tokens, kAny, kAny}, 4);
  const int64_t heads = values.size(1), value_size = values.size(2);
  if (heads % key_heads || value_size % kGdnBlockRows) {
    values.refuse("have a whole number of heads for each key head, each a multiple of 16 wide");
  }
  const Tensor log_decays(log_decays_capsule, "log decays", kFloat32, {tokens, heads}, 4);
  const Tensor rates(rates_capsule, "rates", kFloat16, {tokens, heads}, 2);
  const Tensor states(states_capsule, "states", kFloat32, {kAny, heads, value_size, kGdnKeySize});
  const Tensor starts(starts_capsule, "starts", kInt32, {states.size(0) + 1}, 4);
  const Tensor out(out_capsule, "out", kFloat16, {tokens, heads, value_size}, 4);
  Device::at(Tensor::common_device(
                 {&queries, &keys, &values, &log_decays, &rates, &states, &starts, &out}))
      .launch(
          "gdn_prefill", {heads * value_size / kGdnBlockRows, states.size(0)},
          kGdnBlockRows * kGdnRowLanes, stream,
          GdnPrefillArgs{queries.data(), keys.data(), values.data(),
                         static_cast<const float*>(log_decays.data()), rates.data(),
                         static_cast<const int*>(starts.data()), static_cast<float*>(states.data()),
                         out.data(), int(tokens), int(key_heads), int(heads), int(value_size)});
}

const Binding binding([](py::module_& module) { module.def("gdn_prefill", &gdn_prefill); });

}  // namespace
