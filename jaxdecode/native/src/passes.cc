#include "passes.h"

#include <type_traits>

#include "vector.h"
#include "vector_math.h"

namespace jaxdecode {
namespace {

// Calls `pass(dtype)` with the row's dtype as a constant.
template <typename Pass>
auto WithDtype(const Logits& row, Pass pass) {
  switch (row.dtype) {
    case Dtype::kBfloat16:
      return pass(std::integral_constant<Dtype, Dtype::kBfloat16>());
    case Dtype::kFloat16:
      return pass(std::integral_constant<Dtype, Dtype::kFloat16>());
    default:
      return pass(std::integral_constant<Dtype, Dtype::kFloat32>());
  }
}

Ints ToOrdinals(Floats values, int32_t least) {
  const Ints bits = Ints(values), magnitude = bits & kIntMax;
  const Ints ordinals = magnitude < least ? Ints{} : bits < 0 ? -magnitude : magnitude;
  return magnitude > kInfOrdinal ? Ints{} + kNanOrdinal : ordinals;
}

Floats FromOrdinals(Ints ordinals) {
  return Floats(ordinals < 0 ? (1u << 31) - Words(ordinals) : Words(ordinals));
}

// `cut` keeps a token if its ordinal is at least this.
Ints Bar(Cut cut, Ints ids) {
  return ids > cut.last ? Ints{} + (cut.ordinal + 1) : Ints{} + cut.ordinal;
}

// A cheaper order than the ordinals', for the passes over a row. Flipping the negative floats sorts
// them, and the subtraction wraps the NaNs that have a sign round to the top.
constexpr uint32_t kNegativeNans = 0x7FFFFF;

Ints Flip(Ints bits) { return bits ^ ((bits >> 31) & kIntMax); }
Ints ToCheapOrder(Floats values) { return Ints(Words(Flip(Ints(values))) - kNegativeNans); }
Floats FromCheapOrder(Ints places) { return Floats(Flip(Ints(Words(places) + kNegativeNans))); }

// The lowest place in the cheap order of a logit whose ordinal is at least `ordinal`.
int32_t LowestPlace(int32_t ordinal, int32_t least) {
  const int32_t lowest_zero = 1 - std::max(least, 1);
  const int32_t flipped = ordinal > 0 ? std::clamp(ordinal, least, kInfOrdinal + 1)
                                      : std::min(ordinal, lowest_zero) - 1;
  return flipped - kNegativeNans;
}

// Weighs the groups that reach `floor`. `keep(logits, ids, weights)` zeroes the tokens that are
// cut.
template <typename Keep>
double WeighRow(const Logits& row, const int32_t* maxima, int32_t floor, Weighing weighing,
                float* masses, double* moment, Keep keep) {
  const auto pass = [&](auto dtype, auto has_moment) {
    double mass = 0, total = 0;
    for (int32_t g = 0; g < row.groups; ++g) {
      masses[g] = 0;
      if (maxima[g] < floor) continue;
      const std::byte* group = row.Group(g);
      Floats terms[kGroup / kLanes];
      mass += masses[g] = SumOfGroup([&](int i) {
        const Floats logits = LoadLogits<dtype>(group, i), powers = Powers(logits, weighing);
        const Floats weights = keep(logits, LaneNumbers() + i + g * kGroup, Exp2(powers));
        if (has_moment) terms[i / kLanes] = weights * powers;
        return weights;
      });
      if (has_moment) total += SumOfGroup([&](int i) { return terms[i / kLanes]; });
    }
    if (has_moment) *moment = total * kLn2;
    return mass;
  };
  return WithDtype(row, [&](auto dtype) {
    return moment ? pass(dtype, std::true_type()) : pass(dtype, std::false_type());
  });
}

class VectorPasses final : public Passes {
 public:
  int32_t Summarise(const Logits& row, int32_t* maxima) const override {
    WithDtype(row, [&](auto dtype) {
      for (int32_t g = 0; g < row.groups; ++g) {
        const std::byte* group = row.Group(g);
        Ints best = ToCheapOrder(LoadLogits<dtype>(group, 0));
        for (int i = kLanes; i < kGroup; i += kLanes) {
          best = Max(best, ToCheapOrder(LoadLogits<dtype>(group, i)));
        }
        maxima[g] = Fold<int32_t>(best, Max);
      }
    });
    Store(Ints{} + std::numeric_limits<int32_t>::min(), maxima + row.groups);  // It is -inf.
    Ints top = Ints{} + kAbsent;
    for (int32_t g = 0; g < row.groups; g += kLanes) {
      const Ints ordinals = ToOrdinals(FromCheapOrder(Load<Ints>(maxima + g)), row.least);
      Store(ordinals, maxima + g);
      top = Max(top, ordinals);
    }
    return Fold<int32_t>(top, Max);
  }

