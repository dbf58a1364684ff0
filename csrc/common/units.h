#pragma once

constexpr int kUnitValues = 8;  // a unit is 16 bytes of FP16 or BF16: the widest load or store
