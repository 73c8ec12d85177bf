// The c10d backend and process group over every rank of every live island.
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "torch/caller.h"
#include "torch/dtypes.h"

namespace py = pybind11;

namespace zeroband {
namespace {

class GlobalBackend final : public c10d::Backend {
 public:
  GlobalBackend(const std::shared_ptr<Caller>& caller, CodecId codec)
      : Backend(caller->rank(), caller->size()), caller_(caller), codec_(codec) {}

  // NOLINTNEXTLINE(readability-const-return-type): c10d's signature.
  [[nodiscard]] const std::string getBackendName() const override { return "zeroband"; }

  c10::intrusive_ptr<c10d::Work> allreduce(std::vector<at::Tensor>& tensors,
                                           const c10d::AllreduceOptions& options) override {
    const at::Tensor& tensor = only(tensors, "all_reduce");
    const auto dtype = dtype_of(tensor.scalar_type());
    if (!dtype) {
      C10_THROW_ERROR(TypeError, c10::str("zeroband: all_reduce does not support the dtype ",
                                          tensor.scalar_type()));
    }
    Call call{.kind = CallKind::all_reduce,
              .dtype = *dtype,
              .op = op_of(options.reduceOp),
              .average = options.reduceOp == c10d::ReduceOp::AVG,
              .codec = codec_};
    TORCH_CHECK_TYPE(!call.average || call.dtype != DType::boolean,
                     "zeroband: all_reduce does not support AVG of bool");
    TORCH_CHECK_TYPE(
        codec_ == CodecId::fp32 || (fits_float32(call.dtype) && call.op == ReduceOp::sum),
        "zeroband: a group with a codec supports only SUM and AVG of float32, bfloat16 and "
        "float16; global_group() without one is exact");
    return submit(std::move(call), c10d::OpType::ALLREDUCE, tensors);
  }

  c10::intrusive_ptr<c10d::Work> broadcast(std::vector<at::Tensor>& tensors,
                                           const c10d::BroadcastOptions& options) override {
    only(tensors, "broadcast");
    TORCH_CHECK_VALUE(options.rootRank >= 0 && options.rootRank < caller_->size(),
                      "zeroband: the root of a broadcast is ", options.rootRank,
                      " and the global group has ", caller_->size(), " ranks");
    return submit({.kind = CallKind::broadcast,
                   .root = options.rootRank,
                   .is_root = options.rootRank == caller_->rank()},
                  c10d::OpType::BROADCAST, tensors);
  }

  c10::intrusive_ptr<c10d::Work> barrier(const c10d::BarrierOptions& /*options*/) override {
    return submit({}, c10d::OpType::BARRIER, {});
  }

 private:
  static const at::Tensor& only(const std::vector<at::Tensor>& tensors, const char* call) {
    TORCH_CHECK_VALUE(tensors.size() == 1, "zeroband: ", call, " takes exactly one tensor");
    TORCH_CHECK_TYPE(tensors[0].layout() == at::kStrided, "zeroband: ", call,
                     " does not support sparse tensors; use to_dense()");
    return tensors[0];
  }

  static ReduceOp op_of(const c10d::ReduceOp& op) {
    if (op == c10d::ReduceOp::MIN) return ReduceOp::min;
    if (op == c10d::ReduceOp::MAX) return ReduceOp::max;
    static constexpr std::array kNames{"SUM",  "AVG", "PRODUCT", "MIN",       "MAX",
                                       "BAND", "BOR", "BXOR",    "PREMUL_SUM"};
    TORCH_CHECK_VALUE(op == c10d::ReduceOp::SUM || op == c10d::ReduceOp::AVG,
                      "zeroband: all_reduce supports SUM, AVG, MIN and MAX, not ",
                      op.op_ < kNames.size() ? kNames.at(op.op_) : "this operation");
    return ReduceOp::sum;
  }

  c10::intrusive_ptr<c10d::Work> submit(Call call, c10d::OpType type,
                                        const std::vector<at::Tensor>& tensors) {
    at::Tensor staged;
    if (!tensors.empty()) {
      const at::NoGradGuard no_grad;
      staged = tensors[0].cpu().contiguous();
      // The storage, not the tensor: letting a tensor go can take the GIL.
      call.data = {std::make_shared<c10::Storage>(staged.storage()),
                   static_cast<std::byte*>(staged.data_ptr()), staged.nbytes()};
    }
    auto work = c10::make_intrusive<CallWork>(type, tensors, std::move(staged));
    caller_->submit(std::move(call), work);
    return work;
  }

  std::shared_ptr<Caller> caller_;
  CodecId codec_;
};

class GlobalGroup final : public c10d::ProcessGroup {
 public:
  GlobalGroup(const std::shared_ptr<Caller>& caller, CodecId codec)
      : ProcessGroup(nullptr, caller->rank(), caller->size()), caller_(caller) {
    const c10::intrusive_ptr<c10d::Backend> backend =
        c10::make_intrusive<GlobalBackend>(caller, codec);
    setDefaultBackend(BackendType::CUSTOM);
    for (const auto device : {c10::kCPU, c10::kCUDA}) {
      setBackend(device, BackendType::CUSTOM, backend);
    }
  }

  [[nodiscard]] int getRank() const override { return caller_->rank(); }
  [[nodiscard]] int getSize() const override { return caller_->size(); }
  // NOLINTNEXTLINE(readability-const-return-type): c10d's signature.
  [[nodiscard]] const std::string getBackendName() const override { return "zeroband"; }

 private:
  std::shared_ptr<Caller> caller_;
};

}  // namespace
}  // namespace zeroband

PYBIND11_MODULE(global_group, module) {
  using zeroband::Caller;
  using zeroband::CallWork;
  py::class_<CallWork, c10::intrusive_ptr<CallWork>, c10d::Work>(module, "Work")
      .def_property_readonly("contributors", &CallWork::contributors);
  py::class_<Caller, std::shared_ptr<Caller>>(module, "Caller")
      .def(py::init([](const py::capsule& session) {
        return std::make_shared<Caller>(
            *session.get_pointer<std::shared_ptr<zeroband::CallSession>>());
      }))
      .def("close", &Caller::close, py::call_guard<py::gil_scoped_release>())
      .def("group",
           [](const std::shared_ptr<Caller>& caller,
              uint8_t codec) -> c10::intrusive_ptr<c10d::ProcessGroup> {
             return c10::make_intrusive<zeroband::GlobalGroup>(caller, zeroband::CodecId{codec});
           });
}
