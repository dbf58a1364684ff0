// The table of packed formats, as values.
#pragma once

#include <string>

#include "common/formats.h"

struct FormatRow {
  Format id;
  std::string name;
  int code_bits, scale_bytes, zero_bytes, group_size;

  // Raises ValueError for any other name.
  static const FormatRow& named(const std::string& name);
};
