// Quickselect (Hoare, "Algorithm 65: Find", 1961), by count and by mass at once. Each round tallies
// the candidates up to a pivot, and keeps the side that holds the cut. The last few are sorted.
#include "search.h"

#include <algorithm>
#include <functional>

#include "passes.h"

namespace jaxdecode {
namespace {

constexpr int32_t kFewCandidates = 12;
// A round drops over a third of the candidates on average. Past this many rounds, the pivots are
// being misled, and sorting what is left bounds the work.
constexpr int kMaxPivots = 96;

// An integer that is larger for a token that ranks higher.
int64_t SortKey(Token token) { return token.ordinal * (int64_t{1} << 32) + (kIntMax - token.id); }

Token FromSortKey(int64_t key) {
  return {static_cast<int32_t>(key >> 32), kIntMax - static_cast<int32_t>(key & kIntMax)};
}

// The median of three, so that there are candidates on both of its sides.
Token Pivot(List candidates) {
  const int32_t quarter = candidates.size / 4;
  const int64_t a = SortKey(candidates[quarter]), b = SortKey(candidates[2 * quarter]),
                c = SortKey(candidates[3 * quarter]);
  return FromSortKey(std::max(std::min(a, b), std::min(std::max(a, b), c)));
}

}  // namespace

void Rank(List list) {
  if (passes().RankIfShort(list)) return;
  thread_local Scratch<int64_t> scratch;
  int64_t* keys = scratch.Reserve(list.size);
  for (int32_t i = 0; i < list.size; ++i) keys[i] = SortKey(list[i]);
  std::sort(keys, keys + list.size, std::greater());
  for (int32_t i = 0; i < list.size; ++i) {
    const Token token = FromSortKey(keys[i]);
    list.ordinals[i] = token.ordinal;
    list.ids[i] = token.id;
  }
}

Found Search(List list, Goal goal, const Weighing* weighing) {
  thread_local ListScratch candidate_scratch;
  const Cut lowest = Cut::At(goal.floor);
  List candidates = passes().Inside(list, lowest, candidate_scratch.Reserve(list.size));
  Tally ahead;  // Of the tokens that outrank every candidate.
  for (int round = 0; round < kMaxPivots && candidates.size > kFewCandidates; ++round) {
    const Cut cut = Cut::Through(Pivot(candidates));
    const Tally through = ahead + passes().Measure(candidates, cut, weighing);
    if (goal.IsMet(through)) {
      candidates = passes().Inside(candidates, cut, candidates);
    } else {
      candidates = passes().Outside(candidates, cut, candidates);
      ahead = through;
    }
  }
  // Sums in another order may fall just short of the goal.
  return SearchRanked(candidates, goal, weighing, ahead);
}

Found SearchRanked(List candidates, Goal goal, const Weighing* weighing, Tally ahead) {
  thread_local Scratch<float> weight_scratch;
  const Cut lowest = Cut::At(goal.floor);
  Rank(candidates);
  float* weights = weight_scratch.Reserve(candidates.size + kGroup);
  if (weighing) passes().Weights(candidates, lowest, *weighing, weights);
  Found found = {lowest, ahead};
  for (int32_t i = 0; i < candidates.size && !goal.IsMet(found.tally); ++i) {
    found = {Cut::Through(candidates[i]), found.tally + Tally{1, weighing ? weights[i] : 0}};
  }
  return found;
}

}  // namespace jaxdecode
