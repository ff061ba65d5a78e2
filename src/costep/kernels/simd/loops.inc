// Everything that is built once per instruction set.

/// Selects this namespace's loops by argument-dependent lookup.
struct Target {};

// clang-format off
#include "costep/kernels/simd/vec.inc"
#include "costep/kernels/simd/sum.inc"
#include "costep/kernels/simd/update.inc"
// clang-format on

#undef COSTEP_TARGET
