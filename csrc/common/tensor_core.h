// The tile that a warp multiplies at once, on either tensor-core instruction.
#pragma once

#include "common/packed_weight.h"

constexpr int kTileRows = 8 * kRowGroupSize, kTileTokens = 8, kStepGroups = 4;

// One token's sums in shared memory. The padding spreads the tokens over the banks.
using TileRow = float[kTileRows + 4];
