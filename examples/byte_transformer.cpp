// Trains a small transformer to predict the next byte of any text file:
//
//     costep-run -n 2 byte_transformer TEXT DIR [STEPS]
//
// Run it again and it resumes from the checkpoint in DIR, on any number of
// ranks. byte_transformer.py is the same program, and each resumes the other.

#include <ATen/CPUGeneratorImpl.h>
#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

#include <charconv>
#include <chrono>
#include <clocale>
#include <cstdio>
#include <fstream>
#include <numbers>

#include "costep/checkpoint.h"
#include "costep/parallel.h"

namespace {

namespace checkpoint = costep::checkpoint;
using torch::nn::LayerNorm;
using torch::nn::Linear;

constexpr std::int64_t kContext = 64, kWidth = 64, kHeads = 4, kLayers = 2;
constexpr std::int64_t kBatch = 16;  // over all ranks
constexpr double kWarmUp = 20;
constexpr std::int64_t kSaveEvery = 20;

LayerNorm layer_norm() { return LayerNorm(std::vector{kWidth}); }

struct Block : torch::nn::Module {
  LayerNorm norm1 = register_module("norm1", layer_norm());
  Linear qkv = register_module("qkv", Linear(kWidth, 3 * kWidth));
  Linear mix = register_module("mix", Linear(kWidth, kWidth));
  LayerNorm norm2 = register_module("norm2", layer_norm());
  Linear up = register_module("up", Linear(kWidth, 4 * kWidth));
  Linear down = register_module("down", Linear(4 * kWidth, kWidth));

  at::Tensor forward(at::Tensor x) {
    const at::Tensor heads =
        qkv(norm1(x)).unflatten(2, {3, kHeads, -1}).permute({2, 0, 3, 1, 4});
    const at::Tensor seen = at::scaled_dot_product_attention(
        heads[0], heads[1], heads[2], {}, 0, /*is_causal=*/true);
    x = x + mix(seen.transpose(1, 2).flatten(2));
    return x + down(at::gelu(up(norm2(x))));
  }
};

struct Transformer : torch::nn::Module {
  at::Tensor bytes =
      register_parameter("bytes", 0.02 * at::randn({256, kWidth}));
  at::Tensor places =
      register_parameter("places", 0.02 * at::randn({kContext, kWidth}));
  torch::nn::ModuleList blocks =
      register_module("blocks", torch::nn::ModuleList());
  LayerNorm norm = register_module("norm", layer_norm());

  Transformer() {
    for (int layer = 0; layer < kLayers; ++layer) {
      blocks->push_back(std::make_shared<Block>());
    }
  }

