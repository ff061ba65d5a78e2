// One rank of training.py's C++ side. It reads lines of "STRATEGY STEPS", and
// answers each when it has trained that many steps of the model named in argv.

#include <ATen/Parallel.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/transformer.h>
#include <torch/nn/modules/transformercoder.h>

#include <iostream>
#include <map>

#include "costep/parallel.h"

namespace {

namespace nn = torch::nn;

/// The models of training.py, with their inputs.
struct Model : nn::Module {
  std::vector<nn::Linear> layers;
  nn::TransformerEncoder encoder = nullptr;
  at::Tensor input;

  explicit Model(const std::string& name) {
    if (name == "transformer") {
      const auto layer =
          nn::TransformerEncoderLayerOptions(256, 4).dim_feedforward(1024);
      encoder = register_module(
          "encoder",
          nn::TransformerEncoder(nn::TransformerEncoderOptions(layer, 4)));
      input = at::randn({64, 4, 256});
      return;
    }
    const std::vector<int> widths =
        name == "wide" ? std::vector(13, 1024) : std::vector{64, 256, 256, 10};
    for (std::size_t i = 1; i < widths.size(); ++i) {
      layers.push_back(register_module(std::to_string(i),
                                       nn::Linear(widths[i - 1], widths[i])));
    }
    input = at::randn({32, widths[0]});
  }

  at::Tensor forward() {
    at::Tensor x = encoder ? encoder(input) : input;
    for (nn::Linear& layer : layers) {
      x = layer(x).relu();
    }
    return x.square().mean();
  }
};

struct Trainer {
  std::shared_ptr<Model> model;
  costep::Optimizer optimizer;
  std::optional<costep::DistributedDataParallel<std::shared_ptr<Model>>> ddp;

  Trainer(const std::string& name, const std::string& strategy,
          const costep::Group& world)
      : model(std::make_shared<Model>(name)),
        optimizer(model->parameters(), costep::AdamW{.lr = 1e-6}) {
    if (strategy != "alone") {
      ddp.emplace(model, world,
                  costep::DataParallelOptions{.gradient_as_bucket_view =
                                                  strategy == "averaged"});
    }
    if (strategy == "fused" || strategy == "in_backward") {
      ddp->fuse_optimizer(optimizer, {.in_backward = strategy != "fused"});
    }
  }

  void step() {
    (ddp ? (*ddp)() : model->forward()).backward();
    if (ddp) {
      optimizer.step();
    }
    optimizer.zero_grad();
  }
};

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) {
    std::cerr << "usage: ./dev bench training\n";
    return 2;
  }
  at::set_num_threads(1);
  const costep::Group world = costep::Group::from_env();
  std::map<std::string, Trainer> trainers;
  std::string strategy;
  for (int steps = 0; std::cin >> strategy >> steps;) {
    Trainer& trainer =
        trainers.try_emplace(strategy, argv[1], strategy, world).first->second;
    while (steps-- > 0) {
      trainer.step();
    }
    std::cout << "done\n" << std::flush;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
