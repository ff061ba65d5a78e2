#include "costep/optim/options.h"

#include <algorithm>
#include <iomanip>

#include "costep/error.h"

namespace costep::detail {
namespace {

/// In the order of the alternatives of a Field's value.
constexpr std::array kKinds{"a number",         "a flag",   "a pair of numbers",
                            "a whole number",   "a string", "three numbers",
                            "a pair of numbers"};

/// The numbers in `value`, of which a flag or a string has none.
OptionTuple numbers_in(const OptionValue& value) {
  return std::visit(
      []<class T>(const T& held) -> OptionTuple {
        if constexpr (std::same_as<T, bool> || std::same_as<T, std::string>) {
          return {};
        } else if constexpr (std::is_arithmetic_v<T>) {
          return {static_cast<double>(held)};
        } else {
          return {held.begin(), held.end()};
        }
      },
      value);
}

template <class T>
OptionValue value_in(const T* field) {
  if constexpr (std::is_constructible_v<OptionValue, T>) {
    return *field;
  } else {
    return OptionTuple(field->begin(), field->end());
  }
}

/// Returns false if `value` is of another kind.
template <class T>
bool assign_to(T* field, const OptionValue& value) {
  const OptionTuple numbers = numbers_in(value);
  if constexpr (std::same_as<T, bool> || std::same_as<T, std::string>) {
    const auto* given = std::get_if<T>(&value);
    *field = given != nullptr ? *given : *field;
    return given != nullptr;
  } else if constexpr (std::is_arithmetic_v<T>) {
    if (numbers.size() != 1 || !numbers[0] ||
        (std::is_integral_v<T> && (std::trunc(*numbers[0]) != *numbers[0] ||
                                   std::abs(*numbers[0]) >= 0x1p63))) {
      return false;
    }
    *field = static_cast<T>(*numbers[0]);
    return true;
  } else {
    bool fits = numbers.size() == field->size();
    for (std::size_t i = 0; fits && i < numbers.size(); ++i) {
      if constexpr (std::same_as<typename T::value_type, double>) {
        fits = numbers[i].has_value();
        (*field)[i] = numbers[i].value_or(0);
      } else {
        (*field)[i] = numbers[i];
      }
    }
    return fits;
  }
}

void check_range(std::string_view rule, const char* name, double value,
                 Range range) {
  const bool above = range.open_low ? value > range.low : value >= range.low;
  const bool below = range.open_high ? value < range.high : value <= range.high;
  if (!above || !below) {
    refuse(rule, ": ", name, " must lie in ", range.open_low ? '(' : '[',
           range.low, ", ", range.high, range.open_high ? ')' : ']',
           ", but is ", value);
  }
}

}  // namespace

std::string text_of(const OptionValue& value) {
  if (const auto* text = std::get_if<std::string>(&value)) {
    return "'" + *text + "'";
  }
  if (const bool* flag = std::get_if<bool>(&value)) {
    return *flag ? "true" : "false";
  }
  std::vector<std::string> texts;
  for (const std::optional<double> number : numbers_in(value)) {
    texts.push_back(number ? c10::str(std::setprecision(17), *number) : "None");
  }
  return texts.size() == 1 ? texts[0] : "(" + c10::Join(", ", texts) + ")";
}

OptionMap OptionList::read() const {
  OptionMap values;
  for (const Field& field : fields_) {
    std::visit(
        [&](auto* value) { values.emplace(field.name, value_in(value)); },
        field.value);
  }
  return values;
}

void OptionList::assign(const OptionMap& values) const {
  for (const auto& given : values) {
    const auto field = std::ranges::find(fields_, given.first, &Field::name);
    if (field == fields_.end()) {
      std::string names;
      for (const Field& known : fields_) {
        names.append(names.empty() ? "" : ", ").append(known.name);
      }
      refuse(rule_, " has no option '", given.first, "'; its options are ",
             names);
    }
    if (!std::visit([&](auto* value) { return assign_to(value, given.second); },
                    field->value)) {
      refuse(rule_, ": ", given.first, " must be ",
             kKinds[field->value.index()], ", but is ", text_of(given.second));
    }
  }
}

void OptionList::check() const {
  for (const Field& field : fields_) {
    if (auto* const* text = std::get_if<std::string*>(&field.value)) {
      if ((*text)->empty()) {
        **text = field.choices.at(0);
      } else if (std::ranges::count(field.choices, **text) == 0) {
        refuse(rule_, ": ", field.name, " must be one of ",
               c10::Join(", ", field.choices), ", but is '", **text, "'");
      }
    }
    for (const std::optional<double> number : numbers_in(std::visit(
             [](const auto* value) { return value_in(value); }, field.value))) {
      if (number) {
        check_range(rule_, field.name, *number, field.range);
      }
    }
  }
}

}  // namespace costep::detail