  double WeighGroups(const Logits& row, const int32_t* maxima, int32_t floor, Weighing weighing,
                     float* masses, double* moment) const override {
    const auto all = [](Floats, Ints, Floats weights) { return weights; };
    return WeighRow(row, maxima, floor, weighing, masses, moment, all);
  }

  Tally WeighWithin(const Logits& row, const int32_t* maxima, Cut cut, Weighing weighing,
                    float* masses, double* moment) const override {
    const Ints with_ties = Ints{} + LowestPlace(cut.ordinal, row.least);
    const Ints without_ties = Ints{} + LowestPlace(cut.ordinal + 1, row.least);
    Ints counts = {};
    const auto keep = [&](Floats logits, Ints ids, Floats weights) {
      const Ints kept = ToCheapOrder(logits) >= (ids > cut.last ? without_ties : with_ties);
      counts = kept ? counts + 1 : counts;
      return kept ? weights : Floats{};
    };
    const double mass = WeighRow(row, maxima, cut.ordinal, weighing, masses, moment, keep);
    return {Fold<int32_t>(counts, Add), mass};
  }

  List Sweep(const Logits& row, const int32_t* maxima, int32_t threshold,
             List into) const override {
    return WithDtype(row, [&](auto dtype) {
      const int32_t least = row.least, groups = row.groups;
      const Ints lowest = Ints{} + LowestPlace(threshold, least);
      List list = {into.ordinals, into.ids};
      for (int32_t g = 0; g < groups; ++g) {
        if (maxima[g] < threshold) continue;
        const std::byte* group = row.Group(g);
        Ints ids = LaneNumbers() + g * kGroup;
        for (int i = 0; i < kGroup; i += kLanes, ids += kLanes) {
          const Floats logits = LoadLogits<dtype>(group, i);
          AppendWhereAtLeast(ToCheapOrder(logits), lowest, Ints(logits), ids, list);
        }
      }
      // Only now do the listed logits become ordinals.
      for (int32_t i = 0; i < list.size; i += kLanes) {
        Store(ToOrdinals(Load<Floats>(list.ordinals + i), least), list.ordinals + i);
      }
      return Closed(list);
    });
  }

  Tally Measure(List list, Cut cut, const Weighing* weighing) const override {
    Ints counts = {};
    double mass = 0;
    if (weighing == nullptr) {
      for (int32_t i = 0; i < list.size; i += kLanes) {
        counts = Kept(list, i, cut) ? counts + 1 : counts;
      }
    } else {
      for (int32_t first = 0; first < list.size; first += kGroup) {
        mass += SumOfGroup([&](int i) {
          counts = Kept(list, first + i, cut) ? counts + 1 : counts;
          return KeptWeights(list, first + i, cut, *weighing);
        });
      }
    }
    return {Fold<int32_t>(counts, Add), mass};
  }

  List Inside(List list, Cut cut, List into) const override { return Side<true>(list, cut, into); }

  List Outside(List list, Cut cut, List into) const override {
    return Side<false>(list, cut, into);
  }

