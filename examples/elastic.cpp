// Fits a function on whichever ranks are alive.
//
//   costep-run -n 3 --respawn 4 elastic [--crash]
//
// Kill any rank while it runs, or let --crash do that. The loss is the same.

#include <ATen/ATen.h>
#include <costep/elastic.h>
#include <costep/parallel.h>

#include <csignal>
#include <iostream>

namespace {

/// What is made anew whenever the ranks change.
struct Training {
  explicit Training(const costep::Group& group)
      : ddp(initial_weights(), group),
        optimizer(ddp.parameters(), costep::AdamW{.lr = 0.003}) {
    ddp.fuse_optimizer(optimizer);
  }

  static std::vector<at::Tensor> initial_weights() {
    costep::manual_seed(1);
    return {at::randn({8, 64}).mul(0.3).requires_grad_(),
            at::randn({64, 1}).mul(0.1).requires_grad_()};
  }

  at::Tensor loss(const at::Tensor& x) const {
    const std::vector<at::Tensor>& weights = ddp.module();
    return at::mse_loss(x.mm(weights[0]).tanh().mm(weights[1]),
                        x.sum(1, true).sin());
  }

  costep::checkpoint::State checkpoint_entries() {
    return {{"model", ddp}, {"optimizer", optimizer}};
  }

  costep::DistributedDataParallel<std::vector<at::Tensor>> ddp;
  costep::Optimizer optimizer;
};

}  // namespace

int main(int argc, char** /*argv*/) try {
  costep::manual_seed(0);
  const at::Tensor inputs = at::randn({1000, 8});
  costep::elastic::Batches batches(inputs.size(0), /*batch_size=*/50);
  const auto last = costep::elastic::run(
      [](const costep::Group& group) { return Training(group); },
      [&](Training& state, std::int64_t index, const costep::Group& group) {
        if (argc > 1 && index == 200 && group.rank() == 2) {
          std::raise(SIGKILL);
        }
        const auto [indices, weight] =
            batches.share(index, group.rank(), group.size());
        (state.loss(inputs.index_select(0, indices)) * weight).backward();
        state.optimizer.step();
        state.optimizer.zero_grad();
      },
      /*steps=*/500);
  if (last->ddp.group().rank() == 0) {
    std::cout << "loss " << last->loss(inputs).item<float>() << "\n";
  }
} catch (const costep::elastic::Finished&) {
  return 0;  // this rank has come too late
}
