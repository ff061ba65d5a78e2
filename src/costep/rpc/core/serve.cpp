#include "costep/rpc/core/serve.h"

#include "costep/rpc/core/builtins.h"
#include "costep/rpc/core/core.h"
#include "costep/rpc/core/scope.h"

namespace costep::rpc::detail {

/// A request on its way through the callee.
class Reply final : public Responder {
 public:
  Reply(Core& core, int peer, const wire::Header& request,
        std::string_view function, std::shared_ptr<Context> context)
      : core_(core.shared_from_this()),
        peer_(peer),
        request_(request),
        function_(function),
        context_(std::move(context)),
        result_(request.creates != 0
                    ? core.references().fulfil(peer, request.creates)
                    : nullptr) {}
  Reply(const Reply&) = delete;
  Reply& operator=(const Reply&) = delete;

  // NOLINTNEXTLINE(bugprone-exception-escape): a failure always can be sent
  ~Reply() override {
    if (!answered_) {
      fail(std::make_exception_ptr(UsageError(
          "the function's future was dropped before it had a result")));
    }
  }

  /// Calls the function, on a thread of the pool.
  static void run(const std::shared_ptr<Reply>& self, const Message& arguments,
                  const std::string& fault);

  bool keeps_result() const override { return result_ != nullptr; }
  void succeed(std::shared_ptr<Value> result) override;
  void send(Message result) override;
  void fail(const std::exception_ptr& error) override;

 private:
  void transmit(wire::Kind kind, Message message);

  const std::shared_ptr<Core> core_;
  const int peer_;
  const wire::Header request_;
  const std::string function_;
  const std::shared_ptr<Context> context_;
  std::shared_ptr<Reference> result_;
  std::atomic<bool> answered_ = false;
};

void Reply::run(const std::shared_ptr<Reply>& self, const Message& arguments,
                const std::string& fault) {
  Core& core = *self->core_;
  const wire::Header& request = self->request_;
  if (self->result_) {
    self->result_->started_ = true;
  }
  try {
    if (request.credit != 0) {
      core.send(self->peer_,
                {{.kind = wire::Kind::kCredit,
                  .id = lane_of(self->function_, request.depth).key(),
                  .credit = request.credit}});
    }
    core.check_running();
    if (!fault.empty()) {
      throw CommError("cannot receive a call's arguments: " + fault);
    }
    const EnterScope entered({.depth = static_cast<uint8_t>(request.depth + 1),
                              .grad_enabled = request.grad_enabled,
                              .context = self->context_});
    // A user's function in a context is a forward pass, as far as anyone knows.
    std::optional<WeightsLock::Reading> reading;
    if (self->context_ && !is_builtin(self->function_)) {
      reading.emplace(core.weights().lock(), request.context);
    }
    Unpacker in(arguments);
    core.functions().find(in.text())(core.agent(), in, self);
  } catch (...) {
    self->fail(std::current_exception());
  }
}

void Reply::succeed(std::shared_ptr<Value> result) {
  if (!result_) {
    Message message;
    Packer out(message);
    result->pack(out, /*for_python=*/false);
    send(std::move(message));
  } else if (!answered_.exchange(true)) {
    result_->value_ = std::move(result);
    result_->ready_->succeed({});
    transmit(wire::Kind::kReply, {});
  }
}

void Reply::send(Message result) {
  if (!answered_.exchange(true)) {
    try {
      transmit(wire::Kind::kReply, std::move(result));
    } catch (...) {
      answered_ = false;
      fail(std::current_exception());
    }
  }
}

void Reply::fail(const std::exception_ptr& error) {
  if (answered_.exchange(true)) {
    return;
  }
  Failure failure = core_->describe(error);
  if (failure.worker.empty()) {
    failure.worker = core_->workers()[core_->rank()].name;
    if (failure.traceback.empty() && function_ != kPython) {
      failure.traceback = "in " + function_;
    }
  }
  if (result_) {
    result_->ready_->fail(std::make_exception_ptr(RemoteError(failure)));
  }
  transmit(wire::Kind::kFailure,
           pack_all(failure.type, failure.message, failure.traceback,
                    failure.worker, failure.pickle));
}

void Reply::transmit(wire::Kind kind, Message message) {
  Packet packet{
      {.kind = kind, .grad_enabled = request_.grad_enabled, .id = request_.id},
      std::move(message.body),
      std::move(message.tensors),
      core_->references().lend(peer_, message.references, nullptr)};
  try {
    core_->contexts().on_send(context_, peer_, packet);
    core_->send(peer_, packet);
  } catch (...) {
    core_->references().retract(peer_, packet.references);
    throw;
  }
}

void serve(Core& core, int peer, Packet request) {
  auto context = core.contexts().on_receive(peer, request);
  Message arguments{std::move(request.body), std::move(request.tensors),
                    core.references().accept(peer, request.references)};
  const std::string_view function = Unpacker(arguments).text();
  const Lane lane = lane_of(function, request.header.depth);
  auto reply = std::make_shared<Reply>(core, peer, request.header, function,
                                       std::move(context));
  core.pool().post(lane,
                   [reply = std::move(reply), arguments = std::move(arguments),
                    fault = std::move(request.fault)] {
                     Reply::run(reply, arguments, fault);
                   });
}

}  // namespace costep::rpc::detail
