#include "costep/detail/rpc/checkpoint.h"

#include "costep/checkpoint/parts/optimizer_part.h"
#include "costep/rpc/distributed_optimizer.h"
#include "costep/rpc/optim/owners.h"

namespace costep {
namespace rpc {
namespace detail {
namespace {

constexpr const char* kTensorMethods = "costep::tensor";
constexpr const char* kFinishLoad = "costep::finish_load";

}  // namespace

checkpoint::detail::PartPtr owned_part(std::shared_ptr<Reference> reference,
                                       const std::string& name) {
  // The type of a reference does not travel, so any will do.
  const RRef<int> held(std::move(reference));
  return checkpoint::detail::remote_part(
      [=](const std::string& request) {
        return held.rpc_sync<std::string>(name + ".save", request);
      },
      [=](const std::string& request) -> checkpoint::detail::Change {
        const auto staged = held.rpc_sync<StagedLoad>(name + ".load", request);
        return {[staged] { staged.rpc_sync(kFinishLoad, true); },
                [staged] { staged.rpc_sync(kFinishLoad, false); }};
      });
}

void add_checkpoint_builtins(Functions& functions) {
  add_checkpoint_methods<at::Tensor>(functions, kTensorMethods);
  functions.add(kFinishLoad, [](const StagedLoad& staged, bool applies) {
    applies ? staged.local_value().apply() : staged.local_value().undo();
  });
}

}  // namespace detail

checkpoint::detail::PartPtr checkpoint_part(const RRef<at::Tensor>& tensor) {
  return detail::owned_part(tensor.reference(), detail::kTensorMethods);
}

}  // namespace rpc

class DistributedOptimizer::Part final
    : public checkpoint::detail::OptimizerPart {
 public:
  explicit Part(DistributedOptimizer& optimizer) : optimizer_(&optimizer) {}

 private:
  checkpoint::detail::Outline outline() override {
    checkpoint::detail::Outline present;
    for (const auto& params : optimizer_->params_) {
      const ParamGroup& group = optimizer_->groups_[present.groups.size()];
      present.groups.push_back(checkpoint::detail::outline_of(group));
      present.groups.back().params.resize(params.size());
    }
    return present;
  }

  checkpoint::detail::Json::Array save_states(
      const std::string& path, checkpoint::detail::Writer& writer) override {
    return optimizer_->owners_->save(path, writer);
  }

  // The state goes into new optimizers, which then take the old ones' place.
  checkpoint::detail::Change prepare(
      const checkpoint::detail::SavedOptimizer& saved,
      checkpoint::detail::Reader& reader) override {
    DistributedOptimizer loaded = *optimizer_;
    loaded.install(
        loaded.params_,
        checkpoint::detail::with_options(loaded.groups_, saved.options), {});
    loaded.owners_->load(saved.states, reader);
    return {[target = optimizer_, loaded] { *target = loaded; },
            [target = optimizer_, before = *optimizer_] { *target = before; }};
  }

  DistributedOptimizer* optimizer_;
};

checkpoint::detail::PartPtr checkpoint_part(DistributedOptimizer& optimizer) {
  return std::make_shared<DistributedOptimizer::Part>(optimizer);
}

}  // namespace costep
