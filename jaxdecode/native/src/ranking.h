// The order of tokens (by value, descending, then by id) and cuts through it: see ranking.py.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

namespace jaxdecode {

constexpr int32_t kGroup = 128;  // Tokens per entry of a row's summary.
constexpr int32_t kIntMax = std::numeric_limits<int32_t>::max();
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr float kTiny = std::numeric_limits<float>::min();  // The least normal float32.

constexpr int32_t kInfOrdinal = 0x7F800000;
constexpr int32_t kNanOrdinal = 0x7F810000;
constexpr int32_t kMinOrdinal = 1 - kInfOrdinal;  // The lowest finite value.
constexpr int32_t kAbsent = -kIntMax;             // Of a place that holds no token: below -inf.
constexpr int32_t kTinyOrdinal = 0x00800000;

template <typename To, typename From>
To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

constexpr int32_t CeilDiv(int32_t a, int32_t b) { return a / b + (a % b > 0); }

// An int32 that sorts as the float does, with -0 equal to +0 and every NaN first. Magnitudes whose
// bits are under `least` rank as zero.
inline int32_t ToOrdinal(float value, int32_t least = 0) {
  const int32_t bits = BitCast<int32_t>(value), magnitude = bits & kIntMax;
  if (magnitude > kInfOrdinal) return kNanOrdinal;
  return magnitude < least ? 0 : bits < 0 ? -magnitude : magnitude;
}

inline float FromOrdinal(int32_t ordinal) {
  return BitCast<float>(ordinal < 0 ? std::numeric_limits<int32_t>::min() - ordinal : ordinal);
}

struct Token {
  int32_t ordinal, id;

  bool Outranks(Token other) const {
    return ordinal != other.ordinal ? ordinal > other.ordinal : id < other.id;
  }
};

// A prefix of the order: ordinals above `ordinal`, and its ties up to the id `last`.
struct Cut {
  int32_t ordinal, last;

  static constexpr Cut At(int32_t ordinal) { return {ordinal, kIntMax}; }
  static Cut Through(Token token) { return {token.ordinal, token.id}; }
  static Cut Before(Token token) { return {token.ordinal, token.id - 1}; }

  bool Keeps(Token token) const {
    return token.ordinal > ordinal || (token.ordinal == ordinal && token.id <= last);
  }
};

constexpr Cut kEverything = Cut::At(kMinOrdinal);  // But for the tokens that -inf bans.

// How many tokens a cut keeps, and their total weight.
struct Tally {
  int32_t tokens = 0;
  double mass = 0;

  Tally operator+(Tally other) const { return {tokens + other.tokens, mass + other.mass}; }
};

// All that it takes to tell a row's survivors and their probabilities. The default is a bad row's.
struct Cutoff {
  float top = kNan;  // The best logit.
  Cut cut = Cut::At(kIntMax);
  float mass = 1;  // The survivors' total weight.
  int32_t survivors = 0;
};

// In float64, so that every libm rounds it to the same float32.
inline float LogMass(float mass) { return std::log(double{mass}); }

// Where a prefix ends: at so many `tokens`, at so much `mass`, or at the ordinal `floor`.
struct Goal {
  int32_t tokens = kIntMax;
  float mass = kInfinity;
  int32_t floor = kMinOrdinal;

  bool IsMet(Tally tally) const {
    return tally.tokens >= tokens || (tally.tokens > 0 && static_cast<float>(tally.mass) >= mass);
  }
};

// A token's weight is exp((logit - top) * scale): its unnormalised probability, 1 for the best.
struct Weighing {
  float top, scale;
};

}  // namespace jaxdecode