  void Weights(List list, Cut cut, Weighing weighing, float* weights) const override {
    for (int32_t i = 0; i < list.size; i += kLanes) {
      Store(KeptWeights(list, i, cut, weighing), weights + i);
    }
  }

  void Speeds(Key key, uint32_t stream, const int32_t* positions, int32_t size,
              float* speeds) const override {
    for (int32_t i = 0; i < size; i += kLanes) {
      Words x = Load<Words>(positions + i), y = Words{} + (key.first_stream + stream);
      Threefry(key, x, y);
      Store(1 / Exponential(x, y), speeds + i);
    }
  }

  void Widen(const Logits& row, const uint32_t* bitmask, int64_t words,
             float* into) const override {
    WithDtype(row, [&](auto dtype) {
      const Words lane_bits = (Words{} + 1) << Words(LaneNumbers());
      for (int32_t g = 0; g < row.groups; ++g) {
        const std::byte* group = row.Group(g);
        for (int first = 0; first < kGroup; first += 32) {
          const int32_t word = (g * kGroup + first) / 32;
          const uint32_t bits = bitmask == nullptr ? ~0u : word < words ? bitmask[word] : 0;
          for (int i = 0; i < 32; i += kLanes) {
            const Ints allowed = (lane_bits << i & bits) != 0;
            const Floats logits = LoadLogits<dtype>(group, first + i);
            Store(allowed ? logits : Floats{} - kInfinity, into + word * 32 + i);
          }
        }
      }
    });
  }

  void ZeroBelow(const Logits& row, const int32_t* maxima, float least,
                 std::byte* into) const override {
    WithDtype(row, [&](auto dtype) {
      constexpr size_t kBytes = ByteWidth(dtype);
      using Bits = Vector<std::conditional_t<kBytes == 4, int32_t, int16_t>>;
      std::memset(into, 0, row.size * kBytes);
      for (int32_t g = 0; g < row.groups; ++g) {
        if (FromOrdinal(maxima[g]) < least) continue;
        const std::byte* group = row.Group(g);
        Bits kept[kGroup / kLanes];
        for (int i = 0; i < kGroup; i += kLanes) {
          const Bits mask = __builtin_convertvector(LoadLogits<dtype>(group, i) >= least, Bits);
          kept[i / kLanes] = Load<Bits>(group + i * kBytes) & mask;
        }
        const int32_t first = g * kGroup;
        std::memcpy(into + first * kBytes, kept, std::min(kGroup, row.size - first) * kBytes);
      }
    });
  }

 private:
  static List Closed(List list) {
    list.Close();
    return list;
  }

  static Ints Kept(List list, int32_t i, Cut cut) {
    return Load<Ints>(list.ordinals + i) >= Bar(cut, Load<Ints>(list.ids + i));
  }

  static Floats KeptWeights(List list, int32_t i, Cut cut, Weighing weighing) {
    const Floats weights = Weigh(FromOrdinals(Load<Ints>(list.ordinals + i)), weighing);
    return Kept(list, i, cut) ? weights : Floats{};
  }

  template <bool kInside>
  static List Side(List list, Cut cut, List into) {
    into.size = 0;
    int32_t i = 0;
    for (; i < list.size; i += kLanes) {
      const Ints ordinals = Load<Ints>(list.ordinals + i), ids = Load<Ints>(list.ids + i);
      if (kInside) {
        AppendWhereAtLeast(ordinals, Bar(cut, ids), ordinals, ids, into);
      } else {
        AppendWhereAtLeast(Bar(cut, ids), ordinals + 1, ordinals, ids, into);
      }
    }
    if (!kInside) into.size -= i - list.size;  // The places past the end are outside every cut.
    return Closed(into);
  }
};

}  // namespace

template <>
const Passes& PassesOfWidth<kLanes>() {
  static const VectorPasses instance;
  return instance;
}

}  // namespace jaxdecode
