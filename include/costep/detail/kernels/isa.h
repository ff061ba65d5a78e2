#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace costep::kernels {

/// The builds of the CPU kernels. All give the same bits.
enum class Isa : std::uint8_t { kPortable, kAvx2, kAvx512 };

/// "portable", "avx2" or "avx512".
std::string_view name_of(Isa isa);

/// The builds that this processor can run, the fastest last.
std::vector<Isa> supported_isas();

/// The build that COSTEP_ISA names, or else the fastest.
Isa choose_isa();

/// Whether COSTEP_ISA=aten asks optimizers to use ATen operations on the CPU.
bool aten_requested();

}  // namespace costep::kernels
