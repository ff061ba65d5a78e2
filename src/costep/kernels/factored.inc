// The loops of factored.cpp, which includes this once per instruction set.

/// Calls `work(at, count)` for each vector of a row. Only in the last is the
/// count not a constant.
template <class T>
COSTEP_TARGET void along(std::int64_t size, const auto& work) {
  std::int64_t at = 0;
  for (; at + Vec<T>::kLanes <= size; at += Vec<T>::kLanes) {
    work(at, Vec<T>::kLanes);
  }
  if (at < size) {
    work(at, (size - at) % Vec<T>::kLanes);
  }
}

template <class T>
COSTEP_TARGET Vec<T> direction_at(const Row<T>& row, std::int64_t at,
                                  std::int64_t count) {
  const Vec<T> factor = row.factor * load(row.by_column + at, count);
  return row.scale * load(row.grad + at, count) *
         where(factor > row.limit, row.limit, factor);
}

/// Adds to `sums` the squares of the directions, or else of the gradients.
template <bool kDirections, class T>
COSTEP_TARGET __attribute__((flatten)) void add_squares(Target /*target*/,
                                                        const Row<T> row,
                                                        T* sums) {
  along<T>(row.size, [&](std::int64_t at, std::int64_t count) COSTEP_TARGET {
    __builtin_prefetch(displace(row.grad + at, 4 * kPrefetchBytes));
    const Vec<T> value = kDirections ? direction_at(row, at, count)
                                     : row.scale * load(row.grad + at, count);
    store(sums + at, load(sums + at, count) + value * value, count);
  });
}

template <class T>
COSTEP_TARGET __attribute__((flatten)) void move_row(Target /*target*/,
                                                     const Row<T> row, T* param,
                                                     T keep, T rate) {
  along<T>(row.size, [&](std::int64_t at, std::int64_t count) COSTEP_TARGET {
    __builtin_prefetch(displace(row.grad + at, 2 * kPrefetchBytes));
    __builtin_prefetch(displace(param + at, 2 * kPrefetchBytes));
    store(param + at,
          keep * load(param + at, count) - rate * direction_at(row, at, count),
          count);
  });
}

#undef COSTEP_TARGET
