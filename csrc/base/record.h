// Names the fields of a struct that is serialised. The names are part of the protocol.
#pragma once

#include <boost/describe/class.hpp>
#include <boost/describe/enum.hpp>
#include <string_view>

// Stands right after the struct. The structured binding makes a forgotten field a compile error.
#define ZEROBAND_RECORD(Type, ...)                          \
  BOOST_DESCRIBE_STRUCT(Type, (), (__VA_ARGS__))            \
  inline void check_field_count(const Type& described) {    \
    [[maybe_unused]] const auto& [__VA_ARGS__] = described; \
  }

// The name under which a record travels as a message of its own.
#define ZEROBAND_TAG(Type, name) \
  constexpr std::string_view tag_of(const Type* /*unused*/) { return name; }
