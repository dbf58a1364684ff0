// Arguments and launch shapes of the mixture of experts, shared with its binding.
#pragma once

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

// A pair is a token and one of its choices.
struct ExpertArgs {
  StackedWeight weight;
  const void* x;
  const int* chosen;     // of each pair
  const float* weights;  // for the down projection
  void* out;
  int choices;
  QuadShare share;  // for gate and up
};

struct GroupedArgs {
  StackedWeight weight;
  const void* x;            // rows sorted by expert
  const int* starts;        // of each expert's rows, and the end of the last
  const long long* places;  // each row's in `out`; or null, for its own
  void* out;
  int rows;
  bool gated;
};

struct CombineArgs {
  const void* outputs;  // [token][choice][hidden]
  const float* weights;
  void* out;
  int choices, units;
};
