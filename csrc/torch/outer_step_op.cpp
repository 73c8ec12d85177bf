// The kernels of torch.ops.zeroband.outer_step_. Its schema is defined in Python, at import.
#include <ATen/MemoryOverlap.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <bit>

#include "kernels/outer_step.h"
#include "torch/dtypes.h"

namespace zeroband {
namespace {

constexpr int64_t kValuesPerThread = 1 << 16;

void check(const at::Tensor& param, const at::Tensor& anchor, const at::Tensor& momentum,
           const at::Tensor& update, double /*lr*/, double /*mu*/) {
  const auto dtype = dtype_of(param.scalar_type());
  TORCH_CHECK_TYPE(dtype && fits_float32(*dtype),
                   "outer_step_: param must be float32, bfloat16 or float16, not ",
                   param.scalar_type());
  for (const auto& [name, tensor] :
       {std::pair("anchor", &anchor), {"momentum", &momentum}, {"update", &update}}) {
    TORCH_CHECK_TYPE(tensor->scalar_type() == at::kFloat, "outer_step_: ", name,
                     " must be float32, not ", tensor->scalar_type());
    TORCH_CHECK_VALUE(tensor->sym_sizes() == param.sym_sizes(), "outer_step_: ", name,
                      " has shape ", tensor->sym_sizes(), " and param has ", param.sym_sizes());
    TORCH_CHECK_VALUE(tensor->is_cpu() || tensor->is_meta(), "outer_step_: ", name,
                      " must be in host memory, not on ", tensor->device());
  }
}

void step(const at::Tensor& param, const at::Tensor& anchor, const at::Tensor& momentum,
          const at::Tensor& update, double lr, double mu) {
  check(param, anchor, momentum, update, lr, mu);
  const std::array all{&param, &anchor, &momentum, &update};
  for (size_t written = 0; written < 3; ++written) {
    at::assert_no_internal_overlap(*all.at(written));
    for (size_t other = written + 1; other < all.size(); ++other) {
      at::assert_no_overlap(*all.at(written), *all.at(other));
    }
  }
  const at::Tensor anchors = anchor.contiguous();
  const at::Tensor momenta = momentum.contiguous();
  const at::Tensor updates = update.contiguous();
  // Weights that are mapped from a safetensors file may begin at any byte.
  const bool direct = param.is_cpu() && param.is_contiguous() &&
                      std::bit_cast<uintptr_t>(param.data_ptr()) % param.itemsize() == 0;
  auto* weights = direct ? static_cast<std::byte*>(param.data_ptr()) : nullptr;
  const DType dtype = dtype_of(param.scalar_type()).value_or(DType::float32);
  at::parallel_for(0, param.numel(), kValuesPerThread, [&](int64_t begin, int64_t end) {
    outer_step(direct ? weights + (begin * param.element_size()) : nullptr, dtype,
               anchors.data_ptr<float>() + begin, momenta.data_ptr<float>() + begin,
               {updates.const_data_ptr<float>() + begin, static_cast<size_t>(end - begin)},
               {static_cast<float>(lr), static_cast<float>(mu)});
  });
  if (!anchor.is_contiguous()) anchor.copy_(anchors);
  if (!momentum.is_contiguous()) momentum.copy_(momenta);
  if (!direct) param.detach().copy_(anchors);
  for (const at::Tensor* written : {&param, &anchor, &momentum}) {
    if (!written->is_inference()) written->unsafeGetTensorImpl()->bump_version();
  }
}

}  // namespace

TORCH_LIBRARY_IMPL(zeroband, CPU, library) { library.impl("outer_step_", step); }
TORCH_LIBRARY_IMPL(zeroband, CUDA, library) { library.impl("outer_step_", step); }
TORCH_LIBRARY_IMPL(zeroband, Meta, library) { library.impl("outer_step_", check); }

}  // namespace zeroband
