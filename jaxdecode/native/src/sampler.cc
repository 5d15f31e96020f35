#include "sampler.h"

#include <algorithm>

namespace jaxdecode {

Sampler::Sampler(Row& row, const Settings& settings)
    : row_(row),
      settings_(settings),
      good_(row.top > -kInfOrdinal && row.top < kInfOrdinal && settings.InRange()),
      k_(settings.Limit(row.logits.size)),
      floor_(good_ ? settings.Floor(row.top) : kMinOrdinal),
      renormalises_(settings.Renormalises(row.logits.size)) {}

int32_t Sampler::Draw(Key key) {
  if (!good_) return -1;
  if (k_ == 1) return Best();
  if (k_ <= kMaxRace) return Race(key);
  return renormalises_ ? DrawWithinCut(key, 0) : DrawByRejection(key);
}

Cutoff Sampler::FindCutoff(bool counted, double* moment) {
  if (!good_) return {};
  Found found = {Cut::At(floor_), {}};
  if (k_ == 1) {
    found = {Cut::Through({row_.top, Best()}), {1, 1}};
  } else if (k_ < kIntMax || settings_.top_p < 1) {
    found = ExactCut();
    if (moment) row_.Within(found.cut, nullptr, moment);
  } else if (counted || floor_ > kMinOrdinal) {
    found.tally = row_.Within(found.cut, nullptr, moment);
  } else {
    found.tally.mass = (moment ? row_.WeighGroups(floor_, moment) : Weighed()).whole;
  }
  return {row_.weighing.top, found.cut, static_cast<float>(found.tally.mass), found.tally.tokens};
}

// The first best token of the first best group.
int32_t Sampler::Best() const {
  const int32_t* maxima = row_.maxima;
  int32_t id = (std::find(maxima, maxima + row_.logits.groups, row_.top) - maxima) * kGroup;
  while (id + 1 < row_.logits.size && row_.logits.Ordinal(id) != row_.top) ++id;
  return id;
}

int32_t Sampler::Race(Key key) {
  const Cut cut = ExactCut().cut;
  const List survivors = row_.Listed(cut);
  thread_local Scratch<float> scratch;
  float* weights = scratch.Reserve(survivors.size + kGroup);
  passes().Weights(survivors, cut, row_.weighing, weights);
  return survivors.ids[passes().Winner(key, 0, survivors.ids, 0, weights, survivors.size)];
}

int32_t Sampler::DrawWithinCut(Key key, int number) {
  const Cut cut = ExactCut().cut;
  const float* masses;
  row_.Within(cut, &masses);
  return Propose(key, number, masses, cut).id;
}

int32_t Sampler::DrawByRejection(Key key) {
  // The first proposal is from the whole of each group that reaches the floor.
  const float* masses = Weighed().masses;
  if (floor_ > kMinOrdinal) {
    thread_local Scratch<float> scratch;
    float* reaching = scratch.Reserve(row_.logits.groups);
    for (int32_t g = 0; g < row_.logits.groups; ++g) {
      reaching[g] = row_.maxima[g] >= floor_ ? masses[g] : 0;
    }
    masses = reaching;
  }
  Token token = Propose(key, 0, masses, kEverything);

  for (int number = 1; !SurelySurvives(token); ++number) {
    // The next proposal is among the tokens that outrank this one, and reach the floor.
    const bool reaches_floor = token.ordinal >= floor_;
    const Cut cut = reaches_floor ? Cut::Before(token) : Cut::At(floor_);
    bool borderline = false;
    if (number < kMaxRounds) {
      const Tally ahead = row_.Within(cut, &masses);
      if (reaches_floor && LeavesRoom(ahead, -kMargin)) break;
      borderline = reaches_floor && LeavesRoom(ahead, kMargin);
    }
    if (borderline || number == kMaxRounds) {
      return ExactCut().cut.Keeps(token) ? token.id : DrawWithinCut(key, number + borderline);
    }
    token = Propose(key, number, masses, cut);
  }
  return token.id;
}

// Draws a column of the groups, then a group of the column, then a token of it that `cut` keeps.
Token Sampler::Propose(Key key, int number, const float* masses, Cut cut) const {
  const Logits& logits = row_.logits;
  const auto winner = [&](int32_t first, const float* weights, int32_t size) {
    return size == 1 ? 0 : passes().Winner(key, number + 1, nullptr, first, weights, size);
  };
  float weights[kGroup];
  const int32_t width = std::min(kGroup, logits.groups);
  std::copy_n(masses, width, weights);
  for (int32_t first = kGroup; first < logits.groups; first += kGroup) {
    const int32_t columns = std::min(kGroup, logits.groups - first);
    for (int32_t i = 0; i < columns; ++i) weights[i] += masses[first + i];
  }
  const int32_t column = winner(0, weights, width);

  thread_local Scratch<float> scratch;
  const int32_t height = CeilDiv(logits.groups - column, kGroup);
  float* in_column = scratch.Reserve(height + kGroup);
  for (int32_t i = 0; i < height; ++i) in_column[i] = masses[i * kGroup + column];
  const int32_t group = winner(2 * kGroup, in_column, height) * kGroup + column;

  passes().WeighTokens(logits, group, cut, row_.weighing, weights);
  const int32_t id = group * kGroup + winner(kGroup, weights, logits.Tokens(group));
  return {logits.Ordinal(id), id};
}

// Judges a token by the summary: all that ranks above it is in the groups that reach it.
bool Sampler::SurelySurvives(Token token) {
  if (token.ordinal < floor_) return false;
  if (k_ == kIntMax && settings_.top_p == 1) return true;
  const float* masses = Weighed().masses;
  Tally reach;
  for (int32_t g = 0; g < row_.logits.groups; ++g) {
    if (row_.maxima[g] >= token.ordinal) reach = reach + Tally{kGroup, masses[g]};
  }
  const double own =
      std::exp(double{FromOrdinal(token.ordinal) - row_.weighing.top} * row_.weighing.scale);
  return LeavesRoom({reach.tokens - 1, reach.mass - own}, -kMargin);
}

// Whether a token survives top-k and top-p, given what ranks `ahead` of it.
bool Sampler::LeavesRoom(Tally ahead, float margin) {
  return !Goal{k_, Budget() * (1 + margin), floor_}.IsMet(ahead);
}

const Found& Sampler::ExactCut() {
  if (found_) return *found_;
  if (!renormalises_) return found_.emplace(row_.Find({k_, Budget(), floor_}));
  // First what top-p renormalises over, then top-p.
  const Found before = row_.Find({settings_.top_p_first ? kIntMax : k_, kInfinity,
                                  settings_.min_p_first ? floor_ : kMinOrdinal});
  const float budget = settings_.top_p * static_cast<float>(before.tally.mass);
  return found_.emplace(row_.Find({k_, budget, std::max(floor_, before.cut.ordinal)}));
}

// Only top-p needs the mass of the groups that min-p rules out.
const Groups& Sampler::Weighed() {
  if (!groups_) groups_ = row_.WeighGroups(settings_.top_p < 1 ? kMinOrdinal : floor_);
  return *groups_;
}

// Unless top-p renormalises, less than this mass ranks ahead of any survivor.
float Sampler::Budget() {
  return settings_.top_p < 1 ? settings_.top_p * Weighed().whole : kInfinity;
}

}  // namespace jaxdecode
