#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace lockstep::detail {

template <class Number>
std::string little_endian(Number value) {
  static_assert(std::endian::native == std::endian::little);
  const auto bytes = std::bit_cast<std::array<char, sizeof(Number)>>(value);
  return {bytes.begin(), bytes.end()};
}

/// Writes a Protocol Buffers message, field by field. LibTorch carries its own protobuf, so a second is not linked.
class Message {
 public:
  Message& integer(unsigned field, int64_t value) { return key(field, kVarint).varint(value); }
  Message& real(unsigned field, double value) { return key(field, kEightBytes).raw(little_endian(value)); }
  Message& single(unsigned field, float value) { return key(field, kFourBytes).raw(little_endian(value)); }
  Message& text(unsigned field, std::string_view value) { return key(field, kSized).varint(value.size()).raw(value); }
  Message& message(unsigned field, const Message& inner) { return text(field, inner.bytes_); }

  Message& reals(unsigned field, std::span<const double> values) {
    key(field, kSized).varint(values.size_bytes());
    for (const double value : values) raw(little_endian(value));
    return *this;
  }

  [[nodiscard]] const std::string& bytes() const { return bytes_; }

 private:
  static constexpr unsigned kVarint = 0, kEightBytes = 1, kSized = 2, kFourBytes = 5;

  Message& key(unsigned field, unsigned wire_type) { return varint(field << 3U | wire_type); }

  Message& varint(uint64_t value) {
    for (; value >= 0x80; value >>= 7U) bytes_ += static_cast<char>(value | 0x80U);
    bytes_ += static_cast<char>(value);
    return *this;
  }

  Message& raw(std::string_view bytes) {
    bytes_ += bytes;
    return *this;
  }

  std::string bytes_;
};

}  // namespace lockstep::detail
