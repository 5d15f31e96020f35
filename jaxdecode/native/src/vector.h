// Vectors as wide as the instruction set that this file is compiled for, and the few operations on
// them that the compiler's own operators lack. A comparison gives -1 in each lane where it holds.
#pragma once

#include <array>
#include <type_traits>
#include <utility>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "logits.h"
#include "scratch.h"

namespace jaxdecode {
namespace {  // The same names have another width in each build of passes.cc.

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

constexpr int kSumLanes = 16;

template <typename T, int kSize>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kSize * sizeof(T))));
};

template <typename T, int kSize = kLanes>
using Vector = typename VectorOf<T, kSize>::Type;
using Floats = Vector<float>;
using Ints = Vector<int32_t>;
using Words = Vector<uint32_t>;

template <typename V>
V Load(const void* address) {
  V vector;
  std::memcpy(&vector, address, sizeof vector);
  return vector;
}

template <typename V>
void Store(V vector, void* address) {
  std::memcpy(address, &vector, sizeof vector);
}

inline Ints LaneNumbers() {
  constexpr int32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return Load<Ints>(kNumbers);
}

inline Floats ToFloats(Ints x) { return __builtin_convertvector(x, Floats); }

constexpr auto Max = [](auto a, auto b) { return a > b ? a : b; };
constexpr auto Min = [](auto a, auto b) { return a < b ? a : b; };
constexpr auto Add = [](auto a, auto b) { return a + b; };

// Combines the two halves of a vector, then the halves of that, and so on.
template <typename T, int kSize = kLanes, typename Combine>
T Fold(Vector<T, kSize> vector, Combine combine) {
  if constexpr (kSize == 4) {
    return combine(combine(vector[0], vector[2]), combine(vector[1], vector[3]));
  } else {
    const auto halves = BitCast<std::array<Vector<T, kSize / 2>, 2>>(vector);
    return Fold<T, kSize / 2>(combine(halves[0], halves[1]), combine);
  }
}

inline bool Any(Ints x) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask(__m512i(x), __m512i(x));
#else
  return Fold<int32_t>(x, [](auto a, auto b) { return a | b; });
#endif
}

// `value(i)` in each of the first `count` lanes, and the first one's in the rest.
template <typename Value>
auto ByLane(int count, Value value) {
  using Lanes = Vector<decltype(value(0))>;
  Lanes lanes = Lanes{} + value(0);
  for (int i = 1; i < count; ++i) lanes[i] = value(i);
  return lanes;
}

// The lanes of `a` and `b` in turn, from the lane `kFirst` on.
template <int kFirst, int... kLane>
Ints Interleave(Ints a, Ints b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kLanes)...);
#else
  return __builtin_shuffle(a, b, Ints{(kFirst + kLane / 2 + kLane % 2 * kLanes)...});
#endif
}

// Writes the columns of a square. Each round moves one bit of a row's number into the lane's.
template <int kLeft = kLanes>
[[gnu::always_inline]] inline void Transpose(const Ints (&rows)[kLanes], Ints* columns) {
  constexpr std::make_integer_sequence<int, kLanes> kEach;
  Ints mixed[kLanes];
  Ints* into = kLeft == 2 ? columns : mixed;
#pragma GCC unroll 8
  for (int i = 0; i < kLanes / 2; ++i) {
    into[2 * i] = Interleave<0>(rows[i], rows[i + kLanes / 2], kEach);
    into[2 * i + 1] = Interleave<kLanes / 2>(rows[i], rows[i + kLanes / 2], kEach);
  }
  if constexpr (kLeft > 2) Transpose<kLeft / 2>(mixed, columns);
}

// The sum of `term(i)` for the vectors at i = 0, kLanes... of a group, whose terms from `size` on
// are 0. It adds in the order of 16 lanes whatever the width, so that every CPU gives the same
// bits.
template <typename Term>
float SumOfGroup(int size, Term term) {
  constexpr int kParts = kSumLanes / kLanes;
  Floats parts[kParts] = {};
  const auto add = [&](int i) __attribute__((always_inline)) {
    for (int part = 0; part < kParts; ++part) parts[part] += term(i + part * kLanes);
  };
  if (size >= kGroup) {
#pragma GCC unroll 8
    for (int i = 0; i < kGroup; i += kSumLanes) add(i);
  } else {
    for (int i = 0; i < size; i += kSumLanes) add(i);
  }
  for (int half = kParts / 2; half > 0; half /= 2) {
    for (int part = 0; part < half; ++part) parts[part] += parts[part + half];
  }
  return Fold<float>(parts[0], Add);
}

