#include "bindings/support/mma_launch.h"

#include <algorithm>

namespace {

constexpr int kWarps = 8;  // of a block, as every variant allows on every card
constexpr int kMaxWarpTokens = 4 * kTileTokens;

int steps_of(const PackedWeight& weight) { return ceil_div(weight.groups, kStepGroups); }

// The fewest splits that take as few steps each as `most` would.
int balanced(int steps, int most) { return ceil_div(steps, ceil_div(steps, most)); }

}  // namespace

MmaLaunch MmaLaunch::of_linear(const Device& device, const Weight& weight, int tokens,
                               bool is_invariant) {
  MmaLaunch launch{kTileTokens, 1, 1};
  while (launch.tokens < std::min(tokens, kMaxWarpTokens)) launch.tokens *= 2;
  const bool is_wide = launch.tokens == kMaxWarpTokens;
  const int steps = steps_of(weight.packed());
  if (is_invariant) return {launch.tokens, balanced(steps, kWarps), 1};

  // As many warps as leave all blocks resident at once: a second wave would start cold.
  const std::string kernel = "linear" + launch.suffix() + "_" + weight.decoder();
  const int64_t tiles = launch.row_blocks(weight.rows()) * ceil_div(tokens, launch.tokens);
  const int on_an_sm = ceil_div(tiles, device.sm_count());
  constexpr int kSchedulers = 4;  // each has registers of its own
  const int warps =
      device.resident_blocks(kernel, kSchedulers * kWarpSize) / device.sm_count() * kSchedulers;
  int most = std::min(
      {warps / on_an_sm, device.max_threads(kernel) / kWarpSize, is_wide ? kWarps : 2 * kWarps});
  if (most < kSchedulers) {
    // Many waves in any case. Two tiles of rows halve what x costs in L2.
    launch.row_tiles = is_wide ? 2 : 1;
    most = kWarps / launch.row_tiles;
  }
  constexpr int kStepsThatOverlap = 3;  // with fewer, all loads come first and all arithmetic last
  if (on_an_sm > 1) most = std::min<int>(most, ceil_div(steps, kStepsThatOverlap));
  launch.split_k = balanced(steps, most);
  return launch;
}

MmaLaunch MmaLaunch::of_experts(const PackedWeight& weight, int tokens, int warps) {
  constexpr int kStepsWorthASum = 8;
  int split_k = warps;
  while (split_k > 1 && steps_of(weight) < split_k * kStepsWorthASum) split_k /= 2;
  return {tokens, split_k, warps / split_k};
}
