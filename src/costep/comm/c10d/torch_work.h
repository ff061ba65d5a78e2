#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include "costep/base/streams.h"
#include "costep/comm/work.h"
#include "costep/error.h"

namespace costep::detail {

/// A Work as c10d knows it.
class TorchWork final : public c10d::Work {
 public:
  TorchWork(int rank, c10d::OpType type, costep::Work work,
            std::vector<at::Tensor> results)
      : c10d::Work(rank, type),
        work_(std::move(work)),
        results_(std::move(results)) {}

  bool isCompleted() override { return work_.done(); }
  bool isSuccess() const override { return !exception(); }
  int sourceRank() const override { return work_.source(); }
  std::vector<at::Tensor> result() override { return results_; }

  std::exception_ptr exception() const override {
    try {
      work_.wait_for({});
      return nullptr;
    } catch (...) {
      return std::current_exception();
    }
  }

  bool wait(std::chrono::milliseconds timeout) override {
    if (timeout == kNoTimeout) {
      work_.wait();
    } else if (!work_.wait_for(timeout)) {
      throw CommError(c10::str(c10d::opTypeToString(opType_), " on rank ",
                               rank_, " is still running after ",
                               timeout.count(), " ms"));
    }
    synchronize();
    return true;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    std::unique_lock lock(mutex_);
    if (future_) {
      return future_;
    }
    // A future that knows its GPU orders the streams of waiters and callbacks.
    std::vector<c10::Device> devices;
    for (const at::Tensor& result : results_) {
      if (is_gpu(result.device())) {
        devices.push_back(result.device());
      }
    }
    future_ = c10::make_intrusive<c10::ivalue::Future>(
        c10::ListType::ofTensors(), std::move(devices));
    lock.unlock();
    work_.then([future = future_,
                results = results_](const std::exception_ptr& error) {
      if (error) {
        future->setError(error);
      } else {
        future->markCompleted(results);
      }
    });
    return future_;
  }

 private:
  costep::Work work_;
  std::vector<at::Tensor> results_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

}  // namespace costep::detail
