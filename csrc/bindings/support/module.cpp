#include "bindings/support/binding.h"

PYBIND11_MODULE(bindings, module) {
  for (const Binding::Define define : Binding::all()) define(module);
}
