// Arguments and launch shapes of the mixture of experts, shared with its binding.
#pragma once

#include "common/formats.h"
#include "sm70/linear.h"

constexpr int kMaxExperts = 512, kMaxChosen = 32;
constexpr int kRouteWarps = 4;  // each takes one token
constexpr int kDownThreads = 128;
constexpr int kGroupedWarps = 8, kGroupedTokens = 2 * kTileTokens;
constexpr int kCombineThreads = 128;

struct RouteArgs {
  const void* logits;  // [token][each expert, and last the shared expert's gate]
  int* chosen;         // [token][choice], the best first
  float* weights;
  void* openings;  // of the shared expert's gate
  int tokens, experts, choices;
  bool renormalize;
};

// Shared memory for choosing one token's experts.
struct ChoiceRoom {
  unsigned candidates[kMaxExperts], best[kMaxChosen];
};

// A pair is a token and one of its choices.
struct ExpertArgs {
  StackedWeight weight;
  const void* x;
  const int* chosen;     // of each pair
  const float* weights;  // for the down projection
  void* out;
  int choices;
  RowGroupShare share;  // for gate and up
  // For the down projection, or null: the shared expert's output, and its gate's opening.
  const void* shared;
  const void* openings;
};

constexpr int kSharedLanes = 16;  // for each row group, along a K that is short
constexpr int kSharedThreads = 256, kMaxSharedWidth = 16384;

struct SharedArgs {
  PackedWeight down;
  Format format;        // which need not be that of the routed experts
  const void* gate_up;  // [token][gate or up][width]
  void* out;
  int width;
};

struct FusedArgs {
  RouteArgs route;
  ExpertArgs routed;
  SharedArgs shared;
};

struct GroupedArgs {
  StackedWeight weight;
  const void* x;            // rows sorted by expert
  const int* starts;        // of each expert's rows, and the end of the last
  const long long* places;  // each row's in `out`; or null, for its own
  void* out;
  int rows;
  bool swiglu;
};

struct CombineArgs {
  const void* outputs;  // [token][choice][hidden]
  const float* weights;
  void* out;
  int choices, units;
};
