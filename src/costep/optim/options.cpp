#include "costep/optim/options.h"

#include <algorithm>

#include "costep/error.h"

namespace costep::detail {
namespace {

/// In the order of OptionValue's alternatives.
constexpr std::array kKinds{"a number", "a flag", "a pair of numbers"};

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

OptionMap OptionList::read() const {
  OptionMap values;
  for (const Field& field : fields_) {
    std::visit([&](auto* value) { values.emplace(field.name, *value); },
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
    if (field->value.index() != given.second.index()) {
      refuse(rule_, ": ", given.first, " must be ",
             kKinds[field->value.index()], ", but is ",
             kKinds[given.second.index()]);
    }
    std::visit([&]<class T>(T* value) { *value = std::get<T>(given.second); },
               field->value);
  }
}

void OptionList::check() const {
  for (const Field& field : fields_) {
    if (const auto* number = std::get_if<double*>(&field.value)) {
      check_range(rule_, field.name, **number, field.range);
    } else if (const auto* pair =
                   std::get_if<std::array<double, 2>*>(&field.value)) {
      for (const double value : **pair) {
        check_range(rule_, field.name, value, field.range);
      }
    }
  }
}

}  // namespace costep::detail
