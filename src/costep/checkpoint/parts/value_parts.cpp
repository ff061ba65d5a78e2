// The parts whose state is one Value.

#include <ATen/core/Generator.h>

#include "costep/checkpoint/parts/part.h"
#include "costep/optim/lr_scheduler.h"

namespace costep::checkpoint::detail {
namespace {

Change replacement(const Setter& set, Value saved, const Value& present) {
  return {[set, saved = std::move(saved)] { set(saved); },
          [set, before = deep_copy(present)] { set(before); }};
}

class ValuePart final : public Part {
 public:
  ValuePart(std::function<Value()> get, Setter set, bool is_stateful,
            std::function<Value()> layouts)
      : get_(std::move(get)),
        set_(std::move(set)),
        is_stateful_(is_stateful),
        layouts_(std::move(layouts)) {}

  Json save(const std::string& path, Saving& saving) override {
    return saving.writer.encode(get_(), path);
  }

  void load(const Json& node, Loading& loading) override {
    if (!set_) {
      refuse("it is a constant or a temporary; load into a variable");
    }
    if (tag_of(node) == kOptimizerTag) {
      fail("it is an optimizer in the checkpoint, but not here");
    }
    const Value present = get_();
    const Value model = layouts_ ? layouts_() : present;
    loading.stage(
        replacement(set_, loading.reader.decode(node, &model), present));
  }

  void start_afresh(Loading& loading) override {
    if (is_stateful_) {
      load(Json::Object{}, loading);
    }
  }

 private:
  std::function<Value()> get_;
  Setter set_;
  bool is_stateful_;
  std::function<Value()> layouts_;
};

class ModelPart : public Part {
 public:
  ModelPart(std::function<ModelState()> get, Setter set)
      : get_(std::move(get)), set_(std::move(set)) {}

  void survey(const std::string& path, std::optional<OnResize> policy,
              Survey& found) override {
    const ModelState state = get_();
    std::int64_t& digest = found.models[path];
    for (const auto& [name, item] : state.items) {
      digest ^= static_cast<std::int64_t>(std::hash<std::string>{}(name) >> 1);
      const std::string own = join(path, escape_key(name));
      if (const auto* tensor = std::get_if<at::Tensor>(&item.data)) {
        found.paths[tensor->unsafeGetTensorImpl()].push_back(own);
        if (!policy && tensor->defined() && !state.buffers.contains(name)) {
          found.weights.emplace_back(own, *tensor);
        }
      }
      // Data parallelism hands out rank 0's buffers too.
      if (!policy && state.buffers.contains(name)) {
        found.policies.emplace(own, OnResize::kFirst);
      }
    }
  }

  Json save(const std::string& path, Saving& saving) override {
    return saving.writer.encode(get_().items, path);
  }

  void load(const Json& node, Loading& loading) override {
    if (!is_dict(node)) {
      fail("it is a model here, but not in the checkpoint");
    }
    const ModelState state = get_();
    Value::Dict saved;
    Ties ties;
    for (const auto& [name, item] : state.items) {
      const Json* member = node.find(escape_key(name), saved.size());
      if (member == nullptr) {
        fail("the model has '", name, "', but the checkpoint does not");
      }
      saved.emplace_back(name, read(*member, name, item, ties, loading.reader));
      if (const auto* tensor = std::get_if<at::Tensor>(&item.data)) {
        const auto source = saved.back().second.as<at::Tensor>();
        // Some Python modules resize their buffers as they load.
        const bool may_resize =
            set_ && state.buffers.contains(name) && source.defined();
        check_fit(
            may_resize ? tensor->new_empty({}).expand(source.sizes()) : *tensor,
            source, name, /*converts=*/true);
      }
    }
    const Value present = state.items;
    std::vector<std::string>& lacking = loading.lacking[loading.path];
    if (node.object().size() > saved.size()) {
      for (const auto& member : node.object()) {
        if (present.find(unescape_key(member.first)) == nullptr) {
          lacking.push_back(member.first);
        }
      }
    }
    if (!lacking.empty() && !loading.has_peers) {
      fail("the checkpoint has '", lacking[0], "', but the model does not");
    }
    loading.stage(replacement(set_ ? set_ : filling(state.items),
                              std::move(saved), present),
                  /*is_model=*/true);
  }

