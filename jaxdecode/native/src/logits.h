// A view of one row of logits, in any of the three dtypes, as whole groups.
#pragma once

#include <algorithm>
#include <cstddef>

#include "ranking.h"

namespace jaxdecode {

enum class Dtype { kFloat32, kBfloat16, kFloat16 };

constexpr size_t ByteWidth(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }

// Sampling ranks subnormals as zero, since a float maximum may make them so. `top_k` orders them.
// The values are the `least` of `ToOrdinal`.
enum Subnormals : int32_t { kSubnormalsZero = kTinyOrdinal, kSubnormalsOrdered = 0 };

inline float ReadLogit(const std::byte* address, Dtype dtype) {
  const auto read = [address](auto value) {
    std::memcpy(&value, address, sizeof value);
    return value;
  };
  if (dtype == Dtype::kFloat32) return read(float{});
  const uint32_t bits = read(uint16_t{});
  if (dtype == Dtype::kBfloat16) return BitCast<float>(bits << 16);
  const uint32_t exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float magnitude =
      exponent == 0
          ? static_cast<float>(fraction) * 0x1p-24f
          : BitCast<float>((exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13);
  return bits >> 15 ? -magnitude : magnitude;
}

class Logits {
 public:
  Logits(const void* data, Dtype dtype, int32_t size, Subnormals subnormals = kSubnormalsZero)
      : dtype(dtype),
        size(size),
        groups(CeilDiv(size, kGroup)),
        least(subnormals),
        data_(static_cast<const std::byte*>(data)) {
    const int32_t ragged = size % kGroup;
    if (ragged == 0) return;
    const uint32_t two_bytes = dtype == Dtype::kBfloat16 ? 0xFF80FF80 : 0xFC00FC00;
    std::fill_n(end_, kGroup, dtype == Dtype::kFloat32 ? BitCast<uint32_t>(-kInfinity) : two_bytes);
    std::memcpy(end_, Address(size - ragged), ragged * ByteWidth(dtype));
  }

  const std::byte* Address(int32_t id) const { return data_ + id * ByteWidth(dtype); }

  // A group's `kGroup` logits. The last group is filled out with -inf.
  const std::byte* Group(int32_t group) const {
    return group < size / kGroup ? Address(group * kGroup)
                                 : reinterpret_cast<const std::byte*>(end_);
  }

  // How many of them are the row's own.
  int32_t Tokens(int32_t group) const { return std::min(kGroup, size - group * kGroup); }

  int32_t Ordinal(int32_t id) const { return ToOrdinal(ReadLogit(Address(id), dtype), least); }

  const Dtype dtype;
  const int32_t size, groups;
  const int32_t least;  // As `ToOrdinal` takes it.

 private:
  const std::byte* data_;
  uint32_t end_[kGroup];
};

// `[rows, V]`, or `[rows, beams, V]` with a row's beams in turn.
struct LogitsBatch {
  const std::byte* data;
  Dtype dtype;
  int32_t size;
  int64_t rows, beams;

  const std::byte* Address(int64_t index, int32_t id) const {
    return data + (index * size + id) * ByteWidth(dtype);
  }

  int32_t Ordinal(int64_t index, int32_t id) const {
    return ToOrdinal(ReadLogit(Address(index, id), dtype), kSubnormalsZero);
  }

  Logits At(int64_t index, Subnormals subnormals = kSubnormalsZero) const {
    return {Address(index, 0), dtype, size, subnormals};
  }
};

}  // namespace jaxdecode
