#include "costep/rpc/autograd/contexts.h"

#include "costep/rpc/autograd/context.h"
#include "costep/rpc/autograd/receive.h"
#include "costep/rpc/core/core.h"

namespace costep::rpc::detail {

// A graph may hold Python objects, so it never dies on the transport's thread.
Contexts::Pointer Contexts::make(uint64_t id) {
  return {new Context(core_, id), [](Context* context) {
            const auto core = context->core().shared_from_this();
            core->dispose(std::shared_ptr<Context>(context));
          }};
}

Contexts::Pointer Contexts::open() {
  core_.check_running();
  Pointer context = make(core_.new_id());
  const std::lock_guard lock(mutex_);
  table_.emplace(context->id(), Entry{context, core_.rank()});
  return context;
}

void Contexts::forget(uint64_t id) {
  decltype(table_)::node_type entry;  // Dies after the lock.
  const std::lock_guard lock(mutex_);
  entry = table_.extract(id);
}

Contexts::Pointer Contexts::find(uint64_t id) const {
  const std::lock_guard lock(mutex_);
  const auto found = table_.find(id);
  return found != table_.end() ? found->second.context : nullptr;
}

Contexts::Pointer Contexts::get(uint64_t id) const {
  Pointer context = find(id);
  if (!context) {
    refuse("there is no autograd context with id ", static_cast<int64_t>(id),
           " on ", core_.label(core_.rank()),
           ": it has been released, or has never been here");
  }
  return context;
}

void Contexts::on_send(const Pointer& context, int peer, Packet& packet) {
  if (!context || &context->core() != &core_) {
    return;
  }
  wire::Header& header = packet.header;
  header.context = context->id();
  if (header.kind == wire::Kind::kRequest) {
    context->add_callee(peer);
  }
  if (header.grad_enabled) {
    header.first_send = context->add_sends(packet.tensors);
  }
}

Contexts::Pointer Contexts::on_receive(int peer, Packet& packet) {
  const wire::Header& header = packet.header;
  if (uint64_t send = header.first_send; send != 0) {
    for (const at::Tensor& tensor : packet.tensors) {
      if (tensor.requires_grad()) {
        Receive::attach(tensor, {header.context, peer, send++});
      }
    }
  }
  if (header.context == 0 || header.kind != wire::Kind::kRequest) {
    return nullptr;
  }
  const int creator = maker_of(header.context);
  const std::lock_guard lock(mutex_);
  if (const auto found = table_.find(header.context); found != table_.end()) {
    return found->second.context;
  }
  Pointer context = make(header.context);
  // What is known to be closed serves this one call, and is not listed.
  if (creator != core_.rank() && !dead_.contains(creator)) {
    table_.emplace(header.context, Entry{context, peer});
  }
  return context;
}

void Contexts::on_packet(int peer, const Packet& packet) {
  const uint64_t id = packet.header.id;
  if (packet.header.kind == wire::Kind::kCloseContext) {
    // The creator's entry is the user's to close.
    if (maker_of(id) != core_.rank()) {
      forget(id);
    }
  } else if (const Pointer context = find(id)) {
    context->add_callee(peer);
  } else {
    core_.signal(peer, wire::Kind::kCloseContext, id);
  }
}

void Contexts::on_death(int peer) {
  std::vector<Pointer> dropped;  // Dies after the lock.
  const std::lock_guard lock(mutex_);
  dead_.insert(peer);
  std::erase_if(table_, [&](const auto& item) {
    const auto& [id, entry] = item;
    if (maker_of(id) == peer) {
      dropped.push_back(entry.context);
      return true;
    }
    if (entry.caller == peer) {
      core_.signal(maker_of(id), wire::Kind::kWatchContext, id);
    }
    return false;
  });
}

void Contexts::stop() {
  decltype(table_) dropped;  // Dies after the lock.
  const std::lock_guard lock(mutex_);
  dropped.swap(table_);
}

}  // namespace costep::rpc::detail
