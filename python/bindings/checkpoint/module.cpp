// costep._checkpoint: the C++ half of costep.checkpoint and costep.elastic.
// Saves and loads run without the GIL, and their parts take it to call Python.

#include <pybind11/stl.h>

#include "bindings/checkpoint/convert.h"
#include "bindings/checkpoint/entries.h"
#include "bindings/checkpoint/optimizer.h"
#include "costep/checkpoint/checkpoint.h"
#include "costep/checkpoint/communicator.h"
#include "costep/checkpoint/session.h"
#include "costep/detail/checkpoint/remote.h"

namespace costep::python {
namespace {

namespace parts = checkpoint::detail;
using checkpoint::Value;
using NoGil = py::call_guard<py::gil_scoped_release>;

py::object dtensors() { return py::module_::import("costep._dtensor"); }

std::optional<parts::LocalPart> local_part(const at::Tensor& tensor) {
  using Numbers = std::vector<std::int64_t>;
  using Cell = std::tuple<Numbers, Numbers, Numbers>;
  return under_gil([&]() -> std::optional<parts::LocalPart> {
    const py::object found = dtensors().attr("local_part")(from_value(tensor));
    if (found.is_none()) {
      return std::nullopt;
    }
    const auto [local, cells, owners] =
        found.cast<std::tuple<py::object, std::vector<Cell>, std::string>>();
    parts::LocalPart part{to_value(local).as<at::Tensor>(), {}, owners};
    for (const auto& [offsets, sizes, local_offsets] : cells) {
      part.cells.push_back({{offsets, sizes}, local_offsets});
    }
    return part;
  });
}

at::Tensor divided_like(const at::Tensor& model, const at::Tensor& local) {
  return under_gil([&] {
    return to_value(dtensors().attr("divided_like")(from_value(model),
                                                    from_value(local)))
        .as<at::Tensor>();
  });
}

parts::Setter setter(py::object set) {
  return with_gil(std::move(set), [](py::handle function, const Value& saved) {
    function(from_value(saved));
  });
}

void bind_parts(py::module_& module) {
  const py::class_<PartHandle> opaque(module, "Part");
  module.def("dict_part", [](const Entries& entries, bool may_wrap) {
    return PartHandle{parts::dict_part(state_of(entries), may_wrap)};
  });
  module.def("list_part", [](const std::vector<PartHandle>& handles) {
    std::vector<parts::PartPtr> items(handles.size());
    std::ranges::transform(handles, items.begin(), &PartHandle::part);
    return PartHandle{parts::list_part(std::move(items))};
  });
  module.def("per_rank_part",
             [](const PartHandle& inner, const std::string& on) {
               return PartHandle{
                   parts::per_rank_part(inner.part, parts::policy_named(on))};
             });
  module.def("random_part", [](const PartHandle& inner) {
    return PartHandle{parts::random_part(inner.part)};
  });
  module.def(
      "value_part", [](const std::string& path, py::object get, py::object set,
                       bool is_stateful, py::object layouts) {
        const auto convert = [path](py::handle function) {
          return to_value(function(), path);
        };
        std::function<Value()> get_layouts;
        if (!layouts.is_none()) {
          get_layouts = with_gil(std::move(layouts), convert);
        }
        return PartHandle{parts::value_part(with_gil(std::move(get), convert),
                                            setter(std::move(set)), is_stateful,
                                            get_layouts)};
      });
  module.def("model_part", [](const std::string& path, py::object get,
                              py::object set) {
    const auto convert = [path](py::handle function) {
      const py::tuple state = function();
      return parts::ModelState{to_value(state[0], path).as<Value::Dict>(),
                               state[1].cast<std::set<std::string>>()};
    };
    return PartHandle{parts::model_part(with_gil(std::move(get), convert),
                                        setter(std::move(set)))};
  });
  module.def("optimizer_part", [](py::object adapter) {
    return PartHandle{adapter_part(std::move(adapter))};
  });
  module.def("remote_part", [](py::object save, py::object prepare) {
    return PartHandle{parts::remote_part(
        with_gil(std::move(save),
                 [](py::handle function, const std::string& request) {
                   return function(request).cast<std::string>();
                 }),
        with_gil(std::move(prepare),
                 [](py::handle function, const std::string& request) {
                   return to_change(function(request));
                 }))};
  });
}

void bind_serving(py::module_& module) {
  py::class_<parts::Change>(module, "Change")
      .def(
          "finish",
          [](const parts::Change& change, bool applies) {
            applies ? change.apply() : change.undo();
          },
          NoGil());
  module.def(
      "serve_save",
      [](const PartHandle& handle, const std::string& request) {
        return parts::serve_save({handle.part}, request);
      },
      NoGil());
  module.def(
      "serve_load",
      [](const PartHandle& handle, const std::string& request) {
        return parts::serve_load({handle.part}, request);
      },
      NoGil());
}

template <auto kOperation>
auto run(py::object make_entries, const std::string& directory,
         const Group* group) {
  const parts::Communicator comm =
      group != nullptr ? parts::Communicator(*group, signal_check())
                       : parts::Communicator(signal_check());
  const auto make_state = state_maker(std::move(make_entries));
  const py::gil_scoped_release no_gil;
  return kOperation(make_state, directory, comm);
}

py::object read_entries(const std::string& directory,
                        const std::optional<std::vector<std::string>>& names,
                        std::optional<std::int64_t> rank) {
  const parts::Communicator alone(signal_check());
  return from_value([&] {
    const py::gil_scoped_release no_gil;
    return parts::read(directory, names, rank, alone);
  }());
}

}  // namespace

PYBIND11_MODULE(_checkpoint, module) {
  translate_errors();
  // A path in a message need not be UTF-8.
  py::register_exception_translator([](std::exception_ptr error) {
    try {
      std::rethrow_exception(std::move(error));
    } catch (const checkpoint::CheckpointError& caught) {
      py::set_error(
          py::module_::import("costep._errors").attr("CheckpointError"),
          py::bytes(caught.what()).attr("decode")("utf-8", "backslashreplace"));
    }
  });
  parts::distributed_tensors() = {local_part, divided_like};
  bind_elastic(module);
  bind_parts(module);
  bind_serving(module);
  module.def("save", &run<&parts::save>);
  using checkpoint::SaveFuture;
  py::class_<SaveFuture>(module, "SaveFuture")
      .def("result", &SaveFuture::result, NoGil())
      .def("peek", &parts::peek, NoGil());
  module.def("async_save", &run<&parts::async_save>);
  module.def("end_background_saves", &parts::end_background_saves, NoGil());
  module.def("load", &run<&parts::load>);
  module.def("read", &read_entries);
  module.def(
      "exists",
      [](const std::string& directory) {
        return checkpoint::exists(directory);
      },
      NoGil());
}

}  // namespace costep::python
