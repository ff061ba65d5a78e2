#include "costep/parallel/grad_scaler.h"
#include "costep/parallel/zero.h"
#include "costep/rpc/distributed_optimizer.h"
#include "costep/rpc/remote_module.h"
#include "tests/checkpoint/support.h"
#include "tests/ranks.h"
#include "tests/rpc/support.h"

namespace costep::testing {
namespace {

using checkpoint::OnResize;
using checkpoint::Value;

/// The weights after `steps` in one process, with no placement.
at::Tensor unbroken(int steps) {
  Model model(0);
  Optimizer optimizer(model.parameters(), NAdam{.lr = 0.01});
  LrScheduler scheduler(optimizer, schedules::step_decay(2, 0.99));
  for (int step = 0; step < steps; ++step) {
    model.forward(inputs(step)).square().mean().backward();
    optimizer.step();
    optimizer.zero_grad();
    scheduler.step();
  }
  return model.weights();
}

TEST(Checkpoint, ThreeRanksSaveAndTwoResumeOnEveryBackEnd) {
  const at::Tensor expected = unbroken(7);
  for (const Ranks kind : all_kinds()) {
    SCOPED_TRACE(name_of(kind));
    const Scratch scratch;
    run_ranks(kind, 3, [&](Group world) {
      Trainer trainer(world, 0);
      trainer.train_until(3);
      checkpoint::save(trainer.state(), scratch.path, world);
    });
    run_ranks(kind, 2, [&](Group world) {
      Trainer trainer(world, 1, /*lr=*/5);
      checkpoint::load(trainer.state(), scratch.path, world);
      EXPECT_EQ(trainer.scheduler.steps(), 3);
      trainer.train_until(7);
      EXPECT_TRUE(trainer.model->weights().allclose(expected, 1e-10, 1e-12));
    });
  }
}

TEST(Checkpoint, ZeroAndAScalerResume) {
  const Scratch scratch;
  for (const auto& [ranks, steps] : {std::pair(4, 3), std::pair(3, 7)}) {
    spawn(ranks, [&](Group world) {
      Model model(0);
      ZeroRedundancyOptimizer zero(model.parameters(), world,
                                   NAdam{.lr = 0.01});
      LrScheduler scheduler(zero, schedules::step_decay(2, 0.99));
      GradScaler scaler({.init_scale = 1, .growth_interval = 2});
      const checkpoint::State state{{"model", model},
                                    {"optimizer", zero},
                                    {"scheduler", scheduler},
                                    {"scaler", scaler}};
      if (checkpoint::exists(scratch.path)) {
        checkpoint::load(state, scratch.path, world);
      }
      for (; scheduler.steps() < steps; scheduler.step()) {
        const at::Tensor output = model.forward(inputs(scheduler.steps()));
        scaler.scale(output.square().mean()).backward();
        scaler.step(zero);
        scaler.update();
        zero.zero_grad();
      }
      checkpoint::save(state, scratch.path, world);
      EXPECT_EQ(scaler.get_scale(), 1 << steps / 2);
      EXPECT_TRUE(model.weights().allclose(unbroken(steps), 1e-10, 1e-12));
    });
  }
}

struct Tally {
  Value state_dict() const {
    return Value::Dict{{"count", count},
                       {"own", Value(own).per_rank(OnResize::kMean)}};
  }
  void load_state_dict(const Value& saved) {
    count = saved.at("count").as<int>();
    own = saved.at("own").as<double>();
  }

