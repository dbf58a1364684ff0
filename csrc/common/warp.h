#pragma once

constexpr int kWarpSize = 32;
