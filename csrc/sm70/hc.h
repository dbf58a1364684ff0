// Arguments and limits of the hyper-connection kernels, shared with their binding.
// docs/design/hyper-connections.md has the formulas.
#pragma once

#include "common/peer_links.h"
#include "common/units.h"
#include "common/warp.h"

constexpr int kHcStreams = 4;
constexpr int kHcMaxTokens = 8;
constexpr int kHcMaxThreads = 1024;   // norm and down have one for each unit of a stream
constexpr int kHcFusedThreads = 320;  // in each of two teams: the registers allow no more

constexpr int kHcUpLanes = kWarpSize / kHcStreams;  // that share a row of the up weight
constexpr int kHcUpUnits = 5;                       // at most, for each of those lanes
constexpr int kHcUpThreads = kUnitValues * kWarpSize;

struct HcNormArgs {
  const void* state;
  const void* block_output;  // null: no combine
  const void* injection;     // null: the block's output is added as it is
  const void* weight;        // null: no norm
  void* combined;
  void* normed;
  int stream_units;   // hidden / 8
  int weight_stride;  // in units; 0 if the streams share their weight
  float eps;
};

struct HcDownArgs {
  const void* normed;
  const void* lowrank_weight;  // this rank's rows
  const void* injection_weight;
  void* lowrank;
  void* injection;
  int lowrank_rows, injection_rows;
  int stream_units;
};

struct HcNormDownArgs {
  HcNormArgs norm;
  HcDownArgs down;
};

struct HcGatherArgs {
  const void* lowrank_share;
  const void* injection_share;
  void* lowrank;
  void* injection;
  int share_units, share_injections;
  PeerLinks links;
};

struct HcUpArgs {
  const void* lowrank;
  const void* normed;
  const void* weight;
  void* mixed;
  int lowrank_units, hidden, tokens;
  int tiles;  // units of `mixed` that a rank computes for each token
  PeerLinks links;
};
