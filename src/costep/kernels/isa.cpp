#include "costep/detail/kernels/isa.h"

#include <string>

#include "costep/base/environment.h"
#include "costep/error.h"

namespace costep::kernels {
namespace {

std::string requested_isa() { return costep::detail::variable("COSTEP_ISA"); }

}  // namespace

std::string_view name_of(Isa isa) {
  switch (isa) {
    case Isa::kAvx512:
      return "avx512";
    case Isa::kAvx2:
      return "avx2";
    default:
      return "portable";
  }
}

std::vector<Isa> supported_isas() {
  std::vector<Isa> isas{Isa::kPortable};
#ifdef __x86_64__
  // Every processor with AVX2 has F16C, which not every compiler can query.
  if (__builtin_cpu_supports("avx2")) {
    isas.push_back(Isa::kAvx2);
  }
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    isas.push_back(Isa::kAvx512);
  }
#endif
  return isas;
}

bool aten_requested() { return requested_isa() == "aten"; }

Isa choose_isa() {
  const std::vector<Isa> isas = supported_isas();
  const std::string request = requested_isa();
  if (request.empty() || aten_requested()) {
    return isas.back();
  }
  std::string choices;
  for (const Isa isa : isas) {
    if (name_of(isa) == request) {
      return isa;
    }
    choices.append(name_of(isa)).append(", ");
  }
  detail::refuse("COSTEP_ISA is '", request, "', but this processor runs only ",
                 choices, "or aten");
}

}  // namespace costep::kernels
