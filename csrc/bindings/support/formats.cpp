#include "bindings/support/formats.h"

#include "bindings/support/binding.h"

namespace {

#define FORMAT_ROW(name, RowGroup, ...) {Format::name, #name, __VA_ARGS__},
const FormatRow kFormats[] = {FOR_EACH_FORMAT(FORMAT_ROW)};
#undef FORMAT_ROW

const Binding formats_binding([](py::module_& module) {
  py::dict sizes;
  for (const FormatRow& row : kFormats) {
    sizes[row.name.c_str()] =
        py::make_tuple(row.code_bits, row.scale_bytes, row.zero_bytes, row.group_size);
  }
  module.attr("formats") = sizes;
});

}  // namespace

const FormatRow& FormatRow::named(const std::string& name) {
  for (const FormatRow& row : kFormats) {
    if (row.name == name) return row;
  }
  throw py::value_error("unknown weight format " + name);
}
