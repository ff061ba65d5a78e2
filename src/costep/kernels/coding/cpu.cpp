#include "costep/kernels/coding/cpu.h"

#include <utility>

#include "costep/detail/kernels/targets.h"

namespace costep::kernels {

// Each instruction set has its own way to widen one vector of bytes, and to
// narrow four.

namespace portable {
#define COSTEP_TARGET

inline Words load_bytes(const std::byte* from) {
  const auto* bytes = reinterpret_cast<const std::uint8_t*>(from);
  return Words{bytes[0], bytes[1], bytes[2], bytes[3]};
}
inline void store_bytes(std::byte* to, const Words* words) {
  for (int i = 0; i < 16; ++i) {
    to[i] = static_cast<std::byte>(words[i / 4][i % 4]);
  }
}

#include "costep/kernels/coding/loops.inc"
}  // namespace portable

#ifdef __x86_64__

namespace avx2 {
#define COSTEP_TARGET COSTEP_AVX2

COSTEP_TARGET inline Words load_bytes(const void* from) {
  return reinterpret_cast<Words>(
      _mm256_cvtepu8_epi32(_mm_loadl_epi64(static_cast<const __m128i*>(from))));
}
COSTEP_TARGET inline void store_bytes(void* to, const Words* words) {
  const auto* in = reinterpret_cast<const __m256i*>(words);
  const __m256i bytes = _mm256_packus_epi16(_mm256_packus_epi32(in[0], in[1]),
                                            _mm256_packus_epi32(in[2], in[3]));
  _mm256_storeu_si256(static_cast<__m256i*>(to),
                      _mm256_permutevar8x32_epi32(
                          bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}

#include "costep/kernels/coding/loops.inc"
}  // namespace avx2

namespace avx512 {
#define COSTEP_TARGET COSTEP_AVX512

COSTEP_TARGET inline Words load_bytes(const void* from) {
  return reinterpret_cast<Words>(
      _mm512_cvtepu8_epi32(_mm_loadu_si128(static_cast<const __m128i*>(from))));
}
COSTEP_TARGET inline void store_bytes(void* to, const Words* words) {
  for (int i = 0; i < 4; ++i) {
    _mm_storeu_si128(static_cast<__m128i*>(to) + i,
                     _mm512_cvtepi32_epi8(reinterpret_cast<__m512i>(words[i])));
  }
}

#include "costep/kernels/coding/loops.inc"
}  // namespace avx512

#endif

namespace {

constexpr std::int64_t kTile = 8 * std::int64_t{kBlock};

/// A block that is filled up with zeros, for the end of a tensor.
struct Padded {
  alignas(64) std::array<float, kBlock> values{};
  alignas(64) std::array<std::byte, 2 * std::size_t{kBlock}> stored{};
};

/// Asks for the operands of the next tile while this one is being converted, so
/// that memory and arithmetic overlap.
class Lookahead {
 public:
  Lookahead() = default;

  /// `calls` of fetch_some() are to cover all of `next`.
  Lookahead(const Span& next, Format format, const Coding& coding,
            std::int64_t calls) {
    const auto add = [&](const void* start, std::int64_t bytes) {
      if (start != nullptr) {
        streams_[count_++] = {start, (bytes / calls + kLine - 1) / kLine};
      }
    };
    add(next.param, next.size * param_bytes(format));
    add(next.grad, next.size * param_bytes(format));
    add(next.master, next.size * state_bytes(format));
    for (int k = 0; k < kMaxSlots; ++k) {
      add(next.slots[k], coding.slots[k].bytes(next.size));
    }
  }

  void fetch_some() {
    for (auto& [at, lines] : std::span(streams_).first(count_)) {
      for (std::int64_t line = 0; line < lines; ++line) {
        __builtin_prefetch(std::exchange(at, displace(at, kLine)), 0, 2);
      }
    }
  }

 private:
  static constexpr std::int64_t kLine = 64;

  std::array<std::pair<const void*, std::int64_t>, kMaxSlots + 3> streams_{};
  std::size_t count_ = 0;
};

void widen_run(Isa isa, Cell cell, const void* from, float* to,
               std::int64_t count, Lookahead& ahead) {
  const auto* in = static_cast<const std::byte*>(from);
  with_target(isa, [&](auto target) {
    for (; count >= kBlock; count -= kBlock, to += kBlock) {
      ahead.fetch_some();
      widen_block(target, cell.storage, in, to);
      in += cell.bytes(kBlock);
    }
    if (count > 0) {
      Padded end;
      std::copy_n(in, cell.bytes(count), end.stored.data());
      widen_block(target, cell.storage, end.stored.data(), end.values.data());
      std::copy_n(end.values.data(), count, to);
    }
  });
}

void narrow_run(Isa isa, Cell cell, const float* from, void* to,
                std::int64_t count, Dither dither, Lookahead& ahead) {
  auto* out = static_cast<std::byte*>(to);
  with_target(isa, [&](auto target) {
    const auto block = [&](const float* values, std::byte* stored) {
      cell.is_stochastic
          ? narrow_block<true>(target, cell.storage, values, stored, dither)
          : narrow_block<false>(target, cell.storage, values, stored, dither);
      dither.position += kBlock;
    };
    for (; count >= kBlock; count -= kBlock, from += kBlock) {
      ahead.fetch_some();
      block(from, out);
      out += cell.bytes(kBlock);
    }
    if (count > 0) {
      Padded end;
      std::copy_n(from, count, end.values.data());
      block(end.values.data(), end.stored.data());
      std::copy_n(end.stored.data(), cell.bytes(count), out);
    }
  });
}

}  // namespace

void widen(Isa isa, Cell cell, const void* from, float* to,
           std::int64_t count) {
  Lookahead none;
  widen_run(isa, cell, from, to, count, none);
}

void narrow(Isa isa, Cell cell, const float* from, void* to, std::int64_t count,
            Dither dither) {
  Lookahead none;
  narrow_run(isa, cell, from, to, count, dither, none);
}

void update_coded(Isa isa, Format format, const Coding& coding,
                  const Span& span,
                  c10::function_ref<void(Format, const Span&)> update) {
  // Equal offsets into 4 KiB pages would look like conflicts to the processor.
  alignas(64) std::array<std::array<float, kTile + 80>, kMaxSlots + 2> buffers;
  float* const param = buffers[kMaxSlots].data();
  float* const grad = buffers[kMaxSlots + 1].data();
  const bool stages_param = span.master == nullptr && format != Format::kFloat;
  const auto is_staged = [&](int k) {
    return span.slots[k] != nullptr &&
           coding.slots[k].storage != Storage::kFloat;
  };
  std::int64_t conversions = stages_param ? 3 : 0;
  for (int k = 0; k < kMaxSlots; ++k) {
    conversions += is_staged(k) ? 2 : 0;
  }
  const auto tile_at = [&](std::int64_t at) {
    return coding.slice(span, format, at,
                        std::clamp(span.size, at, at + kTile));
  };
  for (std::int64_t at = 0; at < span.size; at += kTile) {
    const Span stored = tile_at(at);
    Lookahead ahead(tile_at(at + kTile), format, coding,
                    std::max<std::int64_t>(conversions, 1) * (kTile / kBlock));
    Span tile = stored;
    for (int k = 0; k < kMaxSlots; ++k) {
      if (is_staged(k)) {
        tile.slots[k] = buffers[k].data();
        widen_run(isa, coding.slots[k], stored.slots[k], buffers[k].data(),
                  tile.size, ahead);
      }
    }
    if (stages_param) {
      widen_run(isa, coding.param, stored.param, param, tile.size, ahead);
      widen_run(isa, coding.param, stored.grad, grad, tile.size, ahead);
      tile.param = param;
      tile.grad = grad;
    }
    update(stages_param ? Format::kFloat : format, tile);
    for (int k = 0; k < kMaxSlots; ++k) {
      if (is_staged(k)) {
        narrow_run(isa, coding.slots[k], buffers[k].data(), stored.slots[k],
                   tile.size, {tile.position, key_of_slot(tile.key, k)}, ahead);
      }
    }
    if (stages_param) {
      narrow_run(isa, coding.param, param, stored.param, tile.size,
                 {tile.position, tile.key}, ahead);
    }
  }
}

}  // namespace costep::kernels
