#include <ATen/ops/ones.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/adagrad.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <thread>

#include "tests/optim/support.h"

namespace costep::testing {
namespace {

template <class Peer, class Options>
void expect_libtorch_weights(const AnyRule& rule, const Options& options) {
  const Tensors ours = random_params();
  const Tensors theirs = clones_of(ours);
  Optimizer optimizer(ours, rule);
  Peer peer(theirs, options);
  for (int step = 0; step < 8; ++step) {
    const Tensors grads = random_like(ours);
    set_grads(ours, grads);
    set_grads(theirs, grads);
    optimizer.step();
    peer.step();
  }
  EXPECT_TRUE(close(ours, theirs, 1e-12)) << rule.name();
}

TEST(Optimizer, FollowsLibTorch) {
  namespace peer = torch::optim;
  expect_libtorch_weights<peer::SGD>(
      SGD{.lr = 0.1, .momentum = 0.9, .dampening = 0.2, .weight_decay = 0.1},
      peer::SGDOptions(0.1).momentum(0.9).dampening(0.2).weight_decay(0.1));
  expect_libtorch_weights<peer::Adam>(
      Adam{.lr = 0.1, .weight_decay = 0.1, .amsgrad = true},
      peer::AdamOptions(0.1).weight_decay(0.1).amsgrad(true));
  expect_libtorch_weights<peer::AdamW>(AdamW{.lr = 0.1},
                                       peer::AdamWOptions(0.1));
  expect_libtorch_weights<peer::Adagrad>(
      Adagrad{.lr = 0.1, .lr_decay = 0.3},
      peer::AdagradOptions(0.1).lr_decay(0.3));
  expect_libtorch_weights<peer::RMSprop>(
      RMSprop{.momentum = 0.5, .centered = true},
      peer::RMSpropOptions().momentum(0.5).centered(true));
}

TEST(Optimizer, AppliesGivenGradientsAndCountsStepsPerParameter) {
  const Tensors params = random_params();
  const Tensors before = clones_of(params);
  Optimizer optimizer(params, Adam{});
  Tensors grads = random_like(params);
  grads[1].reset();
  optimizer.apply_gradients(grads);
  EXPECT_FALSE(params[0].grad().defined());
  EXPECT_TRUE(params[1].equal(before[1]));
  optimizer.apply_gradients(random_like(params));
  const auto state = optimizer.state_dict().param_groups[0].params;
  EXPECT_EQ(state[0].at("step").item<int>(), 2);
  EXPECT_EQ(state[1].at("step").item<int>(), 1);
}

TEST(Optimizer, GroupsCanHaveDifferentRules) {
  const Tensors ours = random_params();
  const Tensors theirs = clones_of(ours);
  Optimizer optimizer({{{ours[0]}, AnyRule::named("SGD", {{"lr", 0.5}})},
                       {{ours[1], ours[2]}, AdamW{}}});
  const Tensors grads = random_like(ours);
  optimizer.apply_gradients(grads);
  set_grads(theirs, grads);
  torch::optim::SGD({theirs[0]}, 0.5).step();
  torch::optim::AdamW({theirs[1], theirs[2]}).step();
  EXPECT_TRUE(close(ours, theirs, 1e-12));
}

TEST(Optimizer, ClipsByTheNormOverSeveralOptimizers) {
  const Tensors ours = random_params();
  const Tensors theirs = clones_of(ours);
  const Tensors grads = random_like(ours);
  set_grads(theirs, grads);
  const double norm = torch::nn::utils::clip_grad_norm_(theirs, 0.5);
  torch::optim::SGD(theirs, 1).step();

  const Tensors whole = clones_of(ours);
  EXPECT_NEAR(*Optimizer(whole, SGD{.lr = 1}, {.max_grad_norm = 0.5})
                   .apply_gradients(grads)
                   .grad_norm,
              norm, 1e-12);
  EXPECT_TRUE(close(whole, theirs, 1e-12));

  Optimizer first({ours[0]}, SGD{.lr = 1}, {.max_grad_norm = 0.5});
  Optimizer rest({ours[1], ours[2]}, SGD{.lr = 1}, {.max_grad_norm = 0.5});
  const StepOptions options{
      .grad_norm = std::sqrt(first.squared_grad_norm({grads[0]}) +
                             rest.squared_grad_norm({grads[1], grads[2]}))};
  first.apply_gradients({grads[0]}, options);
  rest.apply_gradients({grads[1], grads[2]}, options);
  EXPECT_TRUE(close(ours, theirs, 1e-12));
}

TEST(Optimizer, AnOverflowInTheFirstStepChangesNothing) {
  const Tensors params = random_params();
  const Tensors before = clones_of(params);
  Optimizer optimizer(params, SGD{.lr = 1, .momentum = 0.9});
  const Tensors grads = random_like(params);
  EXPECT_TRUE(optimizer
                  .apply_gradients({grads[0], grads[1], grads[2] / 0.0},
                                   {.loss_scale = 4})
                  .skipped);
  EXPECT_TRUE(close(params, before));
  EXPECT_TRUE(optimizer.state_dict().param_groups[0].params[0].empty());
  EXPECT_FALSE(optimizer.apply_gradients(grads, {.loss_scale = 4}).skipped);
  EXPECT_TRUE(close({params[0]}, {before[0] - grads[0] / 4}));
}

TEST(Optimizer, EveryRuleResumesWithTheSavedOptions) {
  for (const std::string_view name : AnyRule::names()) {
    const auto gradients = [&](const Tensors& params) {
      Tensors grads = random_like(params);
      for (at::Tensor& grad : grads) {
        grad = name == "SparseAdam" ? grad.to_sparse() : grad;
      }
      return grads;
    };
    Tensors params = random_params(at::kBFloat16);
    params.resize(name == "Muon" ? 1 : params.size());  // the matrix
    Optimizer optimizer(params, AnyRule::named(name, {{"lr", 0.25}}),
                        {.master_weights = true});
    optimizer.apply_gradients(gradients(params));
    const Tensors copies = clones_of(params);
    Optimizer resumed(copies, AnyRule::named(name, {{"lr", 9.0}}));
    resumed.load_state_dict(optimizer.state_dict());
    EXPECT_EQ(resumed.lr(), 0.25);
    const Tensors grads = gradients(params);
    optimizer.apply_gradients(grads);
    resumed.apply_gradients(grads);
    EXPECT_TRUE(close(copies, params)) << name;
  }
}

TEST(Optimizer, RefusesBadStateBeforeChangingAnything) {
  const Tensors params = random_params();
  Optimizer source(params, Adam{.lr = 0.5});
  source.apply_gradients(random_like(params));
  Optimizer optimizer(params, Adam{});
  const auto load = [&](const auto& damage) {
    return [&, damage] {
      OptimizerState saved = source.state_dict();
      damage(saved.param_groups[0]);
      optimizer.load_state_dict(saved);
    };
  };
  EXPECT_THAT(
      load([](auto& group) { group.params[1]["exp_avg"] = at::ones({3}); }),
      refuses("has shape [3]"));
  EXPECT_THAT(load([](auto& group) { group.params[2].erase("exp_avg_sq"); }),
              refuses("lacks 'exp_avg_sq'"));
  EXPECT_THAT(load([](auto& group) { group.params[2]["sum"] = at::ones({}); }),
              refuses("does not keep"));
  EXPECT_THAT(load([](auto& group) { group.params.pop_back(); }),
              refuses("over 2 parameters"));
  EXPECT_THAT(load([](auto& group) { group.rule = "SGD"; }), refuses("is SGD"));
  EXPECT_EQ(optimizer.lr(), 1e-3);
  EXPECT_TRUE(optimizer.state_dict().param_groups[0].params[0].empty());
}

TEST(Optimizer, RefusesBadArguments) {
  const Tensors params = random_params();
  const Tensors before = clones_of(params);
  EXPECT_THAT([&] { Optimizer(params, Adam{.betas = {0.9, 1}}); },
              refuses("betas must lie in [0, 1)"));
  EXPECT_THAT([&] { Optimizer(params, SGD{.nesterov = true}); },
              refuses("nesterov needs"));
  EXPECT_THAT([&] { Optimizer({params[0], params[0]}, SGD{}); },
              refuses("duplicate"));
  EXPECT_THAT([&] { Optimizer({params[0] * 2}, SGD{}); }, refuses("non-leaf"));
  EXPECT_THAT([] { AnyRule::named("Adamm"); }, refuses("no built-in rule"));
  EXPECT_THAT([] { AnyRule::named("SGD", {{"eps", 1.0}}); },
              refuses("no option 'eps'"));
  EXPECT_THAT([] { AnyRule::named("SGD", {{"lr", true}}); },
              refuses("must be a number"));

  Optimizer optimizer(params, Adam{});
  const Tensors grads = random_like(params);
  EXPECT_THAT([&] { optimizer.apply_gradients({grads[0]}); },
              refuses("given 1 gradients"));
  EXPECT_THAT(
      [&] { optimizer.apply_gradients({grads[0], grads[1], grads[1]}); },
      refuses("has shape [19]"));
  EXPECT_THAT(
      [&] {
        optimizer.apply_gradients(
            {grads[0], grads[1].to(at::kFloat), grads[2]});
      },
      refuses("is Float"));
  EXPECT_THAT(
      [&] {
        optimizer.apply_gradients({grads[0], grads[1].to_sparse(), grads[2]});
      },
      refuses("sparse"));
  EXPECT_TRUE(close(params, before));
}

TEST(Optimizer, AGraphThatSavedTheOldWeightsFails) {
  const Tensors params = random_params();
  const at::Tensor loss = params[0].square().sum();
  Optimizer(params, SGD{}).apply_gradients(random_like(params));
  EXPECT_THAT([&] { loss.backward(); },
              ::testing::ThrowsMessage<c10::Error>(
                  ::testing::HasSubstr("inplace operation")));
}

TEST(Optimizer, RunsAClosureAndDropsGradients) {
  const Tensors params = random_params();
  const Tensors before = clones_of(params);
  Optimizer optimizer(params, SGD{.lr = 0.25});
  const c10::NoGradGuard no_grad;
  const at::Tensor loss = optimizer.step([&] {
    at::Tensor sum = params[0].square().sum();
    sum.backward();
    return sum;
  });
  EXPECT_TRUE(
      close({loss, params[0]}, {before[0].square().sum(), before[0] / 2}));
  optimizer.zero_grad(/*set_to_none=*/false);
  EXPECT_EQ(params[0].grad().count_nonzero().item<int>(), 0);
  optimizer.zero_grad();
  EXPECT_FALSE(params[0].grad().defined());
}

TEST(Optimizer, ThreadsLoseNoUpdate) {
  const at::Tensor param = at::zeros({1000});
  Optimizer optimizer({param}, SGD{.lr = 1});
  const auto work = [&] {
    for (int step = 0; step < 200; ++step) {
      optimizer.apply_gradients({at::ones({1000})});
    }
  };
  std::jthread other(work);
  work();
  other.join();
  EXPECT_TRUE(param.eq(-400).all().item<bool>());
}

}  // namespace
}  // namespace costep::testing
