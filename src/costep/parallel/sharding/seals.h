#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace costep::detail {

/// Hides gradients that are not the average. A *seal* takes the place of a
/// `.grad`: a tensor of the same shape whose memory throws on any access. An
/// undefined `.grad` would not do, since clip_grad_norm_ silently skips those.
class Seals {
 public:
  explicit Seals(std::vector<at::Tensor> params)
      : params_(std::move(params)), entries_(params_.size()) {}
  Seals(const Seals&) = delete;
  Seals& operator=(const Seals&) = delete;
  ~Seals() { unseal(); }

  /// Hides every `.grad`, even an undefined one, since a peer's may not be.
  void seal();

  /// Brings back each gradient whose seal is still in place.
  void unseal();

  /// Unseals, and takes note of the gradients, which the user may hold.
  void begin_pass();

  /// Whether the user has put something other than nothing in a seal's place,
  /// or has written behind it, to a gradient that is older than the pass.
  bool is_replaced(std::size_t i) const;

 private:
  struct Entry {
    at::Tensor seal;
    at::Tensor hidden;
    std::optional<c10::VariableVersion> older;  ///< counts the writes to that
    std::uint32_t writes = 0;                   ///< when it was sealed
  };

  bool is_sealed(std::size_t i) const;

  std::vector<at::Tensor> params_;
  std::vector<Entry> entries_;
  bool sealed_ = false;
};

}  // namespace costep::detail
