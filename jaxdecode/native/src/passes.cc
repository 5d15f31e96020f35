#include "passes.h"

#include <type_traits>

#include "lane_rows.h"
#include "vector.h"
#include "vector_math.h"

namespace jaxdecode {
namespace {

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

// A cut through a row that has no NaN, as the lowest logits that it keeps.
class Bars {
 public:
  Bars(Cut cut, int32_t least)
      : last_(cut.last),
        with_ties_(FromCheapOrder(Ints{} + LowestPlace(cut.ordinal, least))),
        without_ties_(
            FromCheapOrder(Ints{} + LowestPlace(std::min(cut.ordinal, kInfOrdinal) + 1, least))) {}

  // For the logits from the id `first` on. Only one vector of a row needs both bars.
  Ints Keep(Floats logits, int32_t first) const {
    if (first > last_) return logits >= without_ties_;
    if (first + (kLanes - 1) <= last_) return logits >= with_ties_;
    return logits >= (LaneNumbers() + first > last_ ? without_ties_ : with_ties_);
  }

 private:
  const int32_t last_;
  const Floats with_ties_, without_ties_;
};

// Weighs the groups that reach `floor`. `keep(logits, first id, weights)` zeroes what is cut.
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
      mass += masses[g] = SumOfGroup(row.Tokens(g), [&](int i) {
        const Floats logits = LoadLogits<dtype>(group, i), powers = Powers(logits, weighing);
        const Floats weights = keep(logits, g * kGroup + i, Exp2(powers));
        if (has_moment) terms[i / kLanes] = weights * powers;
        return weights;
      });
      if (has_moment) total += SumOfGroup(row.Tokens(g), [&](int i) { return terms[i / kLanes]; });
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
    const auto all = [](Floats, int32_t, Floats weights) { return weights; };
    return WeighRow(row, maxima, floor, weighing, masses, moment, all);
  }

