// Arguments of the all-gather, shared with its binding.
#pragma once

#include "common/peer_links.h"

struct AllGatherArgs {
  const unsigned* x;  // [rows][width]
  unsigned* out;      // [rows][ranks][width]
  int rows, width;
  PeerLinks links;
};
