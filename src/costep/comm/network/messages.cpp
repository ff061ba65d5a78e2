// Gloo aborts the process if a message is longer than its receive. So what
// travels under the user's tag is an *envelope* of bounded length: a label that
// describes the tensor, and then its bytes if they fit. Otherwise they follow
// as a *body*, under a tag that the label names. The receiver asks for the body
// only once it has checked the label.

#include "costep/comm/network/messages.h"

#include <cstring>
#include <mutex>
#include <set>
#include <thread>

#include "costep/comm/network/c10d_backend.h"
#include "costep/comm/operands.h"

namespace costep::detail {
namespace {

/// Beyond this, to copy the bytes twice takes about as long as a round trip.
constexpr std::int64_t kMostEnclosed = 256 << 10;

struct Label {
  std::int64_t bytes = 0;
  std::int32_t body_tag = 0;  ///< zero if the bytes are enclosed
  c10::ScalarType dtype = at::kByte;
};

constexpr std::int64_t kLabelBytes = sizeof(Label);

/// A tag that no other unsent body of this process has, since several groups
/// may wrap one c10d group.
class BodyTag {
 public:
  BodyTag() {
    const std::lock_guard lock(taken().mutex);
    for (const int tag : taken().tags) {
      if (tag == std::numeric_limits<int>::max()) {
        throw CommError("too many long messages are waiting to be received");
      }
      value_ += tag == value_ ? 1 : 0;
    }
    taken().tags.insert(value_);
  }
  BodyTag(const BodyTag&) = delete;
  BodyTag& operator=(const BodyTag&) = delete;
  ~BodyTag() {
    const std::lock_guard lock(taken().mutex);
    taken().tags.erase(value_);
  }

  int value() const { return value_; }

 private:
  struct Taken {
    std::mutex mutex;
    std::set<int> tags;
  };

  static Taken& taken() {
    static auto* const all = new Taken;  // threads may outlive main()
    return *all;
  }

  int value_ = kFirstBodyTag;
};

/// One transfer. Gloo's have no future, and end only inside a blocking wait.
class Delivery {
 public:
  /// Posts it, on the caller's thread so that messages keep their order.
  Delivery(c10::intrusive_ptr<c10d::ProcessGroup> group, std::int64_t room,
           const Transfer& transfer)
      : group_(std::move(group)) {
    if (transfer.sending) {
      send(transfer, transfer.piece.bytes <= room);
      return;
    }
    envelope_ = {scratch(kLabelBytes + room)};
    works_ = {transfer.peer < 0
                  ? group_->recvAnysource(envelope_, transfer.tag)
                  : group_->recv(envelope_, transfer.peer, transfer.tag)};
  }

  /// Waits for the end, and sets the peer of a receive from any rank.
  void finish(Transfer& transfer) {
    for (const auto& work : works_) {
      work->wait(c10d_timeout(transfer.timeout));
    }
    if (!transfer.sending) {
      transfer.peer =
          transfer.peer < 0 ? works_[0]->sourceRank() : transfer.peer;
      open(transfer);
    }
  }

 private:
  void send(const Transfer& transfer, bool encloses) {
    const Piece& data = transfer.piece;
    const Label label{data.bytes, encloses ? 0 : body_tag_.emplace().value(),
                      transfer.dtype};
    envelope_ = {scratch(kLabelBytes + (encloses ? data.bytes : 0))};
    const Piece envelope = piece_of(envelope_[0]);
    std::memcpy(envelope.data, &label, kLabelBytes);
    copy_into(envelope.window(kLabelBytes, data.bytes), data.data);
    works_ = {group_->send(envelope_, transfer.peer, transfer.tag)};
    if (!encloses) {
      std::vector body{tensor_of(data)};
      works_.push_back(group_->send(body, transfer.peer, label.body_tag));
    }
  }

  void open(const Transfer& transfer) const {
    const std::byte* envelope = piece_of(envelope_[0]).data;
    Label label;
    std::memcpy(&label, envelope, kLabelBytes);
    if (label.bytes != transfer.piece.bytes || label.dtype != transfer.dtype) {
      throw CommError(transfer.mismatch(transfer.peer, group_->getRank(),
                                        label.bytes, label.dtype));
    }
    if (label.body_tag == 0) {
      copy_into(transfer.piece, envelope + kLabelBytes);
      return;
    }
    std::vector body{tensor_of(transfer.piece)};
    group_->recv(body, transfer.peer, label.body_tag)
        ->wait(c10d_timeout(transfer.timeout));
  }

  c10::intrusive_ptr<c10d::ProcessGroup> group_;
  std::vector<at::Tensor> envelope_;
  std::optional<BodyTag> body_tag_;
  std::vector<c10::intrusive_ptr<c10d::Work>> works_;
};

/// What `action` throws, as a CommError, or null.
std::exception_ptr failure_in(const Transfer& transfer, const auto& action) {
  try {
    action();
    return nullptr;
  } catch (const CommError&) {
    return std::current_exception();
  } catch (const std::exception& error) {
    return std::make_exception_ptr(CommError(
        c10::str("in ", transfer.describe(), ", ", failure_of(error).what())));
  }
}

}  // namespace

void start_message(const c10::intrusive_ptr<c10d::ProcessGroup>& group,
                   bool is_gloo, Transfer transfer) {
  std::unique_ptr<Delivery> delivery;
  if (const auto failure = failure_in(transfer, [&] {
        delivery = std::make_unique<Delivery>(
            group, is_gloo ? kMostEnclosed : 0, transfer);
      })) {
    transfer.done(failure, -1);
    return;
  }
  std::thread([delivery = std::move(delivery),
               transfer = std::move(transfer)]() mutable {
    const auto failure =
        failure_in(transfer, [&] { delivery->finish(transfer); });
    delivery.reset();
    transfer.done(failure, transfer.peer);
  }).detach();
}

}  // namespace costep::detail
