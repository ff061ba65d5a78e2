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

#include "costep/comm/thread_rank.h"
#include "costep/optim/lr_scheduler.h"
#include "costep/parallel/data_parallel.h"

namespace {

constexpr int kEpochs = 30;
constexpr std::int64_t kBatch = 64;  // over all ranks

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

struct Strategy {
  const char* name;
  std::optional<costep::FuseOptions> fuse;
};

struct Outcome {
  double accuracy, steps_a_second;
};

Outcome train(const Strategy& strategy, const costep::Group& world,
              const Samples& training, const Samples& held_out) {
  costep::manual_seed(0);  // so all ranks shuffle alike
  const std::int64_t batches = training.size() / kBatch;
  const auto net = std::make_shared<Classifier>();
  costep::DistributedDataParallel ddp(net, world);
  costep::Optimizer optimizer(net->parameters(), costep::AdamW{.lr = 5e-3});
  costep::LrScheduler scheduler(optimizer,
                                costep::schedules::cosine(kEpochs * batches));
  if (strategy.fuse) {
    ddp.fuse_optimizer(optimizer, *strategy.fuse);
  }

  const auto start = std::chrono::steady_clock::now();
  for (int epoch = 1; epoch <= kEpochs; ++epoch) {
    const at::Tensor order = at::randperm(training.size(), at::kLong);
    double total = 0;
    for (std::int64_t b = 0; b < batches; ++b) {
      const Samples own = training[order.slice(0, b * kBatch + world.rank(),
                                               (b + 1) * kBatch, world.size())];
      const at::Tensor loss =
          at::cross_entropy_loss(ddp(own.pixels), own.digits);
      loss.backward();
      optimizer.step();
      optimizer.zero_grad();
      scheduler.step();
      total += loss.item<double>();
    }
    if (world.rank() == 0 && (epoch == 1 || epoch % 10 == 0)) {
      std::printf("%-28s epoch %2d  loss %.4f\n", strategy.name, epoch,
                  total / batches);
      std::fflush(stdout);
    }
  }
  const std::chrono::duration<double> elapsed =
      std::chrono::steady_clock::now() - start;

  const c10::NoGradGuard no_grad;
  const at::Tensor right =
      net->forward(held_out.pixels).argmax(1) == held_out.digits;
  return {100 * right.sum().item<double>() / held_out.size(),
          scheduler.steps() / elapsed.count()};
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

  const std::vector<Strategy> strategies{
      {"data parallel", std::nullopt},
      {"fused optimizer", costep::FuseOptions{}},
      {"fused optimizer, in backward",
       costep::FuseOptions{.in_backward = true}},
  };
  std::vector<Outcome> outcomes;
  outcomes.reserve(strategies.size());
  for (const Strategy& strategy : strategies) {
    outcomes.push_back(train(strategy, world, training, held_out));
  }
  if (world.rank() == 0) {
    std::printf("\n%-28s  %17s  %7s\n", "strategy", "held-out accuracy",
                "steps/s");
    for (std::size_t i = 0; i < strategies.size(); ++i) {
      std::printf("%-28s  %16.1f%%  %7.0f\n", strategies[i].name,
                  outcomes[i].accuracy, outcomes[i].steps_a_second);
    }
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "digits: %s\n", error.what());
  return 1;
}
