#pragma once

#include "costep/kernels/gpu/norm.h"
#include "costep/kernels/gpu/update.h"
#include "costep/rules/adadelta.h"
#include "costep/rules/adagrad.h"
#include "costep/rules/adam.h"
#include "costep/rules/adamax.h"
#include "costep/rules/asgd.h"
#include "costep/rules/nadam.h"
#include "costep/rules/radam.h"
#include "costep/rules/rmsprop.h"
#include "costep/rules/rprop.h"
#include "costep/rules/sgd.h"

namespace costep::kernels::gpu {

/// The kernels of `Rules`, started by `Launch(queue)(kernel, blocks)`.
template <class Launch, class... Rules>
class RuntimeOf final : public Runtime {
 public:
  bool has(const std::type_info& type) const override {
    return ((type == typeid(Rules)) || ...);
  }

  void update(Queue queue, const std::type_info& type, const void* rule,
              Format format, const Orders& orders,
              std::span<const Span> spans) const override {
    const Launch launch(queue);
    const auto if_it_is = [&]<class Rule>(const Rule* typed) {
      if (type == typeid(Rule)) {
        gpu::update(*typed, format, orders, spans, launch);
      }
    };
    (if_it_is(static_cast<const Rules*>(rule)), ...);
  }

  void sum_squares(Queue queue, Format format, const Terms& terms,
                   std::span<const Span> spans, double* sums) const override {
    gpu::sum_squares(format, terms, spans, sums, Launch(queue));
  }

  void judge(Queue queue, const Terms& terms, const Sums& sums,
             Verdict* verdict) const override {
    const Launch launch(queue);
    launch(JudgeKernel{terms, sums, verdict}, 1);
  }
};

/// Every built-in rule that works on single elements of dense gradients.
template <class Launch>
using BuiltIn = RuntimeOf<Launch, Adadelta, Adagrad, Adam, Adamax, AdamW, ASGD,
                          NAdam, RAdam, RMSprop, Rprop, SGD>;

}  // namespace costep::kernels::gpu