  int count = 0;
  double own = 0;
};

TEST(Checkpoint, VariablesAndObjectsComeBack) {
  const Scratch scratch;
  const std::string binary("\xff\0b", 3);
  spawn(3, [&](Group world) {
    Tally tally{7, 1.0 * world.rank()};
    const checkpoint::State nested{{"seed", ~std::uint64_t{0}}, {"on", true}};
    checkpoint::save(
        {{"tally", tally},
         {"rank", checkpoint::per_rank(world.rank() + 1, OnResize::kFirst)},
         {"losses", std::vector{0.1, -HUGE_VAL}},
         {"text", binary},
         {"tensor", inputs(0).t()},
         {"nested", nested}},
        scratch.path, world);
  });
  Tally tally;
  int rank = 0;
  std::uint64_t seed = 0;
  std::vector<double> losses{9, 9, 9};
  std::string text;
  at::Tensor tensor;
  checkpoint::load({{"tally", tally},
                    {"rank", rank},
                    {"losses", losses},
                    {"text", text},
                    {"tensor", tensor},
                    {"nested", checkpoint::State{{"seed", seed}}}},
                   scratch.path);
  EXPECT_EQ(std::tuple(tally.count, tally.own, rank), std::tuple(7, 1.0, 1));
  EXPECT_EQ(losses, (std::vector{0.1, -HUGE_VAL}));
  EXPECT_EQ(std::pair(seed, text), std::pair(~std::uint64_t{0}, binary));
  EXPECT_TRUE(tensor.equal(inputs(0).t()));
  EXPECT_TRUE(checkpoint::read(scratch.path).at("nested").at("on").as<bool>());
}

TEST(Checkpoint, AnEntryFollowsItsVariable) {
  const Scratch scratch;
  at::Tensor average = inputs(0);
  auto model = std::make_shared<Model>(0);
  Optimizer optimizer(model->parameters(), SGD{.lr = 1});
  at::Generator generator = default_generator().clone();
  const checkpoint::State state{
      {"average", checkpoint::per_rank(average, OnResize::kMean)},
      {"model", model},
      {"optimizer", optimizer},
      {"nested", checkpoint::State{{"generator", generator}}}};
  const auto assign = [&](int number) {
    average = inputs(number);
    model = std::make_shared<Model>(number);
    optimizer = Optimizer(model->parameters(), NAdam{.lr = 0.5 * number});
    generator = generator.clone();
    generator.set_current_seed(number);
  };
  assign(2);
  checkpoint::save(state, scratch.path);
  assign(3);
  checkpoint::load(state, scratch.path);
  EXPECT_TRUE(average.equal(inputs(2)));
  EXPECT_TRUE(model->weights().equal(Model(2).weights()));
  EXPECT_EQ(optimizer.param_groups()[0].rule.lr(), 1.0);
  EXPECT_EQ(generator.current_seed(), 2);
}

TEST(Checkpoint, OneRanksGeneratorNeedsAPolicyOnSeveral) {
  const Scratch scratch;
  checkpoint::save({{"rng", default_generator()}}, scratch.path);
  spawn(3, [&](Group world) {
    const checkpoint::State state{{"rng", default_generator()}};
    EXPECT_THAT([&] { checkpoint::load(state, scratch.path, world); },
                is_refused("would draw the same numbers"));
  });
}

TEST(Checkpoint, ARefusedLoadChangesNoVariable) {
  const Scratch scratch;
  checkpoint::save({{"first", 1}, {"second", 300}, {"third", inputs(0)}},
                   scratch.path);
  int first = 0;
  const auto load_with = [&](const checkpoint::Entry& entry) {
    return [&, entry] {
      checkpoint::load({{"first", first}, entry}, scratch.path);
    };
  };
  std::int8_t small = 0;
  std::string text;
  EXPECT_THAT(load_with({"second", small}), is_refused("300 does not fit"));
  EXPECT_THAT(load_with({"second", text}), is_refused("expected a string"));
  EXPECT_THAT(load_with({"second", 5}), is_refused("load into a variable"));
  EXPECT_THAT(load_with({"third", inputs(0).t()}), is_refused("[6, 12] here"));
  EXPECT_THROW(load_with({"first", first})(), UsageError);
  EXPECT_THROW(checkpoint::load({}, scratch.path, Group()), UsageError);
  EXPECT_EQ(first, 0);
}

TEST(Checkpoint, ReadsAsOneRank) {
  const Scratch scratch;
  spawn(2, [&](Group world) {
    checkpoint::save({{"own", std::vector{world.rank(), 7}}}, scratch.path,
                     world);
  });
  const Value saved = checkpoint::read(scratch.path, std::nullopt, 1);
  EXPECT_EQ(saved.at("own").as<std::vector<int>>(), (std::vector{1, 7}));
  EXPECT_THROW(checkpoint::read(scratch.path), checkpoint::CheckpointError);
}

struct Fussy {
  Value state_dict() const { return is_new; }
  void load_state_dict(const Value& saved) const {
    if (refuses && saved.as<bool>()) {
      throw std::out_of_range("not this one");
    }
  }

