#include "bindings/checkpoint/optimizer.h"

#include <pybind11/stl.h>

#include "bindings/checkpoint/convert.h"
#include "bindings/checkpoint/gil.h"
#include "costep/checkpoint/parts/optimizer_part.h"
#include "costep/rpc/optim/owners.h"

namespace costep::python {
namespace {

namespace parts = checkpoint::detail;
using checkpoint::Value;
using rpc::detail::Owners;

/// The options are always Python's. The state is too, unless the adapter names
/// a core that has a placement, or remote owners.
class AdapterPart final : public parts::OptimizerPart {
 public:
  explicit AdapterPart(py::object adapter)
      : adapter_(share(std::move(adapter))) {}

 private:
  parts::Outline outline() override {
    return under_gil([&] {
      parts::Outline present{
          .extra = to_value(call("extra"), "optimizer"),
          .has_new_gradients = call("has_new_gradients").cast<bool>()};
      for (const py::handle group : call("groups")) {
        const auto [rule, options, params] =
            group.cast<std::tuple<std::string, py::object, py::object>>();
        present.groups.push_back(
            {rule, to_value(options, "param_groups").as<Value::Dict>(),
             to_value(params).as<std::vector<at::Tensor>>()});
      }
      return present;
    });
  }

  parts::Json::Array save_states(const std::string& path,
                                 parts::Writer& writer) override {
    if (const auto owners = remote_owners()) {
      return owners->save(path, writer);
    }
    const auto states = under_gil(
        [&] { return to_value(call("states"), path).as<Value::List>(); });
    parts::Json::Array nodes;
    for (const Value& state : states) {
      nodes.push_back(
          state.is_none()
              ? parts::tagged(parts::kAbsentTag)
              : writer.encode(state, c10::str(path, ".", nodes.size())));
    }
    return nodes;
  }

  parts::Change prepare(const parts::SavedOptimizer& saved,
                        parts::Reader& reader) override {
    const auto placed = core();
    Value::List states(saved.states.size());
    for (const std::size_t index : own_indices()) {
      states.at(index) =
          reader.decode(saved.states.at(index), &saved.params.at(index));
    }
    parts::Change python;
    std::optional<Owners> owners;
    under_gil([&] {
      python = to_change(call("prepare", from_value(saved.options),
                              from_value(states), from_value(saved.extra)));
      owners = call("staged_owners").cast<std::optional<Owners>>();
    });
    if (owners) {
      owners->load(saved.states, reader);
    }
    if (!placed) {
      return python;
    }
    const parts::Change shards = parts::prepare_core(placed, saved, reader);
    return {[=] {
              shards.apply();
              python.apply();
            },
            [=] {
              shards.undo();
              python.undo();
            }};
  }

  py::object call(const char* method, const auto&... args) const {
    return adapter_->attr(method)(args...);
  }

  std::shared_ptr<parts::OptimizerCore> core() const override {
    const py::gil_scoped_acquire gil;
    return call("core").cast<std::shared_ptr<parts::OptimizerCore>>();
  }

  std::optional<Owners> remote_owners() const {
    const py::gil_scoped_acquire gil;
    return call("owners").cast<std::optional<Owners>>();
  }

  std::vector<std::size_t> own_indices() const {
    const py::gil_scoped_acquire gil;
    return call("own_indices").cast<std::vector<std::size_t>>();
  }

  std::shared_ptr<py::object> adapter_;
};

}  // namespace

parts::Change to_change(py::handle pair) {
  const auto step = [&](int which) {
    return with_gil(pair[py::int_(which)], [](py::handle take) { take(); });
  };
  return {step(0), step(1)};
}

parts::PartPtr adapter_part(py::object adapter) {
  return std::make_shared<AdapterPart>(std::move(adapter));
}

}  // namespace costep::python
