#pragma once

#include <array>
#include <map>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "costep/rules/rule.h"

namespace costep {

/// The value of an option: a number, a flag or a pair of numbers.
using OptionValue = std::variant<double, bool, std::array<double, 2>>;

/// Options by the names that torch.optim gives them.
using OptionMap = std::map<std::string, OptionValue, std::less<>>;

namespace detail {

/// The options of one rule object, which it lists by calling this.
class OptionList {
 public:
  explicit OptionList(std::string_view rule) : rule_(rule) {}

  void operator()(const char* name, double& number, Range range) {
    fields_.push_back({name, &number, range});
  }
  void operator()(const char* name, std::array<double, 2>& pair, Range range) {
    fields_.push_back({name, &pair, range});
  }
  void operator()(const char* name, bool& flag) {
    fields_.push_back({name, &flag, {}});
  }

  OptionMap read() const;

  /// Refuses a name that is not listed, and a value of another kind.
  void assign(const OptionMap& values) const;

  /// Refuses a value outside its range.
  void check() const;

 private:
  struct Field {
    const char* name;
    std::variant<double*, bool*, std::array<double, 2>*> value;
    Range range;
  };

  std::string_view rule_;
  std::vector<Field> fields_;
};

}  // namespace detail
}  // namespace costep
