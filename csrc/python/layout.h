// The functions of `_core` that lay a model out.
#pragma once

#include <pybind11/pybind11.h>

namespace zeroband::python {

void bind_layout(pybind11::module_& module);

}  // namespace zeroband::python
