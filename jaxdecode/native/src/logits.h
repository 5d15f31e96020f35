// A view of one row of logits, in any of the three dtypes, as whole groups.
#pragma once

#include <algorithm>
#include <cstddef>

#include "ranking.h"

namespace jaxdecode {

enum class Dtype { kFloat32, kBfloat16, kFloat16 };

constexpr size_t ByteWidth(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }

// Sampling ranks subnormals as zero, since a float maximum may make them so. `top_k` orders them.
enum class Subnormals { kZero, kOrdered };

class Logits {
 public:
  Logits(const void* data, Dtype dtype, int32_t size, Subnormals subnormals = Subnormals::kZero)
      : dtype(dtype),
        size(size),
        groups(CeilDiv(size, kGroup)),
        least(subnormals == Subnormals::kZero ? kTinyOrdinal : 0),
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

  int32_t Ordinal(int32_t id) const { return ToOrdinal(Value(id), least); }

  const Dtype dtype;
  const int32_t size, groups;
  const int32_t least;  // As `ToOrdinal` takes it.

 private:
  template <typename T>
  T Read(int32_t id) const {
    T value;
    std::memcpy(&value, Address(id), sizeof value);
    return value;
  }

  float Value(int32_t id) const {
    if (dtype == Dtype::kFloat32) return Read<float>(id);
    const uint32_t bits = Read<uint16_t>(id);
    if (dtype == Dtype::kBfloat16) return BitCast<float>(bits << 16);
    const uint32_t exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float magnitude =
        exponent == 0
            ? static_cast<float>(fraction) * 0x1p-24f
            : BitCast<float>((exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13);
    return bits >> 15 ? -magnitude : magnitude;
  }

  const std::byte* data_;
  uint32_t end_[kGroup];
};

}  // namespace jaxdecode
