// Every collective on every back end, against the same sum done in one place.

#include <latch>

#include "tests/comm/fixture.h"

namespace costep::testing {
namespace {

/// Where a test's tensors lie.
enum class Memory : std::uint8_t { kDense, kColumn, kArena };

/// Copies tensors into one kind of memory, and checks what lies around them.
class Placer {
 public:
  Placer(const Group& group, Memory memory)
      : memory_(memory),
        block_(group.allocate(memory == Memory::kArena ? 8 << 20 : 0)),
        used_(64 * group.rank()) {}
  Placer(const Placer&) = delete;
  Placer& operator=(const Placer&) = delete;

  ~Placer() {
    for (const at::Tensor& matrix : matrices_) {
      EXPECT_TRUE(matrix.slice(1, 0, 3, 2).eq(-7).all().item<bool>())
          << "a neighbouring column changed";
    }
  }

  at::Tensor operator()(const at::Tensor& values) {
    if (memory_ == Memory::kArena) {
      return block_
          .tensor(std::exchange(used_, used_ + 4 * values.numel()),
                  values.sizes(), at::kFloat)
          .copy_(values);
    }
    if (memory_ == Memory::kColumn) {
      return matrices_.emplace_back(at::full({values.numel(), 3}, -7.0))
          .select(1, 1)
          .copy_(values);
    }
    return values.clone();
  }

  at::Tensor blank(std::int64_t count) {
    return (*this)(at::full({count}, 0.5));
  }

 private:
  Memory memory_;
  SharedBlock block_;
  std::int64_t used_;
  Tensors matrices_;
};

class Conformance : public EveryWorld {
 protected:
  /// Runs `check` with empty, tiny, one-chunk and many-chunk tensors in each
  /// kind of memory.
  static void sweep(
      const std::function<void(const Group&, Placer&, std::int64_t)>& check) {
    on_ranks([&](Group group) {
      for (const Memory memory :
           {Memory::kDense, Memory::kColumn, Memory::kArena}) {
        Placer place(group, memory);
        for (const std::int64_t count : {0, 1, 37, 2503}) {
          SCOPED_TRACE(c10::str("rank ", group.rank(), ", memory ",
                                static_cast<int>(memory), ", count ", count));
          check(group, place, count);
        }
      }
    });
  }