inline Words LoadUint16(const void* address) {
#if defined(__AVX512F__)
  return Words(_mm512_maskz_cvtepu16_epi32(0xFFFF, Load<__m256i>(address)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(Load<__m128i>(address)));
#else
  return __builtin_convertvector(Load<Vector<uint16_t>>(address), Words);
#endif
}

inline Floats LoadFloat16(const void* address) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xFFFF, Load<__m256i>(address));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(Load<__m128i>(address));
#else
  const Words bits = LoadUint16(address);
  const Ints magnitude = Ints(bits & 0x7FFF);
  const Ints normal = (magnitude << 13) + (112 << 23), special = (magnitude << 13) | kInfOrdinal;
  const Ints subnormal = Ints(ToFloats(magnitude) * 0x1p-24f);
  const Ints wide = magnitude < 0x400 ? subnormal : magnitude < 0x7C00 ? normal : special;
  return Floats(Words(wide) | (bits >> 15 << 31));
#endif
}

// The logits from `i` on of a group, as float32.
template <Dtype kDtype>
Floats LoadLogits(const std::byte* group, int i) {
  const std::byte* address = group + i * ByteWidth(kDtype);
  if constexpr (kDtype == Dtype::kFloat32) return Load<Floats>(address);
  if constexpr (kDtype == Dtype::kBfloat16) return Floats(LoadUint16(address) << 16);
  return LoadFloat16(address);
}

// Calls `pass(dtype)` with the row's dtype as a constant.
template <typename Source, typename Pass>
auto WithDtype(const Source& row, Pass pass) {
  switch (row.dtype) {
    case Dtype::kBfloat16:
      return pass(std::integral_constant<Dtype, Dtype::kBfloat16>());
    case Dtype::kFloat16:
      return pass(std::integral_constant<Dtype, Dtype::kFloat16>());
    default:
      return pass(std::integral_constant<Dtype, Dtype::kFloat32>());
  }
}

inline Ints ToOrdinals(Floats values, int32_t least) {
  const Ints bits = Ints(values), magnitude = bits & kIntMax;
  const Ints ordinals = magnitude < least ? Ints{} : bits < 0 ? -magnitude : magnitude;
  return magnitude > kInfOrdinal ? Ints{} + kNanOrdinal : ordinals;
}

inline Floats FromOrdinals(Ints ordinals) {
  return Floats(ordinals < 0 ? (1u << 31) - Words(ordinals) : Words(ordinals));
}

#if defined(__AVX2__) && !defined(__AVX512F__)
// For each set of eight lanes, the numbers of its members, a byte each.
constexpr std::array<uint64_t, 256> kMembers = [] {
  std::array<uint64_t, 256> members = {};
  for (int set = 0; set < 256; ++set) {
    for (int lane = 7; lane >= 0; --lane) {
      if (set >> lane & 1) members[set] = members[set] << 8 | lane;
    }
  }
  return members;
}();
#endif

// Appends to `list` the tokens of the lanes where `a >= b`. It may write a whole vector.
inline void AppendWhereAtLeast(Ints a, Ints b, Ints ordinals, Ints ids, List& list) {
#if defined(__AVX512F__)
  const __mmask16 set = _mm512_cmpge_epi32_mask(__m512i(a), __m512i(b));
  Store(_mm512_maskz_compress_epi32(set, __m512i(ordinals)), list.ordinals + list.size);
  Store(_mm512_maskz_compress_epi32(set, __m512i(ids)), list.ids + list.size);
  list.size += __builtin_popcount(set);
#elif defined(__AVX2__)
  const int set = _mm256_movemask_ps(__m256(a >= b));
  const __m256i members = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kMembers[set]));
  Store(_mm256_permutevar8x32_epi32(__m256i(ordinals), members), list.ordinals + list.size);
  Store(_mm256_permutevar8x32_epi32(__m256i(ids), members), list.ids + list.size);
  list.size += __builtin_popcount(set);
#else
  const Ints set = a >= b;
  const auto halves = BitCast<std::array<uint64_t, 2>>(set);
  if ((halves[0] | halves[1]) == 0) return;
  for (int lane = 0; lane < kLanes; ++lane) {
    list.ordinals[list.size] = ordinals[lane];
    list.ids[list.size] = ids[lane];
    list.size -= set[lane];
  }
#endif
}

}  // namespace
}  // namespace jaxdecode
