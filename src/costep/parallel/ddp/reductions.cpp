#include "costep/parallel/ddp/reductions.h"

#include "costep/comm/group_state.h"
#include "costep/comm/stream.h"

namespace costep {
namespace detail {
namespace {

void average(const at::Tensor& tensor, const Group& channel,
             Compression compression) {
  const at::ScalarType dtype = wire_dtype(tensor.scalar_type(), compression);
  if (dtype == tensor.scalar_type() || tensor.is_sparse()) {
    channel.all_reduce(tensor, ReduceOp::kAvg);
    return;
  }
  const at::Tensor wire = tensor.to(dtype);
  channel.all_reduce(wire, ReduceOp::kAvg);
  tensor.copy_(wire);
}

void weigh(const Bucket& bucket, double weight) {
  if (weight != 1) {
    bucket.gradients().detach().mul_(weight);
  }
}

class Averager final : public Destination {
 public:
  explicit Averager(Compression compression) : compression_(compression) {}

  void begin_pass(const Pass& pass) override {
    weight_ = pass.quorum ? pass.quorum->weight : 1;
  }

  void reduce(const Bucket& bucket, const Group& channel) override {
    average(bucket.data, channel, compression_);
    if (bucket.kind == Bucket::Kind::kSparse) {
      average(bucket.alone, channel, compression_);
    } else if (bucket.kind == Bucket::Kind::kInPlace) {
      const at::Tensor grad = bucket.alone.detach();
      average(grad.as_strided({grad.numel()}, {1}), channel, compression_);
    }
    weigh(bucket, weight_);
  }

  void finish(Bucket& bucket) override { bucket.deliver(); }

 private:
  Compression compression_;
  double weight_ = 1;
};

class Streamer final : public Destination {
 public:
  Streamer(Group channel, Compression compression)
      : channel_(std::move(channel)), compression_(compression) {}

  void adopt(const Buckets& buckets) override {
    wires_.clear();
    for (const auto& bucket : buckets) {
      const at::Tensor& data = bucket->data;
      wires_.push_back(data.to(wire_dtype(data.scalar_type(), compression_)));
    }
  }

  void begin_pass(const Pass& pass) override {
    weight_ = pass.quorum ? pass.quorum->weight : 1;
  }

  bool take(Bucket& bucket) override {
    if (bucket.index == 0) {
      stream_.emplace(channel_, wires_);
    }
    wires_[bucket.index].copy_(bucket.data);  // nothing, unless compressed
    stream_->release();
    return true;
  }

  /// The copies into `.grad` overlap with the buckets that are still under way.
  void receive(Bucket& bucket, bool wanted) override {
    stream_->await(bucket.index);
    bucket.data.copy_(wires_[bucket.index]);
    if (wanted && bucket.kind == Bucket::Kind::kCopied) {
      deliver(bucket);
    }
  }

  void reduce(const Bucket& bucket, const Group& channel) override {
    if (bucket.kind == Bucket::Kind::kSparse) {
      average(bucket.alone, channel, compression_);
    }
  }

  void finish(Bucket& bucket) override {
    if (bucket.kind == Bucket::Kind::kSparse) {
      deliver(bucket);
    }
  }

 private:
  void deliver(Bucket& bucket) const {
    weigh(bucket, weight_);
    bucket.deliver();
  }

  Group channel_;
  Compression compression_;
  double weight_ = 1;
  std::vector<at::Tensor> wires_;  // by bucket: its data, or room to narrow it
  std::optional<AverageStream> stream_;
};

class Hooked final : public Destination {
 public:
  Hooked(CommHook hook, AsyncCommHook async, bool finds_unused)
      : hook_(std::move(hook)),
        async_(std::move(async)),
        finds_unused_(finds_unused) {}

  void adopt(const Buckets& buckets) override {
    slots_.assign(buckets.size(), {});
    for (const auto& bucket : buckets) {
      GradBucket& shown = slots_[bucket->index].shown;
      shown = {bucket->index, bucket->is_last};
      for (const Bucket::Member& member : bucket->members) {
        shown.parameters.push_back(member.trainable.param);
        shown.gradients.push_back(member.view);
      }
    }
  }

  bool take(Bucket& bucket) override {
    Slot& slot = slots_[bucket.index];
    slot.shown.buffer = bucket.gradients();
    if (bucket.kind == Bucket::Kind::kSparse) {
      slot.shown.gradients = {bucket.alone};
    }
    if (async_) {
      slot.wait = async_(slot.shown);
    }
    return true;
  }

  void reduce(const Bucket& bucket, const Group& channel) override {
    if (!meter_) {
      const GroupState& group = state_of(channel);
      meter_.emplace(group.meter, ~group.lineage.id);
    }
    if (finds_unused_) {
      channel.all_reduce(bucket.flags);
    } else {
      bucket.flags.fill_(1);
    }
    if (hook_) {
      hook_(slots_[bucket.index].shown, channel);
    }
  }

  void finish(Bucket& bucket) override {
    if (const auto wait = std::exchange(slots_[bucket.index].wait, nullptr)) {
      ++waits_;
      const Meter::Hold hold(meter_ ? &*meter_ : nullptr, &waits_,
                             /*binds=*/false);
      wait();
    }
    bucket.deliver();
  }

 private:
  struct Slot {
    GradBucket shown;
    std::function<void()> wait;
  };

  CommHook hook_;
  AsyncCommHook async_;
  bool finds_unused_;
  std::optional<Meter> meter_;  // of the waits for a hook's own calls
  std::atomic<std::int64_t> waits_ = 0;
  std::vector<Slot> slots_;  // a hook excludes owners, so all buckets have one
};

}  // namespace

Compression compression_of(const CommHook& hook) {
  const auto* function = hook.target<decltype(&bf16_compress_hook)>();
  if (function != nullptr && *function == &bf16_compress_hook) {
    return at::kBFloat16;
  }
  if (function != nullptr && *function == &fp16_compress_hook) {
    return at::kHalf;
  }
  return std::nullopt;
}

std::shared_ptr<Destination> make_averager(Compression compression) {
  return std::make_shared<Averager>(compression);
}

std::shared_ptr<Destination> make_streamer(Group channel,
                                           Compression compression) {
  return std::make_shared<Streamer>(std::move(channel), compression);
}

std::shared_ptr<Destination> make_hooked(CommHook hook, AsyncCommHook async,
                                         bool finds_unused) {
  return std::make_shared<Hooked>(std::move(hook), std::move(async),
                                  finds_unused);
}

}  // namespace detail

void bf16_compress_hook(const GradBucket& bucket, const Group& channel) {
  detail::average(bucket.buffer, channel, at::kBFloat16);
}

void fp16_compress_hook(const GradBucket& bucket, const Group& channel) {
  detail::average(bucket.buffer, channel, at::kHalf);
}

}  // namespace costep
