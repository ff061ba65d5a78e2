#pragma once

#include <ATen/core/Tensor.h>

#include <concepts>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "costep/checkpoint/on_resize.h"
#include "costep/error.h"

namespace costep::checkpoint {

/// What a checkpoint can hold: nothing, a flag, a number, a string, a tensor,
/// or a list or dict of these. Copies share their tensors.
///
///     Value state = Value::Dict{{"step", 7}, {"losses", losses}};
///     auto step = state.at("step").as<std::int64_t>();
class Value {
 public:
  using List = std::vector<Value>;
  using Dict = std::vector<std::pair<std::string, Value>>;
  using Data = std::variant<std::monostate, bool, std::int64_t, double,
                            std::string, at::Tensor, List, Dict>;

  // NOLINTBEGIN(*-explicit-*)
  Value() = default;
  template <std::same_as<bool> Flag>
  Value(Flag flag) : data(flag) {}
  /// A 64-bit unsigned integer is kept as the signed one of the same bits.
  template <std::integral Integer>
    requires(!std::same_as<Integer, bool>)
  Value(Integer number) : data(static_cast<std::int64_t>(number)) {}
  template <std::floating_point Real>
  Value(Real number) : data(static_cast<double>(number)) {}
  Value(const char* text) : data(std::string(text)) {}
  Value(std::string text) : data(std::move(text)) {}
  /// An undefined tensor is nothing.
  Value(at::Tensor tensor)
      : data(tensor.defined() ? Data(std::move(tensor)) : Data()) {}
  Value(List list) : data(std::move(list)) {}
  Value(Dict dict) : data(std::move(dict)) {}
  template <class T>
  Value(const std::vector<T>& items) : data(List(items.begin(), items.end())) {}
  template <class T, class Less>
  Value(const std::map<std::string, T, Less>& items)
      : data(Dict(items.begin(), items.end())) {}
  template <class T>
  Value(const std::optional<T>& maybe) : Value(maybe ? *maybe : Value()) {}
  // NOLINTEND(*-explicit-*)

  bool is_none() const { return data.index() == 0; }

  /// The value as any type that it can be made from. Refuses another kind.
  template <class T>
  T as() const {
    T result{};
    store(result);
    return result;
  }

  /// The item of a dict under `key`, or null.
  const Value* find(std::string_view key) const {
    for (const auto& [name, item] : get<Dict>("a dict")) {
      if (name == key) {
        return &item;
      }
    }
    return nullptr;
  }

  /// The same, but refuses a missing key.
  const Value& at(std::string_view key) const {
    const Value* item = find(key);
    if (item == nullptr) {
      costep::detail::refuse("the saved state lacks '", key, "'");
    }
    return *item;
  }

  /// Says what becomes of this value if the ranks' copies differ and the job
  /// resumes on another number of ranks.
  Value per_rank(OnResize policy) const {
    Value marked = *this;
    marked.on_resize = policy;
    return marked;
  }

  Data data;
  std::optional<OnResize> on_resize;

  /// What the data stands for in Python, such as "tuple"; usually empty.
  std::string tag;

 private:
  template <class T>
  const T& get(const char* expected) const {
    constexpr std::array kKinds{"nothing",  "a flag",   "an integer",
                                "a number", "a string", "a tensor",
                                "a list",   "a dict"};
    if (!std::holds_alternative<T>(data)) {
      costep::detail::refuse("expected ", expected, ", but the saved value is ",
                             kKinds[data.index()]);
    }
    return std::get<T>(data);
  }

  void store(Value& out) const { out = *this; }
  void store(bool& out) const { out = get<bool>("a flag"); }
  void store(std::string& out) const { out = get<std::string>("a string"); }
  void store(Dict& out) const { out = get<Dict>("a dict"); }
  void store(at::Tensor& out) const {
    out = is_none() ? at::Tensor() : get<at::Tensor>("a tensor");
  }
  template <std::integral Integer>
  void store(Integer& out) const {
    const auto number = get<std::int64_t>("an integer");
    out = static_cast<Integer>(number);
    if (static_cast<std::int64_t>(out) != number) {
      costep::detail::refuse(number, " does not fit an integer of ",
                             8 * sizeof(Integer), " bits");
    }
  }
  template <std::floating_point Real>
  void store(Real& out) const {
    const auto* whole = std::get_if<std::int64_t>(&data);
    out = static_cast<Real>(whole ? *whole : get<double>("a number"));
  }
  template <class T>
  void store(std::vector<T>& out) const {
    for (const Value& item : get<List>("a list")) {
      out.push_back(item.as<T>());
    }
  }
  template <class T, class Less>
  void store(std::map<std::string, T, Less>& out) const {
    for (const auto& [name, item] : get<Dict>("a dict")) {
      out.emplace(name, item.template as<T>());
    }
  }
  template <class T>
  void store(std::optional<T>& out) const {
    if (!is_none()) {
      out = as<T>();
    }
  }
};

namespace detail {

/// How deep the lists and dicts of a value may be nested.
inline constexpr int kMaxNesting = 64;

}  // namespace detail

/// An object that can be an entry of a checkpoint. state_dict() may share its
/// tensors. The tensors that load_state_dict() gets are its own, on the CPU.
template <class T>
concept Stateful = requires(T& object, const Value& saved) {
  { object.state_dict() } -> std::convertible_to<Value>;
  object.load_state_dict(saved);
};

}  // namespace costep::checkpoint
