// Converts any record (base/record.h) to and from a JSON value. It is slow to compile, so the rest
// of the core uses protocol/json.h.
#pragma once

#include <boost/describe/enum_from_string.hpp>
#include <boost/describe/enum_to_string.hpp>
#include <boost/describe/members.hpp>
#include <boost/json/value.hpp>
#include <boost/mp11/algorithm.hpp>
#include <cmath>
#include <optional>
#include <stdexcept>
#include <vector>

namespace zeroband::records {

namespace json = boost::json;

template <class T>
concept Record = boost::describe::has_describe_members<T>::value;
template <class T>
concept List = std::same_as<T, std::vector<typename T::value_type>>;
template <class T>
concept Optional = std::same_as<T, std::optional<typename T::value_type>>;

// Calls visit(name, pointer to member).
template <Record T, class Visit>
void for_each_field(Visit visit) {
  boost::mp11::mp_for_each<boost::describe::describe_members<T, boost::describe::mod_public>>(
      [&](auto field) { visit(field.name, field.pointer); });
}

template <class T>
bool is_default(const T& value, const T& blank) {
  if constexpr (List<T>) {
    return value.empty() && blank.empty();
  } else if constexpr (Optional<T>) {
    return !value && !blank;
  } else if constexpr (std::equality_comparable<T>) {
    return value == blank;
  } else {
    return false;
  }
}

enum class Defaults : uint8_t { written, left_out };

template <class T>
void write(const T& value, json::value& out, Defaults defaults) {
  if constexpr (Record<T>) {
    json::object& object = out.emplace_object();
    const T blank{};
    for_each_field<T>([&](const char* name, auto field) {
      if (defaults == Defaults::left_out && is_default(value.*field, blank.*field)) return;
      write(value.*field, object[name], defaults);
    });
  } else if constexpr (List<T>) {
    json::array& array = out.emplace_array();
    array.reserve(value.size());
    for (const auto& each : value) write(each, array.emplace_back(nullptr), defaults);
  } else if constexpr (Optional<T>) {
    if (value) write(*value, out, defaults);
  } else if constexpr (std::is_enum_v<T>) {
    out = boost::describe::enum_to_string(value, "");
  } else {
    out = value;
  }
}

template <class T>
void read_enum(const json::string& name, T& value) {
  if (boost::describe::enum_from_string(name.c_str(), value)) return;
  if constexpr (requires { T::other; }) {
    value = T::other;
  } else {
    throw std::invalid_argument("an unknown value of an enumeration");
  }
}

// Throws if a field that is known has another type.
template <class T>
void read(const json::value& in, T& value) {
  if constexpr (Record<T>) {
    const json::object& object = in.as_object();
    value = T{};
    for_each_field<T>([&](const char* name, auto field) {
      if (const json::value* found = object.if_contains(name)) read(*found, value.*field);
    });
  } else if constexpr (List<T>) {
    for (const json::value& each : in.as_array()) read(each, value.emplace_back());
  } else if constexpr (Optional<T>) {
    if (!in.is_null()) read(in, value.emplace());
  } else if constexpr (std::is_enum_v<T>) {
    read_enum(in.as_string(), value);
  } else if constexpr (std::same_as<T, std::string>) {
    value = in.as_string();
  } else if constexpr (std::same_as<T, bool>) {
    value = in.as_bool();
  } else {
    value = in.to_number<T>();
  }
}

}  // namespace zeroband::records
