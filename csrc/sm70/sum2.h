// Arguments of the all-reduce of two addends, shared with its binding.
#pragma once

#include "common/peer_links.h"

constexpr int kSum2Threads = 256;

struct Sum2Args {
  const void* a;
  const void* b;
  void* out;
  int units;
  PeerLinks links;
};
