#include "costep/kernels/factored.h"

#include <numeric>
#include <vector>

#include "costep/detail/kernels/targets.h"
#include "costep/kernels/driver.h"

namespace costep::kernels {

/// What the directions of one row depend on.
template <class T>
struct Row {
  const T* grad;
  const T* by_column;
  std::int64_t size;
  T scale, factor, limit;
};

namespace portable {
#define COSTEP_TARGET
#include "costep/kernels/factored.inc"
}  // namespace portable

#ifdef __x86_64__
namespace avx2 {
#define COSTEP_TARGET COSTEP_AVX2
#include "costep/kernels/factored.inc"
}  // namespace avx2

namespace avx512 {
#define COSTEP_TARGET COSTEP_AVX512
#include "costep/kernels/factored.inc"
}  // namespace avx512
#endif

namespace {

/// Threads take *bands*: runs of rows within one matrix.
template <class T>
struct Bands {
  const Factored<T>& all;
  std::int64_t height = std::max<std::int64_t>(65536 / all.columns, 64);
  std::int64_t each = (all.rows + height - 1) / height;  // in a matrix

  std::int64_t count() const { return all.count * each; }

  /// Calls `work(target, band, row)`. Rows are numbered through all matrices.
  void for_each_row(const auto& work) const {
    in_parallel(count(), [&](std::int64_t first, std::int64_t last) {
      with_target(all.isa, [&](auto target) {
        for (std::int64_t band = first; band < last; ++band) {
          const std::int64_t top = band % each * height;
          for (std::int64_t i = top; i < std::min(top + height, all.rows);
               ++i) {
            work(target, band, band / each * all.rows + i);
          }
        }
      });
    });
  }

  Row<T> row(std::int64_t i, T limit) const {
    return {all.grad + i * all.columns,
            all.by_column + i / all.rows * all.columns,
            all.columns,
            all.scale,
            all.by_row[i],
            limit};
  }
};

}  // namespace

template <class T>
void Factored<T>::sum_squares() const {
  const Bands<T> bands{*this};
  std::vector<T> sums(bands.count() * columns);
  bands.for_each_row([&](auto target, std::int64_t band, std::int64_t i) {
    const Row<T> row = bands.row(i, 0);
    add_squares<false>(target, row, &sums[band * columns]);
    by_row[i] = static_cast<T>(squared_norm(target, row.grad, scale, columns));
  });
  std::fill_n(by_column, count * columns, 0);
  for (std::int64_t band = 0; band < bands.count(); ++band) {
    T* total = by_column + band / bands.each * columns;
    std::transform(total, total + columns, &sums[band * columns], total,
                   std::plus{});
  }
}

template <class T>
double Factored<T>::squared_norm_of_direction(T limit) const {
  const Bands<T> bands{*this};
  std::vector<T> sums(bands.count() * columns);
  bands.for_each_row([&](auto target, std::int64_t band, std::int64_t i) {
    add_squares<true>(target, bands.row(i, limit), &sums[band * columns]);
  });
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

template <class T>
void Factored<T>::move(T* param, T limit, T keep, T rate) const {
  const Bands<T> bands{*this};
  bands.for_each_row([&](auto target, std::int64_t, std::int64_t i) {
    move_row(target, bands.row(i, limit), param + i * columns, keep, rate);
  });
}

template struct Factored<float>;
template struct Factored<double>;

}  // namespace costep::kernels
