// Picks the build of passes.cc that suits this CPU.
#include <algorithm>
#include <atomic>

#include "passes.h"

namespace jaxdecode {
namespace {

int WidestLanes() {
#ifdef JAXDECODE_X86_BUILDS
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f")) return 16;
  if (__builtin_cpu_supports("avx2")) return 8;  // Each such CPU has F16C too.
#endif
  return 4;
}

std::atomic<int> lanes = WidestLanes();

}  // namespace

const Passes& passes() {
#ifdef JAXDECODE_X86_BUILDS
  const int width = lanes.load(std::memory_order_relaxed);
  if (width == 16) return PassesOfWidth<16>();
  if (width == 8) return PassesOfWidth<8>();
#endif
  return PassesOfWidth<4>();
}

#pragma GCC visibility push(default)

// The float32s in a vector.
extern "C" int jaxdecode_lanes() { return lanes; }

// Keeps to vectors of at most 4, 8 or 16 lanes, so that one machine can check every build.
extern "C" void jaxdecode_limit_lanes(int most) { lanes = std::min(most, WidestLanes()); }

#pragma GCC visibility pop

}  // namespace jaxdecode
