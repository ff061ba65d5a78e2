#include "costep/kernels/driver.h"

#include <ATen/Parallel.h>
#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <deque>
#include <numeric>
#include <stdexcept>
#include <vector>

#include "costep/detail/kernels/targets.h"

namespace costep::kernels {
namespace {

/// The fewest elements that are worth waking a thread for.
constexpr std::int64_t kGrain = 32768;

/// Consecutive pieces of spans that hold about kGrain elements together.
struct Tasks {
  std::vector<Span> pieces;
  std::vector<std::size_t> starts{0};  // of each task in `pieces`, then the end

  Tasks(Format format, std::span<const Span> spans,
        const std::optional<Coding>& coding = {}) {
    std::int64_t filled = 0;
    for (const Span& span : spans) {
      for (std::int64_t at = 0; at < span.size; at += kGrain) {
        const std::int64_t end = std::min(span.size, at + kGrain);
        pieces.push_back(coding ? coding->slice(span, format, at, end)
                                : span.slice(format, at, end));
        filled += pieces.back().size;
        if (filled >= kGrain) {
          starts.push_back(pieces.size());
          filled = 0;
        }
      }
    }
    if (filled > 0) {
      starts.push_back(pieces.size());
    }
  }

  /// Calls `work(begin, end)` on ranges of pieces, in ATen's pool.
  void run(c10::function_ref<void(std::size_t, std::size_t)> work) const {
    in_parallel(std::ssize(starts) - 1,
                [&](std::int64_t begin, std::int64_t end) {
                  work(starts[begin], starts[end]);
                });
  }
};

}  // namespace

// at::parallel_for is inline and would run serially unless this library were
// built with LibTorch's own OpenMP runtime. The C entry point is not.
void in_parallel(std::int64_t count,
                 c10::function_ref<void(std::int64_t, std::int64_t)> work) {
  const auto call = [](std::int64_t begin, std::int64_t end, void* context) {
    (*static_cast<decltype(work)*>(context))(begin, end);
  };
  if (torch_parallel_for(0, count, 1, call, &work) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error("ATen's thread pool failed to run a kernel");
  }
}

void share_out(Format format, const std::optional<Coding>& coding,
               std::span<const Span> spans,
               c10::function_ref<void(std::span<const Span>)> work) {
  if (at::get_num_threads() == 1) {
    work(spans);
    return;
  }
  const Tasks tasks(format, spans, coding);
  tasks.run([&](std::size_t begin, std::size_t end) {
    work(std::span(tasks.pieces).subspan(begin, end - begin));
  });
}

bool any_overlap(Format format, std::span<const Span> spans) {
  using Range = std::pair<std::uintptr_t, std::uintptr_t>;
  const auto range_of = [bytes = param_bytes(format)](const Span& span) {
    const auto start = reinterpret_cast<std::uintptr_t>(span.param);
    return Range(start, start + static_cast<std::uintptr_t>(span.size * bytes));
  };
  if (spans.size() < 2) {
    return false;
  }
  // Steps repeat their addresses, and comparing them is cheaper than sorting.
  constexpr std::size_t kRemembered = 32;
  thread_local std::deque<std::vector<Range>> disjoint;
  if (std::ranges::any_of(disjoint, [&](const std::vector<Range>& known) {
        return std::ranges::equal(known, spans, {}, {}, range_of);
      })) {
    return false;
  }
  std::vector<Range> ranges(spans.size());
  std::ranges::transform(spans, ranges.begin(), range_of);
  std::vector<Range> sorted = ranges;
  std::erase_if(sorted,
                [](const Range& range) { return range.first == range.second; });
  std::ranges::sort(sorted);
  if (std::ranges::adjacent_find(sorted, [](const Range& a, const Range& b) {
        return a.second > b.first;
      }) != sorted.end()) {
    return true;
  }
  disjoint.push_front(std::move(ranges));
  disjoint.resize(std::min(disjoint.size(), kRemembered));
  return false;
}

double squared_norm(Isa isa, Format format, double scale,
                    std::span<const Span> spans) {
  const Tasks tasks(format, spans);
  std::vector<double> sums(tasks.pieces.size());
  tasks.run([&](std::size_t begin, std::size_t end) {
    for (std::size_t i = begin; i < end; ++i) {
      const Span& piece = tasks.pieces[i];
      sums[i] = with_types(format, [&]<class P, class S>(P, S) {
        return with_target(isa, [&](auto target) {
          return squared_norm(target, static_cast<const P*>(piece.grad),
                              static_cast<Compute<P>>(scale), piece.size);
        });
      });
    }
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace costep::kernels
