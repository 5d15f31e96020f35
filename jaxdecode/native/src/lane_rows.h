// Part of a block, with a row in each lane: `Row` and `Sampler` for short rows. It ranks them
// whole, so a cut is a count of tokens, and no row has a branch of its own.
#pragma once

#include "block.h"
#include "vector.h"
#include "vector_math.h"

namespace jaxdecode {
namespace {

// A token of each row.
struct Tokens {
  Ints ordinals, ids;
};

class LaneRows {
 public:
  // The block's rows from `first` on. Lanes past its last row hold anything.
  LaneRows(const Block& block, int32_t first, Subnormals subnormals) : size(block.batch.size) {
    const LogitsBatch& batch = block.batch;
    const size_t bytes = size * ByteWidth(batch.dtype);
    const std::byte* data = batch.Address(block.first + first, 0);
    // The loads run up to a vector past the last lane's row, which the array may not have.
    std::byte copy[(kLongestInBlock + 1) * sizeof(Floats)];
    if (const int64_t left = batch.rows - block.first - first; (left - kLanes) * size < kLanes) {
      std::memset(copy, 0, kLanes * bytes + sizeof(Floats));
      std::memcpy(copy, data, std::min<int64_t>(left, kLanes) * bytes);
      data = copy;
    }
    WithDtype(batch, [&](auto dtype) {
      for (int32_t id = 0; id < size; id += kLanes) {
        Ints square[kLanes];
#pragma GCC unroll 16
        for (int row = 0; row < kLanes; ++row) {
          square[row] = Ints(LoadLogits<dtype>(data + row * bytes, id));
        }
        Transpose(square, ordinals + id);
      }
    });
    Tokens leader = {Ints{} + kAbsent, Ints{}};
    for (int32_t id = 0; id < size; ++id) {
      const Ints own = ordinals[id] = ToOrdinals(Floats(ordinals[id]), subnormals);
      leader = {Max(own, leader.ordinals), own > leader.ordinals ? Ints{} + id : leader.ids};
    }
    best = leader;
  }

  // Fills in `ranked`, by merge exchange (Batcher, "Sorting networks and their applications",
  // 1968).
  void Rank() {
    const int32_t count = size;
    for (int32_t id = 0; id < count; ++id) ranked[id] = {ordinals[id], Ints{} + id};
    int32_t widest = 1;
    while (2 * widest < count) widest *= 2;
    for (int32_t run = widest; run > 0; run /= 2) {
      for (int32_t span = widest, start = 0, gap = run; gap > 0; span /= 2, start = run) {
        for (int32_t i = 0; i + start + gap < count;
             i = ((i | run) + 1) & ~run) {  // Every other run.
          Order(ranked[i + start], ranked[i + start + gap]);
        }
        gap = span - run;
      }
    }
  }

  void StoreRanked(Rankings& into, int32_t first) const {
    for (int32_t i = 0; i < size; ++i) {
      Store(ranked[i].ordinals, &into.ordinals[i][first]);
      Store(ranked[i].ids, &into.ids[i][first]);
    }
  }

  const int32_t size;
  Tokens best;
  Ints ordinals[kLongestInBlock];  // In order of id.
  Tokens ranked[kShortRow];

 private:
  static void Order(Tokens& first, Tokens& second) {
    const Tokens a = first, b = second;
    const Ints swaps = b.ordinals > (b.ids < a.ids ? a.ordinals - 1 : a.ordinals);
    first = {Max(a.ordinals, b.ordinals), swaps ? b.ids : a.ids};
    second = {Min(a.ordinals, b.ordinals), swaps ? a.ids : b.ids};
  }
};

class LaneSampler {
 public:
  LaneSampler(const Block& block, int32_t first, const BlockRequest& request)
      : rows_(block, first, kSubnormalsZero) {
    weighing_.top = FromOrdinals(rows_.best.ordinals);
    const int32_t count = std::min(kLanes, block.rows - first);
    ReadSettings(request, first, count);
    draws_ = good_ & (k_ > 1);
    const Ints filters = (k_ < kIntMax) | (top_p_ < 1) | (floor_ > kMinOrdinal);
    ranks_ = request.rankings || Any(draws_ & filters);
    if (!ranks_ && !Any(draws_)) return;
    for (int32_t id = 0; id < rows_.size; ++id) weights_[id] = Exp2(Power(rows_.ordinals[id]));
    if (ranks_) FindSurvivors();
    if (request.rankings) rows_.StoreRanked(*request.rankings, first);
  }