  Tally WeighWithin(const Logits& row, const int32_t* maxima, Cut cut, Weighing weighing,
                    float* masses, double* moment) const override {
    const Bars bars(cut, row.least);
    Ints counts = {};
    const auto keep = [&](Floats logits, int32_t first, Floats weights) {
      const Ints kept = bars.Keep(logits, first);
      counts -= kept;
      return Floats(kept & Ints(weights));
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
        for (int i = 0, end = row.Tokens(g); i < end; i += kLanes, ids += kLanes) {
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
        mass += SumOfGroup(list.size - first, [&](int i) {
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

  void WeighTokens(const Logits& row, int32_t group, Cut cut, Weighing weighing,
                   float* weights) const override {
    WithDtype(row, [&](auto dtype) {
      for (int i = 0; i < row.Tokens(group); i += kLanes) {
        const Ints ordinals = ToOrdinals(LoadLogits<dtype>(row.Group(group), i), row.least);
        const Ints kept = ordinals >= Bar(cut, LaneNumbers() + (group * kGroup + i));
        Store(kept ? Weigh(FromOrdinals(ordinals), weighing) : Floats{}, weights + i);
      }
    });
  }

  int32_t Winner(Key key, uint32_t stream, const int32_t* positions, int32_t first,
                 const float* weights, int32_t size) const override {
    const LaneKeys keys = {{Words{} + key.words[0], Words{} + key.words[1]},
                           Words{} + key.first_stream};
    Floats highest = Floats{} - 1;
    Ints leaders = {};
    for (int32_t i = 0; i < size; i += kLanes) {
      const Ints runners = LaneNumbers() + i;
      const Words own = positions ? Load<Words>(positions + i) : Words(runners + first);
      const Floats scores = Load<Floats>(weights + i) * Speeds(keys, Words{} + stream, own);
      const Ints leads = (runners < size ? scores : highest) > highest;
      highest = leads ? scores : highest;
      leaders = leads ? runners : leaders;
    }
    return Fold<int32_t>(highest == Fold<float>(highest, Max) ? leaders : Ints{} + kIntMax, Min);
  }

  bool RankIfShort(List list) const override {
    constexpr int32_t kMost = 16 * kLanes;  // Past this, a sort is faster.
    if (list.size > kMost) return false;
    int32_t ordinals[kMost], ids[kMost], places[kMost];
    for (int32_t i = 0; i < list.size; i += kLanes) {
      const Ints own = Load<Ints>(list.ordinals + i);
      Store(own, ordinals + i);
      Store(Load<Ints>(list.ids + i), ids + i);
      // A tie goes to the earlier entry.
      const int32_t past = std::min(i + kLanes, list.size);
      Ints ahead = Exceeding(own - 1, list.ordinals, i) +
                   Exceeding(own, list.ordinals + past, list.size - past);
      for (int32_t j = i; j < past; ++j) {
        ahead -= list.ordinals[j] > (LaneNumbers() > j - i ? own - 1 : own);
      }
      Store(ahead, places + i);
    }
    for (int32_t i = 0; i < list.size; ++i) {
      list.ordinals[places[i]] = ordinals[i];
      list.ids[places[i]] = ids[i];
    }
    return true;
  }

  int32_t ReachedBy(const Logits& row, int32_t count, int32_t columns) const override {
    int32_t maxima[kGroup];
    WithDtype(row, [&](auto dtype) {
      for (int32_t column = 0; column < columns; column += kLanes) {
        Ints best = ToCheapOrder(Floats{} - kInfinity);
        for (int32_t g = 0; g < row.groups; ++g) {
          const std::byte* group = row.Group(g);
          for (int i = column; i < kGroup; i += columns) {
            best = Max(best, ToCheapOrder(LoadLogits<dtype>(group, i)));
          }
        }
        Store(ToOrdinals(FromCheapOrder(best), row.least), maxima + column);
      }
    });
    Ints lowest = Ints{} + kIntMax;
    for (int32_t column = 0; column < columns; column += kLanes) {
      const Ints own = Load<Ints>(maxima + column);
      lowest = Exceeding(own, maxima, columns) < count ? Min(own, lowest) : lowest;
    }
    return Fold<int32_t>(lowest, Min);
  }

  void RankBlock(const Block& block, Subnormals subnormals, Rankings& into) const override {
    for (int32_t first = 0; first < block.rows; first += kLanes) {
      LaneRows rows(block, first, subnormals);
      rows.Rank();
      rows.StoreRanked(into, first);
    }
  }

  void SampleBlock(const Block& block, const BlockRequest& request,
                   BlockDraws& into) const override {
    for (int32_t first = 0; first < block.rows; first += kLanes) {
      const LaneSampler sampler(block, first, request);
      if (request.wants_cutoffs) sampler.StoreCutoffs(into, first, request);
      if (!request.keys) continue;
      const Key* own = request.keys + first;
      const int count = std::min(kLanes, block.rows - first);
      const LaneKeys keys = {{ByLane(count, [own](int i) { return own[i].words[0]; }),
                              ByLane(count, [own](int i) { return own[i].words[1]; })},
                             ByLane(count, [own](int i) { return own[i].first_stream; })};
      Store(sampler.Draw(keys), &into.token[first]);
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
      std::memset(into, 0, row.size * kBytes);
      for (int32_t g = 0; g < row.groups; ++g) {
        if (FromOrdinal(maxima[g]) < least) continue;
        const std::byte* group = row.Group(g);
        std::byte kept[kGroup * kBytes];
        for (int i = 0; i < kGroup; i += kLanes) CopyAtLeast<dtype>(group, i, least, kept);
        const int32_t first = g * kGroup;
        std::memcpy(into + first * kBytes, kept, std::min(kGroup, row.size - first) * kBytes);
      }
    });
  }

  PerRow<float> ZeroBelowShares(const Block& block, const PerRow<float>& shares,
                                std::byte* into) const override {
    PerRow<float> tops;
    WithDtype(block.batch, [&](auto dtype) {
      const int32_t size = block.batch.size, bytes = size * ByteWidth(dtype);
      const int32_t last = std::max(size - kLanes, 0);  // This vector may overlap the one before.
      const Ints is_own = LaneNumbers() < size;
      const std::byte* data = block.batch.Address(block.first, 0);
      for (int32_t first = 0; first < block.rows; first += kLanes) {
        Ints best[kLanes], columns[kLanes];
#pragma GCC unroll 16
        for (int32_t lane = 0; lane < kLanes; ++lane) {
          if (first + lane >= block.rows) {
            best[lane] = Ints{};
            continue;
          }
          const std::byte* row = data + (first + lane) * bytes;
          Ints own = ToCheapOrder(is_own ? LoadLogits<dtype>(row, last) : Floats{} - kInfinity);
          for (int32_t i = 0; i < last; i += kLanes) {
            own = Max(own, ToCheapOrder(LoadLogits<dtype>(row, i)));
          }
          best[lane] = own;
        }
        Transpose(best, columns);
        for (const Ints column : columns) columns[0] = Max(columns[0], column);
        Store(FromCheapOrder(columns[0]), &tops[first]);
      }
      for (int32_t row = 0; row < block.rows; ++row) {
        const float least = shares[row] * tops[row];
        for (int32_t i = 0; i < last; i += kLanes) {
          CopyAtLeast<dtype>(data + row * bytes, i, least, into + row * bytes);
        }
        CopyAtLeast<dtype>(data + row * bytes, last, least, into + row * bytes);
      }
    });
    return tops;
  }

  bool AreProbabilities(const Logits& row) const override {
    return WithDtype(row, [&](auto dtype) {
      // As unsigned integers, negative numbers are above infinity. Only -0 must not be.
      const auto bits = [&](int32_t g, int i) {
        const Words own = Words(LoadLogits<dtype>(row.Group(g), i));
        return own == 1u << 31 ? Words{} : own;
      };
      Words highest = {};
      const int32_t last = row.groups - 1;
      for (int32_t g = 0; g < last; ++g) {
        for (int i = 0; i < kGroup; i += kLanes) highest = Max(highest, bits(g, i));
      }
      for (int i = 0; i < row.Tokens(last); i += kLanes) {
        highest = LaneNumbers() + i < row.Tokens(last) ? Max(highest, bits(last, i)) : highest;
      }
      return Fold<uint32_t>(highest, Max) < kInfOrdinal;
    });
  }

  void LogResidual(const Logits& target, const Cutoff& cutoff, float scale, const Logits* draft,
                   float* into) const override {
    constexpr float kNegligible = -200;  // As in draft_probs.py.
    const Weighing weighing = {cutoff.top, scale};
    const float share = 1 / cutoff.mass;
    const Bars bars(cutoff.cut, target.least);
    const auto pass = [&](auto dtype, auto draft_dtype) {
      for (int32_t g = 0; g < target.groups; ++g) {
        const std::byte* group = target.Group(g);
        for (int i = 0, end = target.Tokens(g); i < end; i += kLanes) {
          const Floats logits = LoadLogits<dtype>(group, i);
          const Ints kept = bars.Keep(logits, g * kGroup + i);
          Floats result = (logits - weighing.top) * scale;
          if (draft && Any(kept)) {
            const Floats rest =
                Weigh(logits, weighing) * share - LoadLogits<draft_dtype>(draft->Group(g), i);
            result = rest >= kTiny ? Log(rest) : result + kNegligible;
          }
          Store(kept ? result : Floats{} - kInfinity, into + g * kGroup + i);
        }
      }
    };
    WithDtype(target, [&](auto dtype) {
      WithDtype(draft ? *draft : target, [&](auto draft_dtype) { pass(dtype, draft_dtype); });
    });
  }

 private:
  static List Closed(List list) {
    list.Close();
    return list;
  }

  // Copies the vector at `i`, with 0 for the entries under `least`.
  template <Dtype kDtype>
  static void CopyAtLeast(const std::byte* from, int32_t i, float least, std::byte* into) {
    constexpr size_t kBytes = ByteWidth(kDtype);
    using Bits = Vector<std::conditional_t<kBytes == 4, int32_t, int16_t>>;
    const Bits mask = __builtin_convertvector(LoadLogits<kDtype>(from, i) >= least, Bits);
    Store(Load<Bits>(from + i * kBytes) & mask, into + i * kBytes);
  }

  // How many of `size` ordinals exceed each lane of `own`.
  static Ints Exceeding(Ints own, const int32_t* ordinals, int32_t size) {
    Ints even = {}, odd = {};  // Two sums, so that neither waits for the other.
    for (int32_t i = 0; i + 1 < size; i += 2) {
      even = ordinals[i] > own ? even + 1 : even;
      odd = ordinals[i + 1] > own ? odd + 1 : odd;
    }
    return even + odd - (size % 2 ? ordinals[size - 1] > own : Ints{});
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
