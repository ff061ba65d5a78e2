#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "costep/rules/rule.h"

namespace costep {

/// A tuple of numbers other than a plain pair. A rule may let some be absent.
using OptionTuple = std::vector<std::optional<double>>;

/// The value of an option. An integer may stand for any number.
using OptionValue = std::variant<double, bool, std::array<double, 2>,
                                 std::int64_t, std::string, OptionTuple>;

/// Options by the names that torch.optim gives them.
using OptionMap = std::map<std::string, OptionValue, std::less<>>;

namespace detail {

/// As in messages. Different values have different texts.
std::string text_of(const OptionValue& value);

/// The options of one rule object, which it lists by calling this.
class OptionList {
 public:
  explicit OptionList(std::string_view rule) : rule_(rule) {}

  template <class Numbers>
  void operator()(const char* name, Numbers& numbers, Range range) {
    fields_.push_back({name, &numbers, range});
  }
  void operator()(const char* name, bool& flag) {
    fields_.push_back({name, &flag, {}});
  }

  /// An empty text stands for the first choice.
  void operator()(const char* name, std::string& text,
                  std::vector<std::string_view> choices) {
    fields_.push_back({name, &text, {}, std::move(choices)});
  }

  OptionMap read() const;

  /// Refuses a name that is not listed, and a value of another kind.
  void assign(const OptionMap& values) const;

  /// Refuses a value outside its range or its choices.
  void check() const;

 private:
  struct Field {
    const char* name;
    std::variant<double*, bool*, std::array<double, 2>*, std::int64_t*,
                 std::string*, std::array<double, 3>*,
                 std::array<std::optional<double>, 2>*>
        value;
    Range range;
    std::vector<std::string_view> choices = {};
  };

  std::string_view rule_;
  std::vector<Field> fields_;
};

}  // namespace detail
}  // namespace costep