  // `Sampler::Draw`. A row that is not drawn by rejection races its survivors, so one round does.
  Ints Draw(const LaneKeys& keys) const {
    const Ints races = k_ < kIntMax, everyone = Ints{} + rows_.size;
    const Ints survivors = ranks_ ? survivors_ : everyone;
    Ints token = good_ ? rows_.best.ids : Ints{} - 1, stream = races ? Ints{} : Ints{} + 1;
    Ints runners = draws_ & ((races | renormalises_) ? survivors : everyone);
    for (int number = 1; Any(runners); ++number) {
      const Winners won = Race(keys, Words(stream), ~races & kGroup, runners);
      token = runners > 0 ? won.id : token;
      const Ints rejected = (runners > 0) & (won.place >= survivors);
      if (!Any(rejected)) break;
      const Ints is_last = Ints{} - (number == kMaxRounds);
      const Floats ahead = Mass({won.ordinal, won.id - 1});
      const Ints borderline =
          ~is_last & (won.place < reaching_) & (ahead < budget_ * (1 + kMargin));
      runners = rejected & ((borderline | is_last) ? survivors : Min(won.place, reaching_));
      stream = number + 1 - borderline;
    }
    return token;
  }

  // `Sampler::FindCutoff`. The survivors are counted only if the rows are ranked.
  void StoreCutoffs(BlockDraws& into, int32_t first, const BlockRequest& request) const {
    Cuts cuts = {rows_.best.ordinals, rows_.best.ids};
    Ints survivors = Ints{} + 1;
    Floats mass = Floats{} + 1, moment = {};
    if (Any(draws_)) {
      const Cuts found = ranks_ ? cuts_ : Cuts{floor_, Ints{} + kIntMax};
      cuts = {draws_ ? found.ordinal : cuts.ordinal, draws_ ? found.last : cuts.last};
      if (ranks_) {
        survivors = draws_ ? survivors_ : survivors;
        mass = (draws_ & (top_p_ < 1)) ? mass_ : Mass(cuts);
      } else {
        mass = draws_ ? Sum([this](int32_t id) { return weights_[id]; }) : mass;
      }
      const auto term = [this](int32_t id) { return weights_[id] * Power(rows_.ordinals[id]); };
      if (request.wants_moments) moment = draws_ ? SumWithin(cuts, term) * kLn2 : moment;
    }
    const Cutoff bad;
    Store(good_ ? weighing_.top : Floats{} + bad.top, &into.top[first]);
    Store(good_ ? cuts.ordinal : Ints{} + bad.cut.ordinal, &into.ordinal[first]);
    Store(good_ ? cuts.last : Ints{} + bad.cut.last, &into.last[first]);
    Store(good_ ? mass : Floats{} + bad.mass, &into.mass[first]);
    Store(good_ & survivors, &into.survivors[first]);
    Store(moment, &into.moment[first]);
  }

 private:
  struct Cuts {
    Ints ordinal, last;
  };

  struct Winners {
    Ints ordinal, id, place;
  };

  void ReadSettings(const BlockRequest& request, int32_t first, int32_t count) {
    good_ = (LaneNumbers() < count) & (rows_.best.ordinals > -kInfOrdinal) &
            (rows_.best.ordinals < kInfOrdinal);
    const Settings* settings = request.settings + (request.shares_settings ? 0 : first);
    const auto each = [&](auto field) {
      return ByLane(request.shares_settings ? 1 : count, [&](int i) { return field(settings[i]); });
    };
    const int32_t size = rows_.size;
    good_ &= each([](const Settings& own) { return -int32_t{own.InRange()}; });
    weighing_.scale = each([](const Settings& own) { return own.Scale(); });
    k_ = each([size](const Settings& own) { return own.Limit(size); });
    top_p_ = each([](const Settings& own) { return own.top_p; });
    renormalises_ = each([size](const Settings& own) { return -int32_t{own.Renormalises(size)}; });
    floor_ = Ints{} + kMinOrdinal;
    if (Any(each([](const Settings& own) { return own.min_p; }) > 0)) {
      floor_ = ByLane(count, [&](int i) {
        const Settings& own = settings[request.shares_settings ? 0 : i];
        return good_[i] ? own.Floor(rows_.best.ordinals[i]) : kMinOrdinal;
      });
    }
    top_p_first_ = settings->top_p_first;
    min_p_first_ = settings->min_p_first;
  }