  static at::Tensor sum(const Group& group, std::int64_t count, int salt = 0) {
    return at::stack(
               each_rank(group, [&](int r) { return sample(r + salt, count); }))
        .sum(0);
  }
};

TEST_P(Conformance, AllReduce) {
  sweep([](const Group& group, Placer& place, std::int64_t count) {
    const at::Tensor x = place(sample(group.rank(), count));
    group.all_reduce(x);
    EXPECT_TRUE(same(x, sum(group, count)));
    const at::Tensor y = place(sample(group.rank(), count) * group.size());
    group.all_reduce(y, ReduceOp::kAvg);
    EXPECT_TRUE(same(y, sum(group, count)));
  });
}

TEST_P(Conformance, BroadcastAndReduce) {
  sweep([](const Group& group, Placer& place, std::int64_t count) {
    for (const int root : {0, group.size() - 1}) {
      const at::Tensor x = place(sample(group.rank(), count));
      group.reduce(x, root);
      EXPECT_TRUE(same(x, group.rank() == root ? sum(group, count)
                                               : sample(group.rank(), count)));
      group.broadcast(x, root);
      EXPECT_TRUE(same(x, sum(group, count)));
    }
  });
}

TEST_P(Conformance, AllGather) {
  sweep([](const Group& group, Placer& place, std::int64_t count) {
    const at::Tensor whole = place.blank(count * group.size());
    const at::Tensor expected =
        at::cat(each_rank(group, [&](int r) { return sample(r, count); }));
    group.all_gather_single(whole, place(sample(group.rank(), count)));
    EXPECT_TRUE(same(whole, expected));

    const at::Tensor own = whole.fill_(0)
                               .narrow(0, group.rank() * count, count)
                               .copy_(sample(group.rank(), count));
    group.all_gather_single(whole, own);
    EXPECT_TRUE(same(whole, expected)) << "in place";

    const auto uneven = [&](int r) { return sample(r, count * (r % 3)); };
    const Tensors parts =
        each_rank(group, [&](int r) { return place.blank(count * (r % 3)); });
    group.all_gather(parts, place(uneven(group.rank())));
    EXPECT_TRUE(same(at::cat(parts), at::cat(each_rank(group, uneven))));
  });
}

TEST_P(Conformance, ReduceScatter) {
  sweep([](const Group& group, Placer& place, std::int64_t count) {
    const std::int64_t total = count * group.size();
    const at::Tensor expected =
        sum(group, total).narrow(0, group.rank() * count, count);
    const at::Tensor whole = place(sample(group.rank(), total));
    const at::Tensor part = place.blank(count);
    group.reduce_scatter_single(part, whole);
    EXPECT_TRUE(same(part, expected));
    EXPECT_TRUE(same(whole, sample(group.rank(), total)));

    const at::Tensor first = whole.mul_(group.size()).narrow(0, 0, count);
    group.reduce_scatter_single(first, whole, ReduceOp::kAvg);
    EXPECT_TRUE(same(first, expected)) << "into the input";

    const at::Tensor own = place.blank(count * (group.rank() % 3));
    group.reduce_scatter(
        own, each_rank(group, [&](int r) {
          return place(sample(group.rank() + r, count * (r % 3)));
        }));
    EXPECT_TRUE(same(own, sum(group, own.numel(), group.rank())));
  });
}

TEST_P(Conformance, GatherAndScatter) {
  sweep([](const Group& group, Placer& place, std::int64_t count) {
    const int root = group.size() / 2;
    const Tensors parts =
        group.rank() == root
            ? each_rank(group, [&](int r) { return place.blank(count + r); })
            : Tensors();
    group.gather(parts, place(sample(group.rank(), count + group.rank())),
                 root);
    for (int r = 0; r < std::ssize(parts); ++r) {
      EXPECT_TRUE(same(parts[r], sample(r, count + r)));
      parts[r].neg_();
    }
    const at::Tensor own = place.blank(count + group.rank());
    group.scatter(own, parts, root);
    EXPECT_TRUE(same(own, -sample(group.rank(), count + group.rank())));
  });
}

TEST_P(Conformance, AllToAll) {
  sweep([](const Group& group, Placer& place, std::int64_t count) {
    const int me = group.rank();
    const auto message = [&](int from, int to) {
      return sample(10 * from + to, count * ((from + 2 * to) % 3));
    };
    const Tensors sent =
        each_rank(group, [&](int r) { return place(message(me, r)); });
    const Tensors expected =
        each_rank(group, [&](int r) { return message(r, me); });
    const Tensors received = each_rank(
        group, [&](int r) { return place.blank(expected[r].numel()); });
    group.all_to_all(received, sent);
    EXPECT_TRUE(same(at::cat(received), at::cat(expected)));

    std::vector<std::int64_t> in_splits;
    std::vector<std::int64_t> out_splits;
    for (int r = 0; r < group.size(); ++r) {
      in_splits.push_back(sent[r].numel());
      out_splits.push_back(expected[r].numel());
    }
    const at::Tensor whole = place.blank(at::cat(expected).numel());
    group.all_to_all_single(whole, place(at::cat(sent)), out_splits, in_splits);
    EXPECT_TRUE(same(whole, at::cat(expected)));

    const at::Tensor both = place(sample(me, count * group.size()));
    group.all_to_all_single(both, both);
    EXPECT_TRUE(same(
        both, at::cat(each_rank(
                  group,
                  [&](int r) {
                    return sample(r, both.numel()).narrow(0, me * count, count);
                  }))))
        << "in place";
  });
}

TEST_P(Conformance, Coalesced) {
  sweep([](const Group& group, Placer& place, std::int64_t count) {
    const auto mixed = [&](int r, int parts = 1) {
      return Tensors{place(sample(r, count * parts)),
                     sample(r, 5 * parts, at::kLong),
                     place(sample(r + 1, 3 * parts))};
    };
    const Tensors reduced = mixed(group.rank());
    const Tensors gathered = mixed(-1, group.size());
    const Tensors scattered = mixed(-1);
    const Tensors copied = mixed(group.rank());
    group.all_reduce_coalesced(reduced);
    group.all_gather_single_coalesced(gathered, mixed(group.rank()));
    group.reduce_scatter_single_coalesced(scattered, gathered);
    group.broadcast_coalesced(copied, group.size() - 1);
    for (int i = 0; i < 3; ++i) {
      const Tensors all = each_rank(group, [&](int r) {
        return sample(r + i / 2, reduced[i].numel(), reduced[i].scalar_type());
      });
      EXPECT_TRUE(same(reduced[i], at::stack(all).sum(0)));
      EXPECT_TRUE(same(gathered[i], at::cat(all)));
      EXPECT_TRUE(same(scattered[i], all[group.rank()] * group.size()));
      EXPECT_TRUE(same(copied[i], all.back()));
    }
  });
}

TEST_P(Conformance, MessagesRoundARing) {
  sweep([](const Group& group, Placer& place, std::int64_t count) {
    if (group.size() == 1) {
      EXPECT_THAT([&] { group.send(sample(0, count), 0); },
                  throws<UsageError>("another"));
      return;
    }
    const int next = (group.rank() + 1) % group.size();
    const int previous = (group.rank() + group.size() - 1) % group.size();
    std::vector<Work> sends;
    for (const int i : {0, 1, 2}) {
      sends.push_back(group.isend(place(sample(group.rank() + i, count)), next,
                                  /*tag=*/i / 2));
    }
    // A later tag overtakes, and one tag keeps its order.
    const Tensors received{place.blank(count), place.blank(count),
                           place.blank(count)};
    EXPECT_EQ(group.recv(received[2], Group::kAnySource, 1), previous);
    const Work first = group.irecv(received[0], previous);
    group.recv(received[1], previous);
    first.wait();
    for (const int i : {0, 1, 2}) {
      sends[i].wait();
      EXPECT_TRUE(same(received[i], sample(previous + i, count)));
    }
  });
}

TEST_P(Conformance, MessagesMoveWhileNobodyWaitsForThem) {
  on_ranks([](Group group) {
    const at::Tensor x =
        group.rank() == 0 ? sample(5, 9000) : at::zeros({9000});
    const int last = group.size() - 1;
    const Work work =
        group.rank() == 0 && last > 0 ? group.isend(x, last) : Work();
    if (group.rank() == last && last > 0) {
      group.recv(x, 0);
    }
    group.barrier();
    work.wait();
    EXPECT_EQ(x.equal(sample(5, 9000)),
              group.rank() == 0 || group.rank() == last);
  });
}

TEST_P(Conformance, AsynchronousCallsKeepTheirOrder) {
  on_ranks([](Group group) {
    const at::Tensor x = sample(group.rank(), 3000);
    const at::Tensor strided = x.slice(0, 0, 3000, 2);
    std::atomic<int> callbacks = 0;
    const Work first = group.async([x](const Group& g) { g.all_reduce(x); });
    first.then(
        [&](const std::exception_ptr& error) { callbacks += error ? 0 : 1; });
    group.all_reduce(strided, ReduceOp::kMax);
    EXPECT_TRUE(first.done());
    EXPECT_EQ(callbacks, 1);
    group.async([x](const Group& g) { g.all_reduce(x); }).wait();
    EXPECT_TRUE(same(x, sum(group, 3000) * group.size()));
  });
}

TEST_P(Conformance, ACallbackMayWaitForALaterCall) {
  on_ranks([](Group group) {
    const at::Tensor x = sample(group.rank(), 5);
    std::latch queued(1);
    std::latch called(1);
    const Work first = group.async([&](const Group&) { queued.wait(); });
    const Work second = group.async([x](const Group& g) { g.all_reduce(x); });
    first.then([&](const std::exception_ptr&) {
      second.wait();
      called.count_down();
    });
    queued.count_down();
    called.wait();
    group.barrier();
    EXPECT_TRUE(same(x, sum(group, 5)));
  });
}

TEST_P(Conformance, BarrierWaitsForTheLastRank) {
  auto* arrived = static_cast<std::atomic<int>*>(mmap(
      nullptr, 64, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  on_ranks([&](Group group) {
    std::this_thread::sleep_for(group.rank() == group.size() - 1 ? 30ms : 0ms);
    ++*arrived;
    group.barrier();
    EXPECT_EQ(*arrived, group.size());
  });
  munmap(arrived, 64);
}

TEST_P(Conformance, OverlappingSubgroupsRunAtOnceOnOtherThreads) {
  on_ranks([](Group group) {
    const Group parity = group.split(group.rank() % 2, -group.rank());
    const Group pair = group.split(group.rank() / 2);
    const auto hammer = [&](const Group& subgroup,
                            const std::vector<std::int64_t>& members) {
      for (int i = 0; i < 20; ++i) {
        const at::Tensor all = at::zeros({subgroup.size()}, at::kLong);
        subgroup.all_gather_single(all,
                                   at::full({1}, group.rank() + i, at::kLong));
        EXPECT_TRUE(same(all, at::tensor(members) + i));
      }
    };
    std::vector<std::int64_t> alike;
    std::vector<std::int64_t> beside;
    for (int r = 0; r < group.size(); ++r) {
      if (r % 2 == group.rank() % 2) {
        alike.insert(alike.begin(), r);
      }
      if (r / 2 == group.rank() / 2) {
        beside.push_back(r);
      }
    }
    const std::jthread other(hammer, parity, alike);
    hammer(pair, beside);
  });
}

TEST_P(Conformance, SplitByHost) {
  on_ranks([](Group group) {
    const int hosts = std::get<0>(GetParam()) == Ranks::kTiered ? 2 : 1;
    const Group host = group.split_by_host();
    EXPECT_EQ(host.rank(), group.rank() / hosts);
    EXPECT_EQ(host.size(),
              (group.size() - group.rank() % hosts + hosts - 1) / hosts);
  });
}

TEST_P(Conformance, ARankOutsideASubgroupGetsAnError) {
  on_ranks([](Group group) {
    const Group last = group.new_group({group.size() - 1});
    ASSERT_EQ(last.is_member(), group.rank() == group.size() - 1);
    if (last.is_member()) {
      EXPECT_EQ(last.size(), 1);
    } else {
      EXPECT_THAT([&] { last.barrier(); }, throws<UsageError>("not a member"));
    }
  });
}

INSTANTIATE_TEST_SUITE_P(, Conformance, every_world(), world_name);

}  // namespace
}  // namespace costep::testing
