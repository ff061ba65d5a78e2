// Compares the ranks' calls between hosts. Gloo cannot be given calls that
// differ: it would sum floats with integers, or abort the process. So in each
// call every rank sends all others a Notice, and the data moves in one of three
// ways:
//
//   carried    Every input is small, and is in the notices. Each rank computes
//              its own result from them.
//   foreseen   The call is the one that the Forecast expects. Its data starts
//              beside the notices. That is safe, because all ranks expect the
//              same call: a rank that makes another holds its data back.
//   otherwise  The data follows the notices, at the cost of a round trip.
//
// No call returns before all notices have been compared.

#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>

#include <numeric>

#include "costep/comm/network/forecast.h"
#include "costep/comm/network/notice.h"
#include "costep/comm/network/notice_exchange.h"

namespace costep::detail {
namespace {

using Notices = std::vector<Notice>;

struct Disagreement : CommError {
  using CommError::CommError;
};

void compare(const Notices& notices, int size, bool pairwise) {
  std::vector<Statement> statements;
  for (const Notice& notice : notices) {
    statements.push_back(
        {notice.head.rank, notice.head.signature, notice.sizes});
  }
  if (std::ssize(statements) != size) {
    throw CommError("the c10d group has not gathered a call from every rank");
  }
  try {
    check_agreement(statements, pairwise);
  } catch (const CommError& error) {
    throw Disagreement(error.what());
  }
}

/// Stands for a call on which the ranks agree.
std::uint64_t digest_of(const Notices& notices, bool pairwise) {
  const Signature& call = notices[0].head.signature;
  std::uint64_t digest =
      c10::get_hash(call.op, call.dtype, call.reduce, call.root, call.layout);
  for (const Notice& notice :
       std::span(notices).first(pairwise ? notices.size() : 1)) {
    digest = c10::get_hash(digest, c10::IntArrayRef(notice.sizes));
  }
  return digest;
}

/// Where the `index`th of a rank's inputs lies in its notice.
const std::byte* input_of(const Notice& notice, int index = 0) {
  return reinterpret_cast<const std::byte*>(notice.data.data()) +
         std::reduce(notice.sizes.begin(), notice.sizes.begin() + index);
}

class CheckedBackend final : public Backend {
 public:
  CheckedBackend(std::unique_ptr<Backend> inner, Routes routes)
      : inner_(std::move(inner)), routes_(std::move(routes)) {}

  std::string_view name() const override { return inner_->name(); }

  void barrier(Call& call) override {
    run(call, {}, [] {}, [](const Notices&) {});
  }

  void broadcast(Call& call, const Piece& data, int root) override {
    run(
        call,
        {.sizes = {data.bytes},
         .inputs = {&data, routes_.rank == root ? 1U : 0U}},
        [&] { inner_->broadcast(call, data, root); },
        [&](const Notices& all) {
          if (routes_.rank != root) {
            copy_into(data, input_of(all[root]));
          }
        });
  }

  void all_reduce(Call& call, const Piece& data) override {
    run(
        call, {.sizes = {data.bytes}, .inputs = {&data, 1}},
        [&] { inner_->all_reduce(call, data); },
        [&](const Notices& all) { reduce(call, data, all, 0); });
  }

  void all_reduce_fed(Call& call, const Feed& feed) override {
    std::int64_t bytes = 0;
    for (const Feed::Item& item : feed.items) {
      bytes += item.data.bytes;
    }
    run(
        call, {.sizes = {bytes}, .is_ready = false},
        [&] { inner_->all_reduce_fed(call, feed); }, [](const Notices&) {});
  }

  void all_gather(Call& call, Pieces outputs, const Piece& input) override {
    run(
        call, {.sizes = sizes_of(outputs), .inputs = {&input, 1}},
        [&] { inner_->all_gather(call, outputs, input); },
        [&](const Notices& all) { copy(outputs, all, 0); });
  }

  void reduce_scatter(Call& call, const Piece& output, Pieces inputs) override {
    run(
        call, {.sizes = sizes_of(inputs), .inputs = inputs},
        [&] { inner_->reduce_scatter(call, output, inputs); },
        [&](const Notices& all) { reduce(call, output, all, routes_.rank); });
  }

  void all_to_all(Call& call, Pieces outputs, Pieces inputs) override {
    run(
        call,
        {.sizes = sizes_of(inputs, outputs),
         .inputs = inputs,
         .pairwise = true},
        [&] { inner_->all_to_all(call, outputs, inputs); },
        [&](const Notices& all) { copy(outputs, all, routes_.rank); });
  }

