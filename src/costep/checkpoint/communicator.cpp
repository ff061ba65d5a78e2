#include "costep/checkpoint/communicator.h"

#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <random>

#include "costep/checkpoint/error.h"

namespace costep::checkpoint::detail {
namespace {

/// How one rank's work ended.
enum Ending : std::int64_t { kDone, kMisused, kFailed };

at::Tensor text_view(std::string& text) {
  return at::from_blob(text.data(), {std::ssize(text)}, at::kByte);
}

std::vector<std::int64_t> share_number(const Group& group,
                                       std::int64_t own) try {
  std::vector<std::int64_t> numbers(group.size());
  group.all_gather_single(
      at::from_blob(numbers.data(), {group.size()}, at::kLong),
      at::from_blob(&own, {1}, at::kLong));
  return numbers;
} catch (const CommError& error) {
  throw CommError(
      c10::str("in a checkpoint's save or load, which every rank of the group "
               "must call: ",
               error.what()));
}

}  // namespace

// Asking for the size refuses a group that this rank is not in.
Communicator::Communicator(const Group& group, Interrupt interrupt)
    : group_(group.size() > 1 ? group : Group()),
      interrupt_(std::move(interrupt)) {}

costep::detail::Deadline Communicator::deadline() const {
  const std::chrono::milliseconds timeout =
      size() > 1 ? group_.timeout() : GroupOptions().timeout;
  return {timeout - timeout / 2, interrupt_};
}

Communicator Communicator::apart(const Communicator& earlier) const {
  if (size() == 1) {
    return Communicator();
  }
  const bool has_same = broadcast(earlier.name_) == earlier.name_;
  if (!any(!has_same || earlier.rank() != rank() || earlier.size() != size())) {
    earlier.group_.set_timeout(group_.timeout());
    return earlier;
  }
  Communicator channel(group_.duplicate());
  std::random_device random;
  channel.name_ = broadcast(c10::str(random(), "-", random()));
  return channel;
}

std::string Communicator::broadcast(std::string text, int root) const {
  if (size() > 1) {
    text.resize(share_number(group_, std::ssize(text))[root]);
    group_.broadcast(text_view(text), root);
  }
  return text;
}

std::vector<std::string> Communicator::gather(std::string text) const {
  if (size() == 1) {
    return {std::move(text)};
  }
  std::vector<std::string> texts;
  for (const std::int64_t length : share_number(group_, std::ssize(text))) {
    if (leads()) {
      texts.emplace_back(length, ' ');
    }
  }
  std::vector<at::Tensor> outputs(texts.size());
  std::ranges::transform(texts, outputs.begin(), text_view);
  group_.gather(outputs, text_view(text), 0);
  return texts;
}

bool Communicator::any(bool flag) const {
  return size() == 1 ? flag
                     : std::ranges::count(share_number(group_, flag), 1) > 0;
}

void Communicator::together(const std::function<void()>& work) const {
  if (size() == 1) {
    work();
    return;
  }
  std::exception_ptr error;
  Ending ending = kDone;
  try {
    work();
  } catch (const UsageError&) {
    error = std::current_exception();
    ending = kMisused;
  } catch (const std::exception&) {
    error = std::current_exception();
    ending = kFailed;
  }
  try {
    const std::vector<std::int64_t> endings = share_number(group_, ending);
    const auto first = std::ranges::find_if(
        endings, [](std::int64_t each) { return each != kDone; });
    if (first == endings.end()) {
      return;
    }
    const int culprit = static_cast<int>(first - endings.begin());
    const std::string message = c10::str(
        "on rank ", culprit, ": ",
        broadcast(error ? costep::detail::message_of(error) : "", culprit));
    if (*first == kMisused) {
      throw UsageError(message);
    }
    throw CheckpointError(message);
  } catch (const std::exception&) {
    if (!error) {
      throw;
    }
  }
  std::rethrow_exception(error);
}

}  // namespace costep::checkpoint::detail