  bool refuses = false;
  bool is_new = false;
};

TEST(Checkpoint, AnObjectsOwnErrorIsNestedInThatOfAllRanks) {
  const Scratch scratch;
  checkpoint::save({{"fussy", true}}, scratch.path);
  spawn(2, [&](Group world) {
    Fussy fussy{.refuses = world.rank() == 1};
    try {
      checkpoint::load({{"fussy", fussy}}, scratch.path, world);
      ADD_FAILURE() << "the load succeeded";
    } catch (const checkpoint::CheckpointError& error) {
      EXPECT_THAT(error.what(), ::testing::HasSubstr("not this one"));
      if (fussy.refuses) {
        EXPECT_THROW(std::rethrow_if_nested(error), std::out_of_range);
      }
    }
  });
}

rpc::Functions model_functions() {
  rpc::Functions functions;
  rpc::add_module(functions, "model",
                  [](int seed) { return std::make_shared<Model>(seed); });
  return functions;
}

// test_remote.py starts this, as the owner for a Python trainer.
TEST(Checkpoint, ServesALaunchedJob) {
  if (!rpc::is_available()) {
    GTEST_SKIP() << "needs RPC";
  }
  EXPECT_NO_THROW(rpc::Agent("owner", model_functions()).shutdown());
}

TEST(Checkpoint, AnOwnerTakesOverFromAFusedJobAndHandsBack) {
  if (!rpc::is_available()) {
    GTEST_SKIP() << "needs RPC";
  }
  const Scratch scratch;
  spawn(3, [&](Group world) {
    Trainer trainer(world, 0);
    trainer.train_until(2);
    checkpoint::save(trainer.state(), scratch.path, world);
  });
  const rpc::test::Job job(2, model_functions());
  {
    const rpc::RemoteModule remote(job[0], "worker1", "model", 1);
    auto params = remote.remote_parameters();
    DistributedOptimizer optimizer(params, NAdam{});
    const checkpoint::State state{{"model", remote}, {"optimizer", optimizer}};
    checkpoint::load(state, scratch.path);
    const autograd::Context context(job[0]);
    autograd::backward(job[0], context.id(),
                       {remote.forward(inputs(2)).square().mean()});
    optimizer.step(context.id());
    checkpoint::save(state, scratch.path);

    checkpoint::save({{"params", params}}, scratch.path / "other");
    const Value saved = checkpoint::read(scratch.path / "other").at("params");
    EXPECT_TRUE(
        saved.as<std::vector<at::Tensor>>()[0].equal(params[0].to_here()));
  }
  EXPECT_TRUE(job.drains());
  spawn(2, [&](Group world) {
    Trainer trainer(world, 2);
    trainer.scheduler.set_steps(3);
    checkpoint::load(
        {{"model", trainer.model}, {"optimizer", trainer.optimizer}},
        scratch.path, world);
    trainer.train_until(5);
    EXPECT_TRUE(trainer.model->weights().allclose(unbroken(5), 1e-10, 1e-12));
  });
}

}  // namespace
}  // namespace costep::testing
