#include "costep/elastic/training.h"

#include <ATen/Context.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/hash.h>

#include <cmath>
#include <unordered_set>

#include "costep/base/log.h"
#include "costep/checkpoint/io/distributed.h"
#include "costep/comm/bootstrap/leaders.h"
#include "costep/comm/spawn.h"

namespace costep::elastic::detail {
namespace {

namespace parts = checkpoint::detail;

/// The entry that says before which step a state stands.
constexpr const char* kIndexEntry = "elastic_step";

/// The share of the time that snapshots take by default.
constexpr double kSnapshotShare = 0.03;

/// An earlier epoch's rank may be frozen with the directory's lock.
Communicator without_turns(Communicator comm) {
  comm.takes_turns = false;
  return comm;
}

std::string counted(std::int64_t count, const char* noun) {
  return c10::str(count, " ", noun, count == 1 ? "" : "s");
}

bool is_finite(const at::Tensor& weight) {
  const std::optional<parts::LocalPart> part = parts::local_part_of(weight);
  const at::Tensor own = (part ? part->tensor : weight).detach();
  return own.layout() != at::kStrided || own.element_size() == 1 ||
         own.isfinite().all().is_nonzero();
}

/// The paths of the trainable weights that hold an infinity or a NaN.
std::set<std::string> nonfinite_weights(const parts::Survey& survey) {
  std::set<std::string> paths;
  for (const auto& [path, weight] : survey.weights) {
    if (weight.requires_grad() && !is_finite(weight)) {
      paths.insert(path);
    }
  }
  return paths;
}

}  // namespace

checkpoint::State Training::entries() {
  checkpoint::State state = program_.entries();
  state.emplace_back(kIndexEntry, index_);
  return state;
}

/// Returns whether build() has used the weights of the last state again. Those
/// may have gradients of the step that failed.
bool Training::adopt_weights() {
  const auto earlier = std::exchange(weights_, {});
  bool is_reused = false;
  const parts::Survey survey = parts::survey_of(*parts::dict_part(entries()));
  std::unordered_set<c10::Device> gpus;
  for (const auto& [path, weight] : survey.weights) {
    if (weight.is_cuda()) {
      gpus.insert(weight.device());
    }
    if (earlier.contains(*weights_.emplace(weight.getIntrusivePtr()).first)) {
      weight.mutable_grad().reset();
      is_reused = true;
    }
  }
  if (options_.directory && !is_reused) {
    built_nonfinite_ = nonfinite_weights(survey);
  }
  generators_ = {{default_generator(), default_generator().current_seed()}};
  for (const c10::Device gpu : gpus) {
    const at::Generator& generator = at::globalContext().defaultGenerator(gpu);
    generators_.push_back({generator, generator.current_seed()});
  }
  return is_reused;
}

/// A step that is repeated must draw the same numbers, and a recovery must not
/// start them over. Ranks that were seeded alike still draw alike. Without a
/// `step`, the generators get their own seeds back.
void Training::seed_generators(std::optional<std::int64_t> step) {
  for (auto& [generator, seed] : generators_) {
    // The CPU's generator uses only the low 32 bits, so all are mixed.
    const auto& mix = c10::twang_mix64;
    const std::scoped_lock lock(generator.mutex());
    generator.set_current_seed(step ? mix(mix(seed) + *step) : seed);
  }
}

/// That of the directory's checkpoint, or -1.
std::int64_t Training::saved_index(const Communicator& comm) const {
  std::int64_t index = -1;
  comm.together([&] {
    if (comm.leads() && options_.directory &&
        checkpoint::exists(*options_.directory)) {
      index = parts::read(*options_.directory, {{kIndexEntry}}, std::nullopt,
                          without_turns(Communicator()))
                  .at(kIndexEntry)
                  .as<std::int64_t>();
    }
  });
  return std::stoll(comm.broadcast(std::to_string(index)));
}

void Training::resume(const Epoch& epoch, const Group& group, bool only_saves) {
  seed_generators(std::nullopt);
  program_.build(group);
  const Communicator comm = without_turns(Communicator(group));
  const auto make_state = [this] { return entries(); };
  bool is_reused = false;
  comm.together([&] { is_reused = adopt_weights(); });
  group.all_reduce(at::from_blob(&reached_, {1}, at::kLong), ReduceOp::kMax);
  const std::int64_t saved = saved_index(comm);
  const char* source = "";
  if (!snapshots_.restore(make_state, saved, comm)) {
    index_ = 0;
    source = reached_ > 0 || epoch.has_lost ? ", since no snapshot has survived"
                                            : "";
    if (saved >= 0) {
      parts::load(make_state, options_.directory.value(), comm);
      source = ", from the checkpoint";
    } else if (reached_ > 0 && comm.any(is_reused)) {
      throw Error(
          "no snapshot has survived, and the job cannot start anew, since "
          "build() returns weights that have been trained; make the model in "
          "build(), or give the job a directory");
    }
  }
  if (index_ > steps_) {
    costep::detail::refuse("elastic::run: steps is ", steps_,
                           ", but the checkpoint has taken ", index_);
  }
  if (saved < 0) {  // an early save shows whether the directory can be written
    saved_at_ = Clock::now() - options_.save_every;
  }
  const std::int64_t repeated = std::max<std::int64_t>(reached_ - index_, 0);
  const std::string news =
      epoch.number > 1 && !epoch.news.empty() ? epoch.news + "; " : "";
  if (comm.leads() && only_saves) {
    costep::detail::log_line(c10::str(news, "the job saves step ", index_,
                                      source, " before a rank stops"));
  } else if (comm.leads() && (epoch.number > 1 || index_ > 0)) {
    costep::detail::log_line(c10::str(
        news, "training goes on with ", counted(group.size(), "rank"),
        " at step ", index_, source,
        // Newcomers alone do not know how far the job had come.
        reached_ > 0 ? ", and repeats " + counted(repeated, "step") : ""));
  }
  reached_ = index_;
}

Training::Orders Training::take_snapshot(
    const Group& group, const std::vector<int>& hosts,
    std::optional<Clock::duration> step_time) {
  const Clock::time_point start = Clock::now();
  snapshots_.take([this] { return entries(); }, index_, Communicator(group),
                  hosts, options_.copies);
  // One that has met new memory, or a late rank, says little about the next.
  const Clock::duration cost = Clock::now() - start;
  const std::chrono::duration<double> usual =
      std::min(cost, std::exchange(last_cost_, cost));
  if (step_time) {
    interval_ = 1 + std::llround(usual / (kSnapshotShare * *step_time));
  }
  Orders orders{options_.snapshot_every.value_or(interval_),
                start - saved_at_ >= options_.save_every,
                group.rank() == 0 && roster_.has_arrivals()};
  group.broadcast(at::from_blob(&orders, {sizeof orders}, at::kByte), 0);
  return orders;
}

bool Training::has_diverged(const Communicator& comm) {
  std::set<std::string> paths;
  comm.together([&] {
    paths = nonfinite_weights(parts::survey_of(*parts::dict_part(entries())));
  });
  return comm.any(!std::ranges::includes(built_nonfinite_, paths));
}

bool Training::save(const Group& group) {
  if (!options_.directory) {
    return false;
  }
  const Communicator comm = without_turns(Communicator(group));
  const bool saves = !has_diverged(comm);
  if (saves) {
    const auto attempt = [&] {
      parts::save([this] { return entries(); }, options_.directory.value(),
                  comm);
    };
    try {
      attempt();
    } catch (const checkpoint::CheckpointError&) {
      attempt();  // a rank that has just woken may have removed the draft
    }
  } else if (comm.leads()) {
    costep::detail::log_line(
        c10::str("step ", index_,
                 " is not saved, since weights have become "
                 "infinite or NaN; the last checkpoint stays"));
  }
  saved_at_ = Clock::now();
  return saves;
}

Ending Training::train(const Group& group, Watch& watch) {
  const std::vector<int> hosts = costep::detail::host_leaders(group);
  const Interrupt alarm = watch.alarm();
  std::optional<Clock::duration> step_time;
  while (index_ < steps_) {
    const Orders orders = take_snapshot(group, hosts, step_time);
    alarm();
    if (orders.saves != 0) {
      save(group);
    }
    if (orders.admits != 0) {
      return {Ending::kChange};
    }
    const Clock::time_point start = Clock::now();
    const std::int64_t count = std::min(orders.interval, steps_ - index_);
    for (std::int64_t taken = 0; taken < count; ++taken) {
      seed_generators(index_);
      program_.step(index_, group);
      reached_ = ++index_;
      furthest_ = std::max(furthest_, index_);
      watch.note_progress();
      alarm();
      options_.group.interrupt();
    }
    step_time = std::max((Clock::now() - start) / count, Clock::duration(1));
  }
  save(group);
  group.barrier();
  return {Ending::kDone};
}

}  // namespace costep::elastic::detail
