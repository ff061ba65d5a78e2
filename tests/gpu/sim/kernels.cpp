// costep's GPU kernels on the simulated machine: the code that nvcc compiles,
// in a loop over blocks and threads.

#include "costep/kernels/gpu/built_in.h"
#include "tests/gpu/sim/machine.h"
#include "tests/kernels/host_launch.h"

namespace costep::kernels::gpu {
namespace {

/// Turns the addresses that one launch uses into the host's.
struct Reach {
  Queue queue;

  template <class T>
  T* operator()(T* address, std::int64_t bytes = sizeof(T)) const {
    const auto stream = reinterpret_cast<std::intptr_t>(queue.stream);
    return static_cast<T*>(sim::touch(address, bytes, !std::is_const_v<T>,
                                      static_cast<int>(stream)));
  }

  Terms terms(Terms terms) const {
    terms.divisor = (*this)(terms.divisor);
    terms.found_inf = (*this)(terms.found_inf);
    return terms;
  }

  std::vector<Span> spans(Format format, std::span<const Span> given,
                          bool updated,
                          const std::optional<Coding>& coding = {}) const {
    std::vector<Span> spans(given.begin(), given.end());
    for (Span& span : spans) {
      span.grad = (*this)(span.grad, span.size * param_bytes(format));
      const std::int64_t size = updated ? span.size : 0;
      span.param = (*this)(span.param, size * param_bytes(format));
      span.master = (*this)(span.master, size * state_bytes(format));
      for (int k = 0; k < kMaxSlots; ++k) {
        span.slots[k] =
            (*this)(span.slots[k], coding ? coding->slots[k].bytes(size)
                                          : size * state_bytes(format));
      }
    }
    return spans;
  }
};

class Simulated final : public Runtime {
 public:
  bool has(const std::type_info& type) const override {
    return kernels_.has(type);
  }

  void update(Queue queue, const std::type_info& type, const void* rule,
              Format format, const Orders& orders,
              std::span<const Span> spans) const override {
    const Reach reach{queue};
    std::vector<Span> reached = reach.spans(format, spans, true, orders.coding);
    reached.back().size -= sim::kernels_are_broken ? 1 : 0;
    kernels_.update(queue, type, rule, format,
                    {orders.scaling, orders.verdict, reach(orders.on_device),
                     orders.coding},
                    reached);
  }

  void sum_squares(Queue queue, Format format, const Terms& terms,
                   std::span<const Span> spans, double* sums) const override {
    const Reach reach{queue};
    kernels_.sum_squares(queue, format, reach.terms(terms),
                         reach.spans(format, spans, false),
                         reach(sums, count_sums(spans) * sizeof(double)));
  }

  void judge(Queue queue, const Terms& terms, const Sums& sums,
             Verdict* verdict) const override {
    const Reach reach{queue};
    const std::int64_t bytes = (sums.clipped + sums.other) * sizeof(double);
    kernels_.judge(queue, reach.terms(terms),
                   {reach(sums.first, bytes), sums.clipped, sums.other},
                   reach(verdict));
  }

 private:
  BuiltIn<HostLaunch> kernels_;
};

}  // namespace
}  // namespace costep::kernels::gpu

int costep::sim::launch_count() { return kernels::gpu::HostLaunch::count; }

const costep::kernels::gpu::Runtime* costep_gpu_runtime() {
  static const costep::kernels::gpu::Simulated runtime;
  return &runtime;
}