  // `Sampler::ExactCut`.
  void FindSurvivors() {
    rows_.Rank();
    reaching_ = Reaching(floor_);
    Cuts before = {min_p_first_ ? floor_ : Ints{} + kMinOrdinal, Ints{} + kIntMax};
    if (!top_p_first_ && Any(renormalises_)) {
      for (int32_t i = 0; i < rows_.size; ++i) {
        const Tokens& token = rows_.ranked[i];
        Extend(before, (k_ == i + 1) & (token.ordinals >= before.ordinal), token);
      }
    }
    before.ordinal = renormalises_ ? before.ordinal : Ints{} + kMinOrdinal;
    before.last = renormalises_ ? before.last : Ints{} + kIntMax;
    budget_ = top_p_ < 1 ? top_p_ * Mass(before) : Floats{} + kInfinity;

    cuts_ = {floor_, Ints{} + kIntMax};
    survivors_ = Ints{};
    mass_ = Floats{};
    Vector<double> sum = {};
    Ints open = draws_;
    // A rejected token may have any place, and a row that races needs only its survivors' weights.
    const bool races = !Any(draws_ & (k_ == kIntMax));
    for (int32_t i = 0; i < rows_.size && (!races || Any(open)); ++i) {
      const Tokens& token = rows_.ranked[i];
      ranked_weights_[i] = Exp2(Power(token.ordinals));
      sum += __builtin_convertvector(ranked_weights_[i], Vector<double>);
      const Floats through = __builtin_convertvector(sum, Floats);
      open &= reaching_ > i;
      survivors_ -= open;
      mass_ = open ? through : mass_;
      const Ints ends = open & ((k_ == i + 1) | (through >= budget_));
      Extend(cuts_, ends, token);
      open &= ~ends;
    }
  }

  static void Extend(Cuts& cuts, Ints where, const Tokens& through) {
    cuts = {where ? through.ordinals : cuts.ordinal, where ? through.ids : cuts.last};
  }

  // Among each row's first `runners` tokens. The random numbers of ids start at `offset`.
  Winners Race(const LaneKeys& keys, Words stream, Ints offset, Ints runners) const {
    Winners winners = {};
    Floats highest = Floats{} - 1;
    for (int32_t i = 0, most = Fold<int32_t>(runners, Max); i < most; ++i) {
      const Ints ids = ranks_ ? rows_.ranked[i].ids : Ints{} + i;
      const Floats score =
          (ranks_ ? ranked_weights_ : weights_)[i] * Speeds(keys, stream, Words(ids + offset));
      const Ints leads =
          (runners > i) & ((score > highest) | ((score == highest) & (ids < winners.id)));
      highest = leads ? score : highest;
      winners.id = leads ? ids : winners.id;
      if (!ranks_) continue;
      winners.place = leads ? Ints{} + i : winners.place;
      winners.ordinal = leads ? rows_.ranked[i].ordinals : winners.ordinal;
    }
    return winners;
  }

  Floats Power(Ints ordinals) const { return Powers(FromOrdinals(ordinals), weighing_); }

  Ints Reaching(Ints floor) const {
    Ints count = {};
    for (int32_t id = 0; id < rows_.size; ++id) count -= rows_.ordinals[id] >= floor;
    return count;
  }

  Floats Mass(const Cuts& cuts) const {
    return SumWithin(cuts, [this](int32_t id) { return weights_[id]; });
  }

  template <typename Term>
  Floats SumWithin(const Cuts& cuts, Term term) const {
    return Sum([&](int32_t id) {
      const Ints bar = cuts.last < id ? cuts.ordinal + 1 : cuts.ordinal;
      return rows_.ordinals[id] >= bar ? term(id) : Floats{};
    });
  }

  // The sum of `term(id)`, in the order of `SumOfGroup`.
  template <typename Term>
  Floats Sum(Term term) const {
    Floats parts[kSumLanes];
    for (int32_t part = 0; part < std::min(kSumLanes, rows_.size); ++part) {
      Floats sum = term(part);
      for (int32_t id = part + kSumLanes; id < rows_.size; id += kSumLanes) sum += term(id);
      parts[part] = sum;
    }
    for (int32_t half = kSumLanes / 2; half > 0; half /= 2) {
      for (int32_t i = 0; i < std::min(half, rows_.size - half); ++i) parts[i] += parts[i + half];
    }
    return parts[0];
  }

  LaneRows rows_;
  struct {
    Floats top, scale;
  } weighing_;
  Floats top_p_;
  Ints good_, k_, floor_, renormalises_;
  bool top_p_first_, min_p_first_;
  Ints draws_;  // Whether a row is good, and not greedy.
  bool ranks_;  // Whether the rows are ranked, and the fields below `weights_` are set.
  Floats weights_[kLongestInBlock];

  Floats ranked_weights_[kShortRow];
  Floats budget_, mass_;
  Ints reaching_, survivors_;  // How many tokens reach the floor, and how many survive.
  Cuts cuts_;
};

}  // namespace
}  // namespace jaxdecode
