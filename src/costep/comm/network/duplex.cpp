#include "costep/comm/network/duplex.h"

#include <thread>

#include "costep/comm/network/c10d_backend.h"

namespace costep::detail {

std::shared_ptr<Completion> swap_with_all(c10d::ProcessGroup& group,
                                          at::TensorList outputs,
                                          at::TensorList inputs, int tag,
                                          std::chrono::milliseconds timeout) {
  const int size = group.getSize();
  std::vector<c10::intrusive_ptr<c10d::Work>> transfers;
  for (const bool sending : {false, true}) {
    for (int distance = 1; distance < size; ++distance) {
      const int peer = (group.getRank() + distance) % size;
      std::vector<at::Tensor> one{sending ? inputs[peer] : outputs[peer]};
      if (one[0].numel() > 0) {
        transfers.push_back(sending ? group.send(one, peer, tag)
                                    : group.recv(one, peer, tag));
      }
    }
  }
  auto ended = std::make_shared<Completion>(nullptr);
  // Gloo's transfers end only inside a blocking wait.
  std::thread([transfers = std::move(transfers), timeout, ended]() mutable {
    std::exception_ptr failure;
    try {
      for (const auto& transfer : transfers) {
        transfer->wait(timeout);
      }
    } catch (const std::exception& error) {
      failure = std::make_exception_ptr(failure_of(error));
    }
    transfers.clear();
    ended->finish(failure);
  }).detach();
  return ended;
}

}  // namespace costep::detail
