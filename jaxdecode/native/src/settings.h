// The sampling settings, and what they mean for one row: see settings.py.
#pragma once

#include <algorithm>
#include <cmath>

#include "ranking.h"

namespace jaxdecode {

// These three decide which token a key draws, so they must equal those of filters.py and draws.py.
constexpr int32_t kMaxRace = 256;
constexpr int kMaxRounds = 4;
constexpr float kMargin = 0x1p-14f;

// A PRNG key's words. Rows that share them differ in the first stream that they use.
struct Key {
  uint32_t words[2];
  uint32_t first_stream;
};

inline bool Between(float low, float value, float high = std::numeric_limits<float>::max()) {
  return value >= low && value <= high;
}

struct Settings {
  float temperature = 1;
  int32_t top_k = 0;
  float top_p = 1;
  float min_p = 0;
  bool min_p_first = false;
  bool top_p_first = false;

  bool InRange() const {
    return Between(0, temperature) && Between(0, top_p, 1) && Between(0, min_p, 1);
  }

  // 1 / temperature. It is finite and nonzero, so that it turns neither 0 nor -inf to NaN.
  float Scale() const { return temperature >= kTiny ? 1 / std::min(temperature, 1 / kTiny) : 1; }

  // The most tokens that survive in a vocabulary of `size`: 1 if greedy, `kIntMax` if any.
  int32_t Limit(int32_t size) const {
    if (temperature < kTiny) return 1;
    return top_k <= 0 || top_k >= size ? kIntMax : top_k;
  }

  // Whether top-p is a share of what another filter leaves.
  bool Renormalises(int32_t size) const {
    return top_p < 1 && ((Limit(size) < kIntMax && !top_p_first) || (min_p > 0 && min_p_first));
  }

  // The lowest ordinal that min-p allows, when the best is `top`.
  int32_t Floor(int32_t top) const {
    if (min_p == 0) return kMinOrdinal;
    // Keeps min-p inclusive for a token exactly on its threshold, when the logarithm rounds up.
    constexpr float kLogSlack = 1 + 0x1p-21f;
    const float gap = static_cast<float>(std::log(double{min_p})) * kLogSlack * temperature;
    const float best = FromOrdinal(top), threshold = best + gap;
    const bool rounded_down = threshold - best < gap;
    return std::clamp(ToOrdinal(threshold) + rounded_down, kMinOrdinal, top);
  }
};

}  // namespace jaxdecode
