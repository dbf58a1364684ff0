#include "sm70/drafts.h"

#include <tuple>

#include "bindings/support/device.h"
#include "bindings/support/tensor.h"
#include "bindings/support/weight.h"
#include "common/units.h"
#include "common/warp.h"

namespace drafts_binding {

constexpr int64_t kAny = Tensor::kAnySize;
constexpr auto kStrided = Tensor::Layout::kAnyFirstStride;

using Capsule = py::capsule;
// Each row's request and position; each request's temperature, seed, top-k and top-p.
using SamplingCapsules = std::tuple<Capsule, Capsule, Capsule, Capsule, Capsule, Capsule>;
// Signs, scales, corrections, directions, and how many of the head's rows are tokens.
using ScreenCapsules = std::tuple<Capsule, Capsule, Capsule, Capsule, int>;

template <class Value>
Value* values(const Tensor& tensor) {
  return static_cast<Value*>(tensor.data());
}

DraftSampling read_sampling(const SamplingCapsules& capsules, int64_t rows, TensorList& kept) {
  const auto& [requests, positions, temperatures_capsule, seeds, top_k, top_p] = capsules;
  const Tensor& temperatures =
      kept.add({temperatures_capsule, "temperatures", kFloat32, {kAny}, 4});
  const int count = temperatures.size(0);
  return {values<long long>(kept.add({requests, "requests", kInt64, {rows}, 8})),
          values<long long>(kept.add({positions, "positions", kInt64, {rows}, 8})),
          values<float>(temperatures),
          values<long long>(kept.add({seeds, "seeds", kInt64, {count}, 8})),
          values<int>(kept.add({top_k, "top-k", kInt32, {count}, 4})),
          values<float>(kept.add({top_p, "top-p", kFloat32, {count}, 4})),
          count};
}

void candidates(const Capsule& logits_capsule, const Capsule& out_capsule, uintptr_t stream) {
  const Tensor logits(logits_capsule, "logits", kFloat16, {kAny, kAny}, 16, kStrided);
  const Tensor out(out_capsule, "out", kInt32, {logits.size(0), kDraftCandidates}, 4);
  if (logits.size(1) % kUnitValues || logits.size(1) > kCandidateMaxUnits * kUnitValues) {
    logits.refuse("be a multiple of 8 wide, and at most 2^19");
  }
  Device::at(Tensor::common_device({&logits, &out}))
      .launch("drafts_candidates", {logits.size(0)}, kCandidateThreads, stream,
              DraftCandidatesArgs{logits.data(), values<unsigned>(out),
                                  logits.first_stride() / kUnitValues,
                                  int(logits.size(1) / kUnitValues)});
}

void screen(const Capsule& x_capsule, const WeightCapsules& head_capsules,
            const ScreenCapsules& screen_capsules, const Capsule& codes_capsule,
            const Capsule& terms_capsule, const Capsule& out_capsule, uintptr_t stream) {
  const auto& [signs_capsule, scales_capsule, corrections_capsule, directions_capsule, tokens] =
      screen_capsules;
  const Tensor x(x_capsule, "x", kFloat16, {kAny, kAny});
  const Weight head(head_capsules, "head", x.size(1));
  const int64_t rows = x.size(0), units = ceil_div(x.size(1), kUnitSigns);
  const Tensor signs(signs_capsule, "signs", kUint8, {kAny, units, kScreenRows, kUnitSigns / 8});
  const int64_t parts = signs.size(0);
  if (tokens < 1 || tokens > std::min<int64_t>({head.rows(), parts * kScreenRows,
                                                kCandidateMaxUnits * kUnitValues})) {
    throw py::value_error("the tokens must be rows of the head and the screen, and at most 2^19");
  }
  const Tensor scales(scales_capsule, "scales", kFloat32, {parts, kScreenRows});
  const Tensor corrections(corrections_capsule, "corrections", kFloat16,
                           {parts, kScreenRows, kScreenDirections});
  const Tensor directions(directions_capsule, "directions", kFloat16,
                          {kScreenDirections + 1, x.size(1)});
  const Tensor codes(codes_capsule, "codes", kUint8, {rows, units * kUnitSigns});
  const Tensor terms(terms_capsule, "terms", kFloat32, {rows, kScreenTerms});
  const Tensor out(out_capsule, "out", kInt32, {rows, kDraftCandidates}, 4);
  const Device& device = Device::at(Tensor::common_device(
      head.with({&x, &signs, &scales, &corrections, &directions, &codes, &terms, &out})));

  device.launch("drafts_project", {kScreenDirections + 1, rows}, kProjectThreads, stream,
                ProjectDraftArgs{x.data(), directions.data(), codes.data(), values<float>(terms),
                                 values<unsigned>(out), head.packed().groups, int(units)});
  // Rows of x vary fastest, so the blocks that share signs run together and meet in L2.
  device.launch("drafts_screen_" + head.format().name, {rows, parts},
                {kScreenThreads, 1, 1, size_t(units) * kUnitSigns}, stream,
                ScreenDraftArgs{head.packed(), x.data(), signs.data(), values<float>(scales),
                                corrections.data(), codes.data(), values<float>(terms),
                                values<unsigned>(out), int(units), tokens});
}

void choose(const Capsule& candidates_capsule, int rank_tokens, const SamplingCapsules& sampling,
            const Capsule& out_capsule, uintptr_t stream) {
  TensorList kept;
  const Tensor& all = kept.add({candidates_capsule, "candidates", kInt32, {kAny, kAny}, 4});
  if (all.size(1) % kDraftCandidates) all.refuse("have 256 of each rank in a row");
  const Tensor& out = kept.add({out_capsule, "out", kInt64, {all.size(0)}, 8});
  const ChooseDraftArgs args{read_sampling(sampling, all.size(0), kept), values<unsigned>(all),
                             values<long long>(out), int(all.size(1) / kDraftCandidates),
                             rank_tokens};
  Device::at(Tensor::common_device(kept.all()))
      .launch("drafts_choose", {all.size(0)}, kDraftCandidates, stream, args);
}

void noise(const Capsule& tokens_capsule, const SamplingCapsules& sampling,
           const Capsule& out_capsule, uintptr_t stream) {
  TensorList kept;
  const Tensor& tokens = kept.add({tokens_capsule, "tokens", kInt64, {kAny, kAny}, 8});
  const Tensor& out = kept.add({out_capsule, "out", kFloat32, {tokens.size(0), tokens.size(1)}, 4});
  const DraftNoiseArgs args{read_sampling(sampling, tokens.size(0), kept),
                            values<long long>(tokens), values<float>(out), int(tokens.size(1))};
  Device::at(Tensor::common_device(kept.all()))
      .launch("drafts_noise", {tokens.size(0)}, kWarpSize, stream, args);
}

void accept(const Capsule& tokens_capsule, const Capsule& inputs_capsule,
            const Capsule& starts_capsule, const Capsule& accepted_capsule,
            const Capsule& counts_capsule, uintptr_t stream) {
  const Tensor tokens(tokens_capsule, "tokens", kInt64, {kAny}, 8);
  const Tensor inputs(inputs_capsule, "inputs", kInt32, {tokens.size(0)}, 4);
  const Tensor accepted(accepted_capsule, "accepted", kInt64, {kAny, kAny}, 8);
  const Tensor starts(starts_capsule, "starts", kInt32, {accepted.size(0) + 1}, 4);
  const Tensor counts(counts_capsule, "counts", kInt32, {accepted.size(0)}, 4);
  Device::at(Tensor::common_device({&tokens, &inputs, &starts, &accepted, &counts}))
      .launch("drafts_accept", {accepted.size(0)}, kWarpSize, stream,
              AcceptDraftsArgs{values<long long>(tokens), values<int>(inputs), values<int>(starts),
                               values<long long>(accepted), values<int>(counts),
                               int(tokens.size(0)), int(accepted.size(1))});
}

void look_up(const Capsule& texts_capsule, const Capsule& lengths_capsule,
             const Capsule& requests_capsule, const Capsule& drafts_capsule, int known,
             uintptr_t stream) {
  const Tensor texts(texts_capsule, "texts", kInt32, {kAny, kAny}, 4, kStrided);
  const Tensor lengths(lengths_capsule, "lengths", kInt32, {texts.size(0)}, 4);
  const Tensor drafts(drafts_capsule, "drafts", kInt64, {kAny, kAny}, 8, kStrided);
  const Tensor requests(requests_capsule, "requests", kInt64, {drafts.size(0)}, 8);
  if (texts.size(1) > kLookupMaxText) texts.refuse("be at most 2^24 long");
  if (known < 1 || known > drafts.size(1)) drafts.refuse("begin with at least one that is known");
  Device::at(Tensor::common_device({&texts, &lengths, &requests, &drafts}))
      .launch("drafts_look_up", {drafts.size(0)}, kLookupThreads, stream,
              LookupArgs{values<int>(texts), values<int>(lengths), values<long long>(requests),
                         values<long long>(drafts), texts.first_stride(), drafts.first_stride(),
                         int(texts.size(0)), int(texts.size(1)), known, int(drafts.size(1))});
}

const Binding binding([](py::module_& module) {
  py::module_ drafts = module.def_submodule("drafts");
  drafts.def("candidates", &candidates);
  drafts.def("screen", &screen);
  drafts.def("choose", &choose);
  drafts.def("noise", &noise);
  drafts.def("accept", &accept);
  drafts.def("look_up", &look_up);
});

}  // namespace drafts_binding
