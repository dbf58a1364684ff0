// The sizes that the kernels were built for. The contracts in ops/ read them from here.
#include "bindings/support/binding.h"
#include "common/peer_links.h"
#include "sm70/attention.h"
#include "sm70/drafts.h"
#include "sm70/gdn_core.h"
#include "sm70/gdn_projection.h"
#include "sm70/hc.h"
#include "sm70/indexer.h"
#include "sm70/moe.h"

namespace limits_binding {

const std::pair<const char*, int> kLimits[] = {
    {"unit_values", kUnitValues},
    {"ranks", kMaxRanks},
    {"peer_cells", kPeerCells},
    {"gemv_width", kGemvMaxThreads * kGroupSize},
    {"mma_tokens", kMmaMaxTokens},
    {"norm_width", kNormMaxThreads * kGroupSize},
    {"projection_tokens", kProjectionMaxTokens},
    {"softmax_keys", kSoftmaxMaxKeys},
    {"gdn_key_size", kGdnKeySize},
    {"gdn_taps", kGdnTaps},
    {"gdn_block_rows", kGdnBlockRows},
    {"gdn_step_tokens", kStepMaxTokens},
    {"draft_candidates", kDraftCandidates},
    {"candidate_width", kCandidateMaxUnits * kUnitValues},
    {"screen_rows", kScreenRows},
    {"screen_teams", kScreenTeams},
    {"screen_directions", kScreenDirections},
    {"screen_terms", kScreenTerms},
    {"unit_signs", kUnitSigns},
    {"lookup_match", kLookupLongestMatch},
    {"experts", kMaxExperts},
    {"chosen_experts", kMaxChosen},
    {"shared_width", kMaxSharedWidth},
    {"hc_streams", kHcStreams},
    {"hc_tokens", kHcMaxTokens},
    {"hc_hidden", kHcMaxThreads * kUnitValues},
    {"hc_lowrank", kHcMaxLowrank},
    {"hc_usual_hidden", kHcUsualUnits * kUnitValues},
    {"span_tokens", kSpanTokens},
    {"index_heads", kIndexHeads},
    {"index_size", kIndexSize},
    {"ring_width", kRingUnits * kUnitValues},
};

const Binding binding([](py::module_& module) {
  py::module_ limits = module.def_submodule("limits");
  for (const auto& [name, value] : kLimits) limits.attr(name) = value;
});

}  // namespace limits_binding