  /// Ranks on different hosts share no memory.
  Allocation allocate(Call& call, std::int64_t bytes) override {
    run(call, {.sizes = {bytes}}, [] {}, [](const Notices&) {});
    return {};
  }

  void start(Transfer transfer, Completion& completion) override {
    inner_->start(std::move(transfer), completion);
  }
  void check_alive(std::span<const int> ranks) override {
    inner_->check_alive(ranks);
  }
  void leave() override { inner_->leave(); }
  void abort(const std::string& reason) noexcept override {
    inner_->abort(reason);
  }

 private:
  /// This rank's part of a call.
  struct Part {
    Sizes sizes;
    Pieces inputs;
    bool pairwise = false;
    bool is_ready = true;  ///< or else its inputs cannot be carried
  };

  using Move = c10::function_ref<void()>;

  /// Ends with `move`, which has the inner back end do the call, or with
  /// `deliver`, which takes the results from the notices.
  void run(Call& call, const Part& part, Move move,
           c10::function_ref<void(const Notices&)> deliver) {
    if (call.agreed) {
      move();
      return;
    }
    Notice::Head head{.signature = call.signature, .rank = routes_.rank};
    head.foreseen = routes_.hosts.size() > 1 &&
                    forecast_.expects(call.signature, part.sizes);
    head.carries = !head.foreseen && part.is_ready && !call.signature.direct &&
                   total_bytes(part.inputs) <= Notice::kMostData;
    NoticeExchange exchange(
        routes_, call,
        Notice::encode(head, part.sizes,
                       head.carries ? part.inputs : Pieces()));
    // The ranks of a host start together, as they share memory.
    const bool early =
        head.foreseen && std::ranges::all_of(Notice::decode(exchange.nearby()),
                                             [](const Notice& notice) {
                                               return notice.head.foreseen;
                                             });
    std::string all;
    const auto hear_all = [&] {
      if (all.empty()) {
        all = exchange.await();
        compare(Notice::decode(all), call.group_size, part.pairwise);
      }
    };
    try {
      if (early) {
        move_early(call, move, [&] {
          if (exchange.has_arrived()) {
            hear_all();
          }
          exchange.check_neighbours();
        });
      }
      if (exchange.is_first_to_know()) {
        hear_all();
      }
    } catch (const Disagreement& error) {
      exchange.conclude(error.what());
      throw;
    }
    exchange.share(all);
    call.waited += exchange.waited();

    const Notices notices = Notice::decode(all);
    if (std::ranges::all_of(notices, [](const Notice& notice) {
          return notice.head.carries;
        })) {
      deliver(notices);
      return;
    }
    forecast_.record(digest_of(notices, part.pairwise), head.signature,
                     part.sizes);
    if (!early) {
      move();
    }
  }

  /// Runs `move`, which would wait in vain for a rank that holds its data back,
  /// until `check` throws.
  static void move_early(Call& call, Move move,
                         c10::function_ref<void()> check) {
    const Interrupt* outer = call.interrupt;
    const Interrupt watch = [&] {
      check();
      if (*outer) {
        (*outer)();
      }
    };
    call.interrupt = &watch;
    const auto restore = c10::make_scope_exit([&] { call.interrupt = outer; });
    try {
      move();
    } catch (const CommError&) {
      check();  // it may know why a peer has closed its connections
      throw;
    }
  }

  static void copy(Pieces outputs, const Notices& all, int index) {
    for (const Notice& notice : all) {
      copy_into(outputs[notice.head.rank], input_of(notice, index));
    }
  }

  void reduce(const Call& call, const Piece& output, const Notices& all,
              int index) const {
    std::vector<std::intptr_t> sources;
    for (const Notice& notice : all) {
      sources.push_back(
          reinterpret_cast<std::intptr_t>(input_of(notice, index)));
    }
    kernels::reduce(isa_, call.reduction(), call.signature.dtype, sources,
                    std::array{reinterpret_cast<std::intptr_t>(output.data)},
                    output.bytes / call.item_bytes());
  }

  std::unique_ptr<Backend> inner_;
  const Routes routes_;
  Forecast forecast_;
  const kernels::Isa isa_ = kernels::choose_isa();
};

}  // namespace

std::unique_ptr<Backend> make_checked(std::unique_ptr<Backend> inner,
                                      Routes routes) {
  return std::make_unique<CheckedBackend>(std::move(inner), std::move(routes));
}

}  // namespace costep::detail
