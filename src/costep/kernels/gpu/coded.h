#pragma once

// The kernel that applies a rule under a Coding. A block of threads takes one
// block of elements, and finds their scale in shared memory.

#include <cstring>

#include "costep/detail/kernels/types.h"
#include "costep/kernels/gpu/grid.h"
#include "costep/kernels/gpu/runtime.h"
#include "costep/kernels/scalar.h"

namespace costep::kernels::gpu {
namespace one {
#define COSTEP_TARGET COSTEP_HOST_DEVICE

using Floats = float;
using Words = std::uint32_t;

COSTEP_TARGET inline Words bits_of(Floats x) {
  Words bits = 0;
  memcpy(&bits, &x, sizeof x);
  return bits;
}
COSTEP_TARGET inline Floats from_bits(Words bits) {
  Floats x = 0;
  memcpy(&x, &bits, sizeof x);
  return x;
}
COSTEP_TARGET inline Floats to_real(Words x) { return static_cast<Floats>(x); }
COSTEP_TARGET inline Words to_whole(Floats x) { return static_cast<Words>(x); }
COSTEP_TARGET inline Words constant(Words x) { return x; }
COSTEP_TARGET inline Words below(Words a, Words b) {
  return static_cast<std::int32_t>(a) < static_cast<std::int32_t>(b) ? ~0U : 0;
}
COSTEP_TARGET inline Words least(Words a, Words b) {
  return below(a, b) != 0 ? a : b;
}
COSTEP_TARGET inline Words most(Words a, Words b) {
  return below(a, b) != 0 ? b : a;
}

#include "costep/kernels/coding/arithmetic.inc"

/// The scale of the block that has element `at`. Its codes follow it.
COSTEP_TARGET inline Words* scale_of(void* tensor, std::int64_t at) {
  return static_cast<Words*>(tensor) + at / kBlock * (1 + kBlock / kScaleBytes);
}

COSTEP_TARGET inline std::uint8_t& code_of(void* tensor, std::int64_t at) {
  return reinterpret_cast<std::uint8_t*>(scale_of(tensor, at) + 1)[at % kBlock];
}

COSTEP_TARGET inline float load(Cell cell, void* tensor, std::int64_t at) {
  switch (cell.storage) {
    case Storage::kFloat:
      return static_cast<float*>(tensor)[at];
    case Storage::kBFloat16:
      return static_cast<c10::BFloat16*>(tensor)[at];
    case Storage::kHalf:
      return static_cast<c10::Half*>(tensor)[at];
    case Storage::kSigned:
      return Code<true>::decode(code_of(tensor, at), *scale_of(tensor, at));
    default:
      return Code<false>::decode(code_of(tensor, at), *scale_of(tensor, at));
  }
}

/// `scale` matters only in 8 bits, and is not written.
COSTEP_TARGET inline void store(Cell cell, void* tensor, std::int64_t at,
                                float value, Words noise, Words scale = 0) {
  switch (cell.storage) {
    case Storage::kFloat:
      static_cast<float*>(tensor)[at] = value;
      break;
    case Storage::kBFloat16:
      static_cast<c10::BFloat16*>(tensor)[at] =
          cell.is_stochastic ? dither_bfloat16(value, noise) : value;
      break;
    case Storage::kHalf:
      static_cast<c10::Half*>(tensor)[at] =
          cell.is_stochastic ? dither_half(value, noise) : value;
      break;
    case Storage::kSigned:
      code_of(tensor, at) = Code<true>::encode(value, scale, noise);
      break;
    default:
      code_of(tensor, at) = Code<false>::encode(value, scale, noise);
  }
}

#undef COSTEP_TARGET
}  // namespace one

template <int kSlots, class Update>
struct CodedKernel {
  static constexpr int kParts = 16;  // whose largest sizes are found apart
  static_assert(kThreads == kBlock && kMaxSlots * (kBlock + kParts) <= kWords);

  Update update;
  Orders orders;
  Table table{.chunk_size = kBlock};

  COSTEP_DEVICE void operator()(const auto& block) const {
    const Verdict verdict =
        orders.on_device != nullptr ? *orders.on_device : orders.verdict;
    if (verdict.skipped) {
      return;
    }
    const auto factor = static_cast<float>(orders.scaling.factor(verdict));
    const Chunk chunk = table.chunk_of(block.index());
    one::Words* const values = block.words();  // by slot and thread
    one::Words* const sizes = values + kMaxSlots * kBlock;  // by slot and part
    block.threads([&](int thread) {
      std::array<Scalar<float>, kSlots> state;
      if (thread < chunk.size) {
        apply(chunk.task, chunk.begin + thread, factor, state.data());
      }
      for (int k = 0; k < kSlots; ++k) {
        values[k * kBlock + thread] = one::bits_of(state[k].value);
      }
    });
    block.threads([&](int thread) {
      if (thread < kSlots * kParts) {
        const one::Words* row = values + thread / kParts * kBlock;
        one::Words size = 0;
        for (int at = thread % kParts; at < kBlock; at += kParts) {
          size = one::most(size, one::finite_size_of(one::from_bits(row[at])));
        }
        sizes[thread] = size;
      }
    });
    block.threads([&](int thread) {
      for (int k = 0; k < kSlots && thread < chunk.size; ++k) {
        one::Words scale = 0;
        for (int part = 0; part < kParts; ++part) {
          scale = one::most(scale, sizes[k * kParts + part]);
        }
        store_slot(chunk.task, k, chunk.begin + thread,
                   one::from_bits(values[k * kBlock + thread]), scale);
      }
    });
  }

  static COSTEP_DEVICE one::Words noise_at(const Task& task, std::int64_t at,
                                           one::Words key) {
    return one::noise_of(
        (task.position + static_cast<one::Words>(at)) * one::kSeedStep + key);
  }

  /// Updates one element, and leaves its new state in `state`.
  COSTEP_DEVICE void apply(const Task& task, std::int64_t at, float factor,
                           Scalar<float>* state) const {
    const Cell cell = orders.coding->param;
    auto* const master = static_cast<float*>(task.master);
    Scalar<float> param = one::load(cell, task.param, at);
    if (master != nullptr) {  // as in UpdateKernel
      const float rounded = cell.storage == Storage::kHalf
                                ? float(c10::Half(master[at]))
                                : float(c10::BFloat16(master[at]));
      param = rounded == param.value ? master[at] : param.value;
    }
    for (int k = 0; k < kSlots; ++k) {
      if (task.slots[k] != nullptr) {
        state[k] = one::load(orders.coding->slots[k], task.slots[k], at);
      }
    }
    update(param, Scalar<float>(factor * one::load(cell, task.grad, at)),
           state);
    if (master != nullptr) {
      master[at] = param.value;
    }
    one::store(cell, task.param, at, param.value, noise_at(task, at, task.key));
  }

  COSTEP_DEVICE void store_slot(const Task& task, int k, std::int64_t at,
                                float value, one::Words scale) const {
    if (task.slots[k] == nullptr) {
      return;
    }
    const Cell cell = orders.coding->slots[k];
    if (cell.storage == Storage::kSquares) {
      scale = one::Code<false>::scale_for(scale);
    }
    one::store(cell, task.slots[k], at, value,
               noise_at(task, at, key_of_slot(task.key, k)), scale);
    if (cell.is_coded() && at % kBlock == 0) {
      *one::scale_of(task.slots[k], at) = scale;
    }
  }
};

}  // namespace costep::kernels::gpu
