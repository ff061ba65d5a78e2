// Everything that is built once per instruction set.

/// Selects this namespace's loops by argument-dependent lookup.
struct Target {};

// clang-format off
#include "costep/detail/kernels/vec.inc"
#include "costep/detail/kernels/sum.inc"
#include "costep/detail/kernels/update.inc"
// clang-format on

#undef COSTEP_TARGET
