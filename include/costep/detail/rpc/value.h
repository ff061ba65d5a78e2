#pragma once

#include <c10/util/Type.h>

#include <memory>
#include <typeinfo>
#include <utility>

#include "costep/rpc/codec.h"

namespace costep::rpc::detail {

/// A C++ or Python object that a function returned or a reference holds.
class Value {
 public:
  virtual ~Value() = default;

  /// The object, if it is a `type`; otherwise null.
  virtual void* get(const std::type_info& type) = 0;

  /// Appends the object. A pickle is allowed only `for_python`.
  virtual void pack(Packer& out, bool for_python) const = 0;

  virtual std::string type_name() const = 0;

  /// The object. Throws a UsageError if it is not a T.
  template <class T>
  T& as() {
    void* object = get(typeid(T));
    if (object == nullptr) {
      refuse("the reference holds a ", type_name(), ", not a ",
             c10::demangle_type<T>());
    }
    return *static_cast<T*>(object);
  }
};

/// A C++ object of any type; only those with a Codec can travel.
template <class T>
class Holder final : public Value {
 public:
  explicit Holder(T object) : object_(std::move(object)) {}

  void* get(const std::type_info& type) override {
    return type == typeid(T) ? std::addressof(object_) : nullptr;
  }

  void pack([[maybe_unused]] Packer& out, bool) const override {
    if constexpr (Packable<T>) {
      detail::pack(out, object_);
    } else {
      refuse("a ", type_name(), " cannot travel; keep it on its worker with ",
             "remote() and pass the reference");
    }
  }

  std::string type_name() const override { return c10::demangle_type<T>(); }

 private:
  T object_;
};

template <class T>
std::shared_ptr<Value> hold(T object) {
  return std::make_shared<Holder<T>>(std::move(object));
}

/// What a function without a result returns: None.
inline std::shared_ptr<Value> nothing() { return hold(std::optional<bool>()); }

}  // namespace costep::rpc::detail
