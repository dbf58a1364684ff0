// The one table of packed formats. It gives every format its kernels, the binding its checks, and
// Python its sizes. docs/design/linear.md says what else a new row needs.
#pragma once

// The name; the decoder; the bits of a code; the bytes of a row group's scales and of its zero
// points, for the inputs that share them; and how many inputs do, unless each weight says.
#define FOR_EACH_QUANTIZED_FORMAT(ROW)         \
  ROW(fp8, Fp8RowGroup, 8, 0, 0, 0)            \
  ROW(fp8_block, Fp8BlockRowGroup, 8, 4, 0, 0) \
  ROW(nvfp4, Nvfp4RowGroup, 4, 4, 0, 16)       \
  ROW(int4, IntegerRowGroup<4>, 4, 8, 2, 0)    \
  ROW(int8, IntegerRowGroup<8>, 8, 8, 4, 0)

#define FOR_EACH_FORMAT(ROW)           \
  ROW(fp16, Fp16RowGroup, 16, 0, 0, 0) \
  FOR_EACH_QUANTIZED_FORMAT(ROW)

// Faster decoders for some weights of a format, with the same bits. Weight::decoder() picks them.
#define FOR_EACH_SPECIAL_CASE(ROW) ROW(int4_plain, PlainInt4RowGroup, 4)
#define FOR_EACH_DECODER(ROW) FOR_EACH_FORMAT(ROW) FOR_EACH_SPECIAL_CASE(ROW)

#define FORMAT_NAME(name, ...) name,
enum class Format { FOR_EACH_FORMAT(FORMAT_NAME) };
#undef FORMAT_NAME
