#include "python/layout.h"

#include <pybind11/stl.h>

#include "diloco/plan.h"

namespace zeroband::python {

void bind_layout(pybind11::module_& module) {
  module.def("assign_fragments", [](const std::vector<int64_t>& volumes, uint32_t fragments) {
    return assign_fragments(volumes, fragments);
  });
}

}  // namespace zeroband::python