  at::Tensor forward(const at::Tensor& text) {
    at::Tensor x =
        at::embedding(bytes, text) + places.slice(0, 0, text.size(1));
    for (const auto& block : *blocks) {
      x = block->as<Block>()->forward(x);
    }
    return at::linear(norm(x), bytes);
  }
};

/// Rises, and then falls in a way that needs no knowledge of the end.
double rate(std::int64_t step) {
  return std::min((step + 1) / kWarmUp, std::sqrt(kWarmUp / (step + 1)));
}

std::string continuation(Transformer& model, at::Tensor text) {
  const c10::NoGradGuard no_grad;
  for (int i = 0; i < 200; ++i) {
    const at::Tensor logits =
        model.forward(text.slice(0, -kContext).unsqueeze(0));
    text = at::cat({text, (logits[0][-1] / 0.7).softmax(0).multinomial(1)});
  }
  const at::Tensor shown = text.clamp_min(' ').to(at::kByte);
  std::string line(static_cast<const char*>(shown.const_data_ptr()),
                   shown.nbytes());
  std::setlocale(LC_CTYPE, "C.UTF-8");
  for (std::size_t i = 0; i < line.size();) {
    const int length = std::mblen(&line[i], line.size() - i);
    if (length < 0) {
      line[i] = '?';  // not a character
    }
    i += std::max(length, 1);
  }
  return line;
}

void train(const costep::Group& world, const at::Tensor& text,
           const std::filesystem::path& directory, std::int64_t steps) {
  costep::manual_seed(0);
  const auto model = std::make_shared<Transformer>();
  costep::DistributedDataParallel ddp(model, world);
  costep::Optimizer optimizer(model->parameters(), costep::AdamW{.lr = 4e-3},
                              {.max_grad_norm = 1});
  ddp.fuse_optimizer(optimizer);
  costep::LrScheduler scheduler(optimizer, rate);
  const auto sampler =
      at::make_generator<at::CPUGeneratorImpl>(0);  // alike on all ranks

  const checkpoint::State state{
      {"model", model},
      {"optimizer", optimizer},
      {"scheduler", scheduler},
      {"sampler", checkpoint::per_rank(sampler, checkpoint::OnResize::kFirst)}};
  if (checkpoint::exists(directory)) {
    checkpoint::load(state, directory, world);
    if (world.rank() == 0) {
      std::printf("resumed after step %ld\n", scheduler.steps());
    }
  }

  const at::Tensor windows = text.unfold(0, kContext + 1, 1);
  const std::int64_t first = scheduler.steps();
  const auto start = std::chrono::steady_clock::now();
  for (std::int64_t step = first + 1; step <= steps; ++step) {
    const at::Tensor rows =
        at::randint(windows.size(0), {kBatch}, sampler, at::kLong);
    const at::Tensor own =
        windows.index({rows.slice(0, world.rank(), kBatch, world.size())})
            .to(at::kLong);
    // A sum, since the ranks' shares may differ.
    const at::Tensor loss =
        at::cross_entropy_loss(ddp(own.slice(1, 0, -1)).flatten(0, 1),
                               own.slice(1, 1).flatten(), {},
                               at::Reduction::Sum) *
        world.size() / (kBatch * kContext);
    loss.backward();
    optimizer.step();
    optimizer.zero_grad();
    scheduler.step();
    if (step % kSaveEvery == 0 || step == steps) {
      checkpoint::save(state, directory, world);
      const at::Tensor mean = loss.detach() / world.size();
      world.all_reduce(mean);
      const std::chrono::duration<double> elapsed =
          std::chrono::steady_clock::now() - start;
      if (world.rank() == 0) {
        std::printf("step %ld/%ld  %.3f bits a byte  %.0f steps/s  saved\n",
                    step, steps, mean.item<double>() / std::numbers::ln2,
                    (step - first) / elapsed.count());
      }
    }
  }
  if (world.rank() == 0) {
    std::puts(continuation(*model, text.slice(0, 0, 16).to(at::kLong)).c_str());
  }
}

std::int64_t parse_steps(const std::string& word) {
  std::int64_t steps = 0;
  const char* end = word.data() + word.size();
  if (std::from_chars(word.data(), end, steps).ptr != end || steps < 1) {
    throw std::runtime_error("STEPS must be a whole number, at least 1");
  }
  return steps;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3 && argc != 4) {
    std::fputs("usage: costep-run -n RANKS byte_transformer TEXT DIR [STEPS]\n",
               stderr);
    return 2;
  }
  const std::int64_t steps = argc == 4 ? parse_steps(argv[3]) : 1000;
  std::ifstream file(argv[1], std::ios::binary);
  std::string text(std::istreambuf_iterator<char>(file), {});
  if (std::ssize(text) <= kContext) {
    throw std::runtime_error(
        c10::str(argv[1], " must be a file of more than ", kContext, " bytes"));
  }
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  const costep::Group world = costep::Group::from_env();
  if (world.size() > kBatch) {
    throw std::runtime_error(
        c10::str("a batch has work for at most ", kBatch, " ranks"));
  }
  train(world, at::from_blob(text.data(), {std::ssize(text)}, at::kByte),
        argv[2], steps);
} catch (const std::exception& error) {
  std::fprintf(stderr, "byte_transformer: %s\n", error.what());
  return 1;
}
