// A prefix is found in three steps: pick a threshold that few more tokens reach than it needs, list
// those in one sweep, and search the list. A threshold that is too high costs only another sweep.
#include "row.h"

#include <algorithm>
#include <cmath>

#include "passes.h"

namespace jaxdecode {
namespace {

// Of the sample that suggests a threshold for a large k. A prime, so as to miss periodic rows.
constexpr int32_t kSampleStride = 127;
// To rank this many tokens takes no longer than to search them.
constexpr int32_t kFewTokens = 48;

int32_t* MaximaScratch(const Logits& logits) {
  thread_local Scratch<int32_t> scratch;
  return scratch.Reserve(logits.groups + kGroup);
}

}  // namespace

Row::Row(const Logits& logits, float scale)
    : logits(logits),
      maxima(MaximaScratch(logits)),
      top(passes().Summarise(logits, maxima)),
      weighing{FromOrdinal(top), scale} {}

Groups Row::WeighGroups(int32_t floor, double* moment) {
  thread_local Scratch<float> scratch;
  float* masses = scratch.Reserve(logits.groups);
  const float mass = passes().WeighGroups(logits, maxima, floor, weighing, masses, moment);
  if (floor == kMinOrdinal) whole_ = mass;
  return {masses, mass};
}

Tally Row::Within(Cut cut, const float** masses, double* moment) const {
  thread_local Scratch<float> scratch;
  float* each = scratch.Reserve(logits.groups);
  if (masses) *masses = each;
  return passes().WeighWithin(logits, maxima, cut, weighing, each, moment);
}

Found Row::Find(Goal goal) {
  const Weighing* by = goal.mass < kInfinity ? &weighing : nullptr;
  if (logits.size <= kShortRow) {  // It adds up the weights in the order that a block does.
    if (listed_from_ > goal.floor) Sweep(goal.floor);
    const Found found = SearchRanked(Listed(Cut::At(goal.floor)), goal, by);
    return by ? found : Found{found.cut, Within(found.cut)};
  }
  Found found = {Cut::At(goal.floor), ListEnough(goal, by)};
  if (goal.IsMet(found.tally)) found = Search(list_, goal, by);
  if (!by) found.tally = passes().Measure(list_, found.cut, &weighing);
  return found;
}

List Row::Listed(Cut cut) const {
  thread_local ListScratch scratch;
  return passes().Inside(list_, cut, scratch.Reserve(list_.size));
}

List Row::Best(int32_t count, int32_t floor) {
  const Goal goal = {count, kInfinity, floor};
  if (listed_from_ == kIntMax) Sweep(ThresholdOfBest(goal));
  const bool searches = ListEnough(goal, nullptr).tokens > std::max(count, kFewTokens);
  List best = Listed(searches ? Search(list_, goal).cut : Cut::At(floor));
  Rank(best);
  best.size = std::min(best.size, count);
  return best;
}

int32_t Row::SurelyReachedBy(int32_t count) const {
  if (count > logits.groups) return -kInfOrdinal;
  return NthHighest(count, logits.groups, [maxima = maxima](int32_t g) { return maxima[g]; });
}

List Row::Sweep(int32_t threshold) {
  thread_local ListScratch scratch;
  list_ = passes().Sweep(logits, maxima, threshold, scratch.Reserve(logits.groups * kGroup));
  listed_from_ = threshold;
  return list_;
}

int32_t Row::Threshold(Goal goal) const {
  int32_t threshold = goal.floor;
  // A language model's likely tokens share few groups, so the maxima say little about a large k.
  if (goal.tokens <= logits.groups / 4) {
    threshold = std::max(threshold, SurelyReachedBy(goal.tokens));
  } else if (goal.tokens < logits.size) {
    const int32_t samples = logits.size / kSampleStride;
    const double expected = static_cast<double>(goal.tokens) / kSampleStride;
    const int32_t rank = expected + 3 * std::sqrt(expected) + 3;  // Three standard deviations.
    const auto sample = [&](int32_t i) { return logits.Ordinal((i + 1) * kSampleStride - 1); };
    if (rank < samples) threshold = std::max(threshold, NthHighest(rank, samples, sample));
  }
  // However many tokens are lighter than this, they weigh less than the goal leaves out.
  if (const double light = (whole_ - goal.mass) / logits.size; light > 0) {
    const float logit = std::max(weighing.top + std::log(light) / weighing.scale, -0x1p127);
    threshold = std::max(threshold, std::min(top, ToOrdinal(logit)));
  }
  return threshold;
}

// A row with too few groups to go by is split into columns instead, at the price of a pass.
int32_t Row::ThresholdOfBest(Goal goal) const {
  if (goal.tokens <= logits.groups / 4 || goal.tokens > kGroup * 2 / 3) return Threshold(goal);
  int32_t columns = 16;
  while (goal.tokens > columns * 2 / 3) columns *= 2;
  return std::max(goal.floor, passes().ReachedBy(logits, goal.tokens, columns));
}

// Lists enough tokens to meet `goal`, or else all that reach its floor, and tallies those that do.
Tally Row::ListEnough(Goal goal, const Weighing* by) {
  if (listed_from_ == kIntMax) Sweep(Threshold(goal));
  for (bool guessed = false;; guessed = true) {
    const Tally listed = passes().Measure(list_, Cut::At(goal.floor), by);
    if (goal.IsMet(listed) || listed_from_ <= goal.floor) return listed;
    const int32_t guess = guessed ? goal.floor : Threshold(goal);
    Sweep(guess < listed_from_ ? guess : goal.floor);
  }
}

}  // namespace jaxdecode
