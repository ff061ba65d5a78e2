// Trains a classifier of handwritten digits on several ranks, once under each
// strategy:
//
//     costep-run -n 2 digits digits.csv
//
// The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and
// C. Kaynak (1998), from the UCI Machine Learning Repository.

#include <torch/nn/modules/linear.h>

#include <chrono>
#include <cstdio>
#include <fstream>

#include "costep/averaging.h"
#include "costep/rpc.h"

namespace {

constexpr int kEpochs = 30;
constexpr double kRate = 5e-3;
constexpr std::int64_t kBatch = 64;   // over all ranks
constexpr std::int64_t kWarmup = 20;  // steps before ranks go their own way

struct Samples {
  at::Tensor pixels, digits;

  std::int64_t size() const { return digits.size(0); }
  Samples operator[](const at::Tensor& rows) const {
    return {pixels.index_select(0, rows), digits.index_select(0, rows)};
  }
};

/// Reads rows of 64 pixels from 0 to 16, each followed by its digit.
Samples read_digits(const std::string& path) {
  std::ifstream file(path);
  std::vector<float> numbers;
  for (float number = 0; file >> number; file.ignore()) {
    numbers.push_back(number);
  }
  if (numbers.size() < 65 * 2 * kBatch || numbers.size() % 65 != 0) {
    throw std::runtime_error(path + " is missing, or does not hold the digits");
  }
  const at::Tensor table = at::tensor(numbers).view({-1, 65});
  return {table.slice(1, 0, 64) / 16, table.select(1, 64).to(at::kLong)};
}

struct Classifier : torch::nn::Module {
  torch::nn::Linear first =
      register_module("first", torch::nn::Linear(64, 256));
  torch::nn::Linear second =
      register_module("second", torch::nn::Linear(256, 256));
  torch::nn::Linear last = register_module("last", torch::nn::Linear(256, 10));

  at::Tensor forward(const at::Tensor& pixels) {
    return last(second(first(pixels).relu()).relu());
  }
};

/// Takes this rank's part in step `index`, on a batch of rows of the
/// training set. Returns the loss, unless the step was another rank's.
using Step = std::function<std::optional<double>(const at::Tensor& rows,
                                                 std::int64_t index)>;

/// One strategy's run, and what the table says of it.
struct Run {
  const char* name;
  const costep::Group& world;
  const Samples& training;
  std::shared_ptr<Classifier> net = std::make_shared<Classifier>();
  double steps_a_second = 0;

  void train(const Step& step) {
    const std::int64_t batches = training.size() / kBatch;
    const auto start = std::chrono::steady_clock::now();
    for (int epoch = 0; epoch < kEpochs; ++epoch) {
      const at::Tensor order = at::randperm(training.size(), at::kLong);
      std::vector<double> losses;
      for (std::int64_t b = 0; b < batches; ++b) {
        if (const auto loss = step(order.narrow(0, b * kBatch, kBatch),
                                   epoch * batches + b)) {
          losses.push_back(*loss);
        }
      }
      if (world.rank() == 0 && (epoch == 0 || epoch % 10 == 9)) {
        std::printf("%-28s epoch %2d  loss %.4f\n", name, epoch + 1,
                    at::tensor(losses).mean().item<double>());
        std::fflush(stdout);
      }
    }
    world.barrier();
    const std::chrono::duration<double> elapsed =
        std::chrono::steady_clock::now() - start;
    steps_a_second = kEpochs * batches / elapsed.count();
  }

  costep::Schedule decay() const {
    return costep::schedules::cosine(kEpochs * (training.size() / kBatch));
  }

