// A C++ worker that keeps tables of vectors. rpc_table.py drives it:
//
//   costep-run -n 2 sh -c '
//     if [ $RANK = 0 ]; then rpc_table; else python examples/rpc_table.py; fi'

#include <ATen/ops/zeros.h>

#include <iostream>
#include <map>
#include <mutex>

#include "costep/rpc.h"

namespace rpc = costep::rpc;

struct Table {
  std::mutex mutex;  // Calls run concurrently.
  at::Tensor rows;
  int64_t lookups = 0;
};
using TableRef = rpc::RRef<std::unique_ptr<Table>>;

int main() try {
  rpc::Functions functions;
  functions.add("make_table", [](const std::vector<int64_t>& shape) {
    auto table = std::make_unique<Table>();
    table->rows = at::zeros(shape);
    return table;
  });
  functions.add("add", [](const TableRef& ref, const at::Tensor& ids,
                          const at::Tensor& values) {
    Table& table = *ref.local_value();
    const std::lock_guard lock(table.mutex);
    table.rows.index_add_(0, ids, values);
  });
  functions.add("lookup", [](const TableRef& ref, const at::Tensor& ids) {
    Table& table = *ref.local_value();
    const std::lock_guard lock(table.mutex);
    ++table.lookups;
    return table.rows.index_select(0, ids);
  });
  functions.add("describe", [](const TableRef& ref) {
    Table& table = *ref.local_value();
    const std::lock_guard lock(table.mutex);
    return std::map<std::string, int64_t>{{"rows", table.rows.size(0)},
                                          {"lookups", table.lookups}};
  });

  rpc::Agent agent("server", functions);
  agent.shutdown();  // Serves until the others are done.
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
