// A save whose last stage runs on a thread of its own. The caller copies the
// tensors into buffers. The thread merges, writes and commits, and talks to the
// other ranks on a second *channel*, so that training can keep using the group.
//
// A Saver keeps the buffers and the channel for the next save, which first
// waits for this one. Each calling thread has its own: threads can be ranks.

#include <iostream>

#include "costep/base/owned_thread.h"
#include "costep/checkpoint/save.h"
#include "costep/comm/completion.h"

namespace costep::checkpoint {
namespace detail {

struct BackgroundSave {
  explicit BackgroundSave(Interrupt interrupt) : ended(std::move(interrupt)) {}

  void end(std::exception_ptr failure) {
    error = std::move(failure);
    ended.finish(nullptr);
  }

  /// The error, unless somebody has had it before.
  std::exception_ptr report() {
    return is_reported.exchange(true) ? nullptr : error;
  }

  costep::detail::Completion ended;
  std::exception_ptr error;
  std::atomic<bool> is_reported = false;
};

namespace {

struct Saver {
  Saver() = default;
  Saver(const Saver&) = delete;
  Saver& operator=(const Saver&) = delete;

  ~Saver() {
    thread.join();
    if (const auto error = last ? last->report() : nullptr) {
      std::cerr << "costep: async_save has failed: "
                << costep::detail::message_of(error) << '\n';
    }
  }

  costep::detail::Birthplace birthplace;
  std::vector<at::Tensor> buffers;
  Communicator channel;
  std::shared_ptr<BackgroundSave> last;
  costep::detail::OwnedThread thread;
};

/// In a forked child, the parent's is left untouched.
struct SaverDeleter {
  void operator()(const Saver* saver) const {
    if (saver->birthplace.is_here()) {
      delete saver;
    }
  }
};

thread_local std::unique_ptr<Saver, SaverDeleter> own_saver;

/// What `work` throws, worded as save() would.
std::exception_ptr error_of(const std::filesystem::path& directory,
                            const auto& work) {
  try {
    wrapping_errors("cannot save to ", directory,
                    [&] { naming("cannot save to ", directory, work); });
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

}  // namespace

void await_background_save(bool reports) {
  if (own_saver && !own_saver->birthplace.is_here()) {
    own_saver.reset();
  }
  if (!own_saver || !own_saver->last) {
    return;
  }
  BackgroundSave& last = *own_saver->last;
  last.ended.wait({});
  if (const auto error = reports ? last.report() : nullptr) {
    const std::string message = "the async_save before this one has failed: " +
                                costep::detail::message_of(error);
    try {
      std::rethrow_exception(error);
    } catch (const CommError&) {
      throw CommError(message);
    } catch (const std::exception&) {
      fail(message);
    }
  }
}

void peek(const SaveFuture& future) {
  future.save_->ended.wait({});
  if (future.save_->error) {
    std::rethrow_exception(future.save_->error);
  }
}

void end_background_saves() { own_saver.reset(); }

SaveFuture async_save(const std::function<State()>& make_state,
                      const std::filesystem::path& directory,
                      const Communicator& comm) {
  const auto outcome = std::make_shared<BackgroundSave>(comm.interrupt());
  auto save = naming("cannot save to ", directory, [&] {
    return std::make_unique<Save>(make_state, directory, comm);
  });
  if (!own_saver) {
    own_saver.reset(new Saver);
  }
  Saver& saver = *own_saver;
  saver.thread.join();
  saver.thread = {};
  // The channel may be what has failed.
  saver.channel = comm.apart(saver.last && saver.last->error ? Communicator()
                                                             : saver.channel);
  try {
    naming("cannot save to ", directory, [&] { save->open(comm); });
  } catch (const CheckpointError&) {
    outcome->end(std::current_exception());  // as any fault of the disk does
    return SaveFuture(saver.last = outcome);
  }
  naming("cannot save to ", directory,
         [&] { save->capture(comm, &saver.buffers); });
  saver.thread.start([save = std::move(save), outcome, directory,
                      channel = saver.channel]() mutable {
    const costep::detail::Meter::Hold in_background;
    std::exception_ptr error =
        error_of(directory, [&] { save->finish(channel); });
    save.reset();
    outcome->end(std::move(error));
  });
  return SaveFuture(saver.last = outcome);
}

}  // namespace detail

bool SaveFuture::done() const { return save_->ended.done(); }

void SaveFuture::result() const {
  save_->ended.wait({});
  save_->is_reported = true;
  detail::peek(*this);
}

SaveFuture async_save(const State& state,
                      const std::filesystem::path& directory,
                      const Group& group) {
  return detail::wrapping_errors("cannot save to ", directory, [&] {
    return detail::async_save([&] { return state; }, directory,
                              detail::Communicator(group));
  });
}

SaveFuture async_save(const State& state,
                      const std::filesystem::path& directory) {
  return detail::wrapping_errors("cannot save to ", directory, [&] {
    return detail::async_save([&] { return state; }, directory,
                              detail::Communicator());
  });
}

}  // namespace costep::checkpoint