  double accuracy(const Samples& samples) const {
    const c10::NoGradGuard no_grad;
    const at::Tensor right =
        net->forward(samples.pixels).argmax(1) == samples.digits;
    return 100 * right.sum().item<double>() / samples.size();
  }
};

/// Every rank has a replica, and takes its share of each batch.
void train_shares(Run& run, auto& ddp, auto& optimizer,
                  costep::LrScheduler scheduler) {
  run.train([&](const at::Tensor& rows, std::int64_t /*index*/) {
    const Samples own =
        run.training[rows.slice(0, run.world.rank(), kBatch, run.world.size())];
    const at::Tensor loss = at::cross_entropy_loss(ddp(own.pixels), own.digits);
    loss.backward();
    optimizer.step();
    optimizer.zero_grad();
    scheduler.step();
    return loss.item<double>();
  });
}

/// The replicas average their gradients at every step.
void train_replicas(Run& run, std::optional<costep::FuseOptions> fuse) {
  costep::DistributedDataParallel ddp(run.net, run.world);
  costep::Optimizer optimizer(run.net->parameters(),
                              costep::AdamW{.lr = kRate});
  if (fuse) {
    ddp.fuse_optimizer(optimizer, *fuse);
  }
  train_shares(run, ddp, optimizer, {optimizer, run.decay()});
}

/// After a warm-up, the replicas meet only when the averager says so.
void train_apart(Run& run,
                 const std::shared_ptr<costep::ModelAverager>& averager) {
  costep::DistributedDataParallel ddp(run.net, run.world);
  costep::Optimizer inner(run.net->parameters(), costep::AdamW{.lr = kRate});
  costep::PostLocalSGDOptimizer optimizer = costep::post_local_sgd(
      ddp, inner, averager, {.post_local_gradient_allreduce = false});
  train_shares(run, ddp, optimizer, {inner, run.decay()});
  optimizer.synchronize();
}

/// Rank 0 owns the model. The ranks take whole batches in turn, each with its
/// own optimizer and at its own pace.
void train_on_owner(Run& run) {
  costep::rpc::Functions functions;
  costep::rpc::add_module(functions, "classifier",
                          [net = run.net] { return net; });
  costep::rpc::Agent agent("", functions);
  const costep::rpc::RemoteModule remote(agent, "worker0", "classifier");
  costep::DistributedOptimizer optimizer(remote.remote_parameters(),
                                         costep::AdamW{});
  const costep::Schedule decay = run.decay();
  run.train(
      [&](const at::Tensor& rows, std::int64_t index) -> std::optional<double> {
        if (index % run.world.size() != run.world.rank()) {
          return std::nullopt;
        }
        const Samples own = run.training[rows];
        const costep::autograd::Context context(agent);
        const at::Tensor loss =
            at::cross_entropy_loss(remote.forward(own.pixels), own.digits);
        costep::autograd::backward(agent, context.id(), {loss});
        optimizer.set_lr(kRate * decay(index));
        optimizer.step(context.id());
        return loss.item<double>();
      });
  agent.shutdown();
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) {
    std::fputs("usage: costep-run -n RANKS digits DIGITS_CSV\n", stderr);
    return 2;
  }
  const Samples all = read_digits(argv[1]);
  const costep::Group world = costep::Group::from_env();
  costep::manual_seed(0);
  const at::Tensor order = at::randperm(all.size(), at::kLong);
  const Samples held_out = all[order.slice(0, 0, all.size() / 5)];
  const Samples training = all[order.slice(0, all.size() / 5)];

  std::vector<Run> runs;
  const auto begin = [&](const char* name) -> Run& {
    costep::manual_seed(0);  // so all ranks shuffle alike
    return runs.emplace_back(Run{name, world, training});
  };
  train_replicas(begin("data parallel"), std::nullopt);
  train_replicas(begin("fused optimizer"), costep::FuseOptions{});
  train_replicas(begin("fused optimizer, in backward"),
                 costep::FuseOptions{.in_backward = true});
  train_apart(
      begin("post-local SGD, period 8"),
      std::make_shared<costep::PeriodicModelAverager>(8, kWarmup, world));
  // Twenty outer steps are too few for the default momentum of 0.9.
  const costep::DiLoCoOptions diloco{
      .outer = costep::SGD{.lr = 1, .momentum = 0.5, .nesterov = true}};
  train_apart(
      begin("DiLoCo, period 32"),
      std::make_shared<costep::DiLoCoAverager>(32, kWarmup, world, diloco));
  if (costep::rpc::is_available()) {
    train_on_owner(begin("distributed optimizer, RPC"));
  }

  if (world.rank() == 0) {
    std::printf("\n%-28s  %17s  %7s\n", "strategy", "held-out accuracy",
                "steps/s");
    for (const Run& run : runs) {
      std::printf("%-28s  %16.1f%%  %7.0f\n", run.name, run.accuracy(held_out),
                  run.steps_a_second);
    }
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "digits: %s\n", error.what());
  return 1;
}
