#include "sampler.h"

#include <algorithm>
#include <numeric>

namespace jaxdecode {
namespace {

// These three decide which token a key draws, so they must equal those of filters.py and draws.py.
constexpr int32_t kMaxRace = 256;
constexpr int kMaxRounds = 4;
constexpr float kMargin = 0x1p-14f;

// The first of `size` runners with the highest weight times speed.
int32_t Winner(Key key, uint32_t stream, const int32_t* positions, const float* weights,
               int32_t size) {
  thread_local Scratch<float> scratch;
  float* speeds = scratch.Reserve(size + kGroup);
  passes().Speeds(key, stream, positions, size, speeds);
  for (int32_t i = 0; i < size; ++i) speeds[i] *= weights[i];
  return std::max_element(speeds, speeds + size) - speeds;
}

// `Winner`, for runners whose random numbers lie side by side from the position `first`.
int32_t WinnerFrom(int32_t first, Key key, uint32_t stream, const float* weights, int32_t size) {
  thread_local Scratch<int32_t> scratch;
  int32_t* positions = scratch.Reserve(size + kGroup);
  std::iota(positions, positions + CeilDiv(size, kGroup) * kGroup, first);
  return Winner(key, stream, positions, weights, size);
}

}  // namespace

Sampler::Sampler(Row& row, const Settings& settings)
    : row_(row),
      settings_(settings),
      good_(row.top > -kInfOrdinal && row.top < kInfOrdinal && settings.InRange()),
      k_(settings.Limit(row.logits.size)),
      floor_(good_ ? settings.Floor(row.top) : kMinOrdinal),
      renormalises_(settings.top_p < 1 && ((k_ < kIntMax && !settings.top_p_first) ||
                                           (settings.min_p > 0 && settings.min_p_first))) {}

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
  return survivors.ids[Winner(key, 0, survivors.ids, weights, survivors.size)];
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
  const uint32_t stream = number + 1;
  float weights[kGroup] = {};
  for (int32_t first = 0; first < logits.groups; first += kGroup) {
    const int32_t columns = std::min(kGroup, logits.groups - first);
    for (int32_t i = 0; i < columns; ++i) weights[i] += masses[first + i];
  }
  const int32_t column = WinnerFrom(0, key, stream, weights, std::min(kGroup, logits.groups));

  thread_local Scratch<float> scratch;
  const int32_t height = CeilDiv(logits.groups - column, kGroup);
  float* in_column = scratch.Reserve(height);
  for (int32_t i = 0; i < height; ++i) in_column[i] = masses[i * kGroup + column];
  const int32_t group = WinnerFrom(2 * kGroup, key, stream, in_column, height) * kGroup + column;

  int32_t ordinals[2 * kGroup], ids[2 * kGroup];
  List tokens = {ordinals, ids, std::min(kGroup, logits.size - group * kGroup)};
  std::iota(ids, ids + tokens.size, group * kGroup);
  for (int32_t i = 0; i < tokens.size; ++i) ordinals[i] = logits.Ordinal(ids[i]);
  tokens.Close();
  passes().Weights(tokens, cut, row_.weighing, weights);
  return tokens[WinnerFrom(kGroup, key, stream, weights, tokens.size)];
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
