// c10d's handle on one call on the global group.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <torch/csrc/utils/pybind.h>

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "runtime/call_session.h"

namespace zeroband {

class CallWork final : public c10d::Work {
 public:
  // `staged` is the contiguous host tensor that the call works on; it may be tensors[0] itself.
  CallWork(c10d::OpType type, std::vector<at::Tensor> tensors, at::Tensor staged)
      : Work(-1, type),
        tensors_(std::move(tensors)),
        staged_(std::move(staged)),
        future_(c10::make_intrusive<c10::ivalue::Future>(
            c10::ListType::create(c10::TensorType::get()), devices_of(tensors_))) {}

  bool wait(std::chrono::milliseconds timeout) override {
    const auto began = std::chrono::steady_clock::now();
    while (!done_within(kSignalPeriod)) {
      if (timeout != kNoTimeout && std::chrono::steady_clock::now() - began > timeout) {
        C10_THROW_ERROR(DistBackendError, "zeroband: the wait timed out; the call goes on");
      }
      const pybind11::gil_scoped_acquire gil;
      if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
    }
    return Work::wait(kNoTimeout);
  }
  std::vector<at::Tensor> result() override { return tensors_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    const std::scoped_lock lock(mutex_);
    future_taken_ = true;
    return future_;
  }

  std::vector<std::string> contributors() {
    const std::scoped_lock lock(mutex_);
    TORCH_CHECK(concluded_, "zeroband: contributors are known once the call has completed");
    return contributors_;
  }

  // True if the future may have callbacks, and is left for complete_future().
  bool conclude(const CallOutcome& outcome) {
    try {
      if (!outcome.error.empty()) C10_THROW_ERROR(DistBackendError, "zeroband: " + outcome.error);
      if (!tensors_.empty() && !staged_.is_same(tensors_[0])) tensors_[0].detach().copy_(staged_);
    } catch (const std::exception&) {
      error_ = std::current_exception();
    }
    bool taken = false;
    {
      const std::scoped_lock lock(mutex_);
      for (const IslandRanks& each : outcome.islands) contributors_.push_back(each.name);
      concluded_ = true;
      taken = future_taken_;
      if (!taken) complete_future();
    }
    finish(error_);
    return taken;
  }

  void complete_future() {
    // Callbacks run on the device that is current here, and a new thread's is device 0.
    c10::OptionalDeviceGuard guard;
    try {
      if (!future_->devices().empty()) guard.reset_device(future_->devices().front());
      error_ ? future_->setError(error_) : future_->markCompleted(tensors_);
    } catch (const std::exception&) {
      future_->setErrorIfNeeded(std::current_exception());
    }
  }

 private:
  static constexpr std::chrono::milliseconds kSignalPeriod{50};

  // A future that knows its GPU orders the streams of callbacks and of those who wait for them.
  static std::vector<c10::Device> devices_of(const std::vector<at::Tensor>& tensors) {
    if (tensors.empty() || !tensors[0].is_cuda()) return {};
    return {tensors[0].device()};
  }

  bool done_within(std::chrono::milliseconds period) {
    std::unique_lock lock(mutex_);
    return cv_.wait_for(lock, period, [this] { return completed_; });
  }

  std::vector<at::Tensor> tensors_;
  at::Tensor staged_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
  std::vector<std::string> contributors_;
  std::exception_ptr error_;
  bool concluded_ = false;
  bool future_taken_ = false;
};

}  // namespace zeroband
