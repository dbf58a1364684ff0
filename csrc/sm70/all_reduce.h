// Arguments of the all-reduce, shared with its binding.
#pragma once

#include "common/fused_add_rms_norm.h"
#include "common/peer_links.h"

struct AllReduceArgs {
  const void* x;
  FusedAddRmsNorm norm;  // for the kernel that norms the total
  void* out;
  int tokens, groups;
  PeerLinks links;
  WarpMailboxes* warp_mailboxes;
  Partners partners;
};
