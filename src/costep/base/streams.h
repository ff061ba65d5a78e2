#pragma once

// Order between a GPU's streams. All of it goes through c10's interfaces for
// any device, so it needs no CUDA header.

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/FunctionRef.h>

#include <memory>
#include <mutex>
#include <unordered_map>

namespace costep::detail {

bool is_gpu(c10::Device device);

/// The calling thread's device of this type, and its stream on a device.
c10::Device current_device(c10::DeviceType type);
c10::Stream current_stream(c10::Device device);

/// Keeps the allocator from reusing the memory of `tensor` before `stream` has
/// done what it was given while the tensor lived.
void record_use(const at::Tensor& tensor, c10::Stream stream);

/// Host memory that a GPU can copy to and from while the host goes on.
at::Tensor empty_pinned(at::IntArrayRef sizes, at::ScalarType dtype);

/// The end of what a stream has been given so far.
class Mark {
 public:
  explicit Mark(c10::Stream stream);

  /// Makes the calling thread's stream wait for the mark. The host does not.
  void join() const;

 private:
  c10::Stream stream_;
  c10::Event event_;
};

/// The streams on which one group's jobs run, one for each GPU.
class SideStreams {
 public:
  c10::Stream on(c10::Device device);

  /// Marks the end of a job.
  std::shared_ptr<const Mark> mark(c10::Device device);

  /// Puts the calling thread's stream behind the jobs that have ended.
  void join(c10::Device device);

 private:
  struct Side {
    c10::Stream stream;
    std::shared_ptr<const Mark> last;
  };

  std::mutex mutex_;
  std::unordered_map<c10::Device, Side> sides_;
};

/// Takes a job from the stream of its caller to a side stream.
class Detour {
 public:
  /// Made by the caller. Refuses tensors on more than one GPU.
  Detour(SideStreams& sides, at::TensorList tensors);

  bool uses_gpu() const { return !tensors_.empty(); }

  /// Runs `job` on the side stream, where `guard` leaves the thread. Returns
  /// the job's end there, or null if it uses no GPU.
  std::shared_ptr<const Mark> run(c10::OptionalStreamGuard& guard,
                                  c10::function_ref<void()> job);

  /// Whether the calling thread runs a job that was given no tensor on a GPU.
  /// Nothing orders such a job with its caller's stream, so it must use none.
  static bool is_adrift();

 private:
  SideStreams* sides_;
  std::vector<at::Tensor> tensors_;
  std::optional<c10::Stream> origin_;
  std::shared_ptr<const Mark> start_;
};

}  // namespace costep::detail