 private:
  /// The first name under which a tensor of the model was read.
  struct Tie {
    std::string_view name;
    const Json* node;
    Value saved;
  };
  using Ties = std::unordered_map<const void*, Tie>;

  static Value read(const Json& node, const std::string& name,
                    const Value& present, Ties& ties, Reader& reader) {
    const auto* tensor = std::get_if<at::Tensor>(&present.data);
    if (tensor == nullptr) {
      return reader.decode(node, &present);
    }
    const auto [found, is_first] =
        ties.try_emplace(tensor->unsafeGetTensorImpl(), Tie{name, &node});
    Tie& tie = found->second;
    if (is_first) {
      tie.saved = reader.decode(node, &present);
    } else if (node != *tie.node && !reader.decode(node, &present)
                                         .as<at::Tensor>()
                                         .equal(tie.saved.as<at::Tensor>())) {
      fail("'", tie.name, "' and '", name,
           "' are one tensor here, but differ in the checkpoint");
    }
    return tie.saved;
  }

  static Setter filling(const Value::Dict& targets) {
    return [targets](const Value& saved) {
      auto source = std::get<Value::Dict>(saved.data).begin();
      for (const auto& [name, target] : targets) {
        copy_into(target.as<at::Tensor>(), (source++)->second.as<at::Tensor>(),
                  name, /*converts=*/true);
      }
    };
  }

  std::function<ModelState()> get_;
  Setter set_;
};

/// A model whose names are its positions in a list.
class ParametersPart final : public ModelPart {
 public:
  explicit ParametersPart(const std::vector<at::Tensor>& params)
      : ModelPart(
            [named = costep::detail::named_parameters_of(params)] {
              return ModelState{{named.begin(), named.end()}};
            },
            {}),
        params_(params) {}

  Json save(const std::string& path, Saving& saving) override {
    return saving.writer.encode(params_, path);
  }

  void load(const Json& node, Loading& loading) override {
    Json::Object named;
    for (const Json& item : node.array()) {
      named.emplace_back(std::to_string(named.size()), item);
    }
    ModelPart::load(named, loading);
  }

 private:
  std::vector<at::Tensor> params_;
};

}  // namespace

PartPtr value_part(std::function<Value()> get, Setter set, bool is_stateful,
                   std::function<Value()> layouts) {
  return std::make_shared<ValuePart>(std::move(get), std::move(set),
                                     is_stateful, std::move(layouts));
}

PartPtr parameters_part(const std::vector<at::Tensor>& params) {
  return std::make_shared<ParametersPart>(params);
}

PartPtr model_part(std::function<ModelState()> get, Setter set) {
  return std::make_shared<ModelPart>(std::move(get), std::move(set));
}

PartPtr tensor_part(const at::Tensor& tensor) {
  if (!tensor.defined()) {
    return value_part([] { return Value(); }, {});
  }
  return value_part([tensor] { return tensor; },
                    [tensor](const Value& saved) {
                      copy_into(tensor, saved.as<at::Tensor>(), "the tensor",
                                /*converts=*/false);
                    });
}

PartPtr generator_part(const at::Generator& generator) {
  return random_part(value_part(
      [handle = generator]() mutable {
        const std::scoped_lock lock(handle.mutex());
        return handle.get_state();
      },
      [handle = generator](const Value& saved) mutable {
        const std::scoped_lock lock(handle.mutex());
        handle.set_state(saved.as<at::Tensor>());
      }));
}

// The keys are those of torch.optim's schedulers.
PartPtr scheduler_part(LrScheduler& scheduler) {
  return value_part(
      [&scheduler] {
        return Value::Dict{{"last_epoch", scheduler.steps()},
                           {"base_lrs", scheduler.initial_lrs()}};
      },
      [&scheduler](const Value& saved) {
        const Value* rates = saved.find("base_lrs");
        scheduler.resume(
            saved.at("last_epoch").as<std::int64_t>(),
            rates ? rates->as<std::vector<double>>() : scheduler.initial_lrs());
      });
}

}  // namespace costep::checkpoint::detail
