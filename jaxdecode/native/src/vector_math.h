// Weights and random numbers, a vector at a time. They use no libm and no fused multiply-add, whose
// last bits would differ from one CPU to the next.
#pragma once

#include "vector.h"

namespace jaxdecode {
namespace {

constexpr float kLn2 = 0.693147181f, kLog2E = 1.44269504f;

// 2^x for x from -127 to 0, within 2e-7 of its size. It is exactly 1 at 0, and 0 below -126.5.
inline Floats Exp2(Floats x) {
  // Adding this rounds to a whole number, whose low bits are then a biased exponent.
  constexpr float kRounder = 0x1.8p23f + 127;
  const Floats rounded = x + kRounder, f = x - (rounded - kRounder);
  // A minimax fit of 2^f for f from -1/2 to 1/2, in pairs of terms that can be worked out at once.
  const Floats square = f * f, high = 0.009671513f + f * 0.0013264727f;
  const Floats rest = (0.24022242f + f * 0.055507336f) + square * high;
  return ((1 + f * 0.693147f) + square * rest) * Floats(Words(rounded) << 23);
}

// The powers of 2 that the logits weigh, which are finite even for -inf. The weighing may have a
// row in each lane.
template <typename AnyWeighing>
Floats Powers(Floats logits, const AnyWeighing& weighing) {
  const Floats x = (logits - weighing.top) * (weighing.scale * kLog2E);
  return Floats(Min(Words(x), Words(Floats{} - 127)));  // A negative float's bits grow as it falls.
}

inline Floats Weigh(Floats logits, Weighing weighing) { return Exp2(Powers(logits, weighing)); }

// The natural logarithm of a positive normal number. Any other lane gets some number.
inline Floats Log(Floats x) {
  constexpr int32_t kRootHalf = 0x3F3504F3;  // The bits of sqrt(1/2).
  const Ints shifted = Ints(Words(x) - kRootHalf);
  const Floats m = Floats((shifted & 0x7FFFFF) + kRootHalf);  // From sqrt(1/2) to sqrt(2).
  const Floats s = (m - 1) / (m + 1), z = s * s;              // log m is 2 atanh s.
  const Floats atanh = s + s * z * (1 / 3.f + z * (1 / 5.f + z * (1 / 7.f + z * (1 / 9.f))));
  return ToFloats(shifted >> 23) * kLn2 + 2 * atanh;
}

// A `Key` in each lane.
struct LaneKeys {
  Words words[2], first_stream;
};

// Threefry-2x32 with 20 rounds, in place (Salmon et al., "Parallel random numbers", 2011).
[[gnu::always_inline]] inline void Threefry(const LaneKeys& key, Words& x, Words& y) {
  constexpr int kRotations[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  const Words schedule[3] = {key.words[0], key.words[1], key.words[0] ^ key.words[1] ^ 0x1BD11BDA};
  x += schedule[0];
  y += schedule[1];
#pragma GCC unroll 5
  for (uint32_t block = 1; block <= 5; ++block) {
#pragma GCC unroll 4
    for (const int bits : kRotations[(block - 1) % 2]) {
      x += y;
      y = (y << bits | y >> (32 - bits)) ^ x;
    }
    x += schedule[block % 3];
    y += schedule[(block + 1) % 3] + block;
  }
}

// A positive, finite Exp(1) variate from 64 random bits, as in noise.py.
inline Floats Exponential(Words high, Words low) {
  const auto real = [](Words x) { return __builtin_convertvector(x, Floats); };
  Floats u = (real(high) + (real(low) + 0.5f) * 0x1p-32f) * 0x1p-32f;
  u = u < 1 ? u : Floats{} + (1 - 0x1p-24f);
  const Floats series = u * (1 + u * (1 / 2.f + u * (1 / 3.f + u * (1 / 4.f))));
  return u < 0x1p-5f ? series : -Log(1 - u);
}

// For a race: weights times speeds is largest at each entry in proportion to its weight.
[[gnu::always_inline]] inline Floats Speeds(const LaneKeys& keys, Words stream, Words positions) {
  stream += keys.first_stream;
  Threefry(keys, positions, stream);
  return 1 / Exponential(positions, stream);
}

}  // namespace
}  // namespace jaxdecode
