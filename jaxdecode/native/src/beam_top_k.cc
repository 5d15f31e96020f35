// The best continuations of a request's beams: see beams.py.
//
// Beams take turns, so each is read from memory once. The k best candidates so far set a bar, and a
// later beam lists only the tokens that beat it. One whose score cannot is not even weighed.
#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <vector>

#include "call.h"
#include "passes.h"
#include "row.h"

namespace jaxdecode {
namespace {

struct Candidate {
  int32_t score;  // As an ordinal.
  int32_t parent, token;

  bool operator<(const Candidate& other) const {  // Whether it ranks first.
    if (score != other.score) return score > other.score;
    return parent != other.parent ? parent < other.parent : token < other.token;
  }
};

// Scores a beam's tokens, from ordinal to ordinal. The score never falls as the logit rises.
struct Continuation {
  float shift, offset;

  int32_t operator()(int32_t logit) const {
    const float score = (FromOrdinal(logit) - shift) + offset;
    return std::isnan(score) ? -kInfOrdinal : ToOrdinal(score);
  }

  // The lowest logit that scores at least `bar`, as `top` does.
  int32_t LowestReaching(int32_t bar, int32_t top) const {
    int64_t low = -kInfOrdinal, high = top;
    while (high - low > 1) {
      const int64_t middle = low + (high - low) / 2;
      const bool reaches = (*this)(middle) >= bar;
      low = reaches ? low : middle;
      high = reaches ? middle : high;
    }
    return high;
  }
};

class Leaders {
 public:
  explicit Leaders(int32_t k) : k_(k), candidates_(Reused()) { candidates_.clear(); }

  // The least score with which a later beam's token can be among the k best. It loses a tie.
  int32_t bar() const { return bar_; }

  void Add(Row& row, int32_t parent, Continuation score) {
    if (score(row.top) < bar_) return;
    int32_t least = bar_;
    if (row.logits.groups > k_) least = std::max(least, score(row.SurelyReachedBy(k_)));
    List list = row.Sweep(score.LowestReaching(least, row.top));
    // Logits that differ may tie in score, so the search comes after the scoring.
    std::transform(list.ordinals, list.ordinals + list.size, list.ordinals, score);
    if (list.size > k_) list = passes().Inside(list, Search(list, {k_}).cut, list);
    for (int32_t i = 0; i < list.size; ++i) {
      candidates_.push_back({list.ordinals[i], parent, list.ids[i]});
    }
    TrimIfLong();
  }

  // A bitmask may allow only a few of the row's best tokens, so this visits its bits instead.
  void AddAllowed(const Row& row, int32_t parent, Continuation score, Span<const uint32_t> words) {
    for (int32_t word = 0; word < words.size; ++word) {
      if (!words[word] || score(row.maxima[word * 32 / kGroup]) < bar_) continue;
      for (uint32_t bits = words[word]; bits; bits &= bits - 1) {
        const int32_t id = word * 32 + __builtin_ctz(bits);
        if (id >= row.logits.size) break;
        const int32_t own = score(row.logits.Ordinal(id));
        if (own >= bar_) candidates_.push_back({own, parent, id});
      }
      TrimIfLong();
    }
  }

  // At most k, best first.
  const std::vector<Candidate>& Ranked() {
    if (candidates_.size() > static_cast<size_t>(k_)) Trim();
    std::sort(candidates_.begin(), candidates_.end());
    return candidates_;
  }

 private:
  static std::vector<Candidate>& Reused() {
    thread_local std::vector<Candidate> candidates;
    return candidates;
  }

  void TrimIfLong() {
    if (candidates_.size() >= (bar_ == kMinOrdinal ? 1 : 2) * static_cast<size_t>(k_)) Trim();
  }

  void Trim() {
    std::nth_element(candidates_.begin(), candidates_.begin() + (k_ - 1), candidates_.end());
    candidates_.resize(k_);
    bar_ = candidates_.back().score + 1;
  }

  const int32_t k_;
  std::vector<Candidate>& candidates_;
  int32_t bar_ = kMinOrdinal;
};

}  // namespace

RowWork BeamTopK(Call& call) {
  const LogitsBatch batch = call.logits();
  const bool normalize = call.Flag("normalize");
  const Rows<const float> beam_scores = call.Operand<float>("beam_scores", batch.beams);
  const Rows<const float> shifts = call.Operand<float>("shifts", batch.beams);
  const int32_t words = CeilDiv(batch.size, 32);
  const Rows<const uint32_t> bitmask = call.Operand<uint32_t>("bitmask", batch.beams * words);
  const Rows<float> scores = call.Result<float>("scores");
  const Rows<int32_t> parents = call.Result<int32_t>("parents", scores.width);
  const Rows<int32_t> tokens = call.Result<int32_t>("tokens", scores.width);
  if (!beam_scores.width || !parents.width || !tokens.width) {
    throw std::invalid_argument("an array is missing");
  }

  return RowByRow([=](int64_t request) {
    Leaders leaders(scores.width);
    bool bad = false;
    for (int32_t beam = 0; beam < batch.beams; ++beam) {
      const float beam_score = beam_scores[request][beam];
      if (beam_score == -kInfinity) continue;  // Its logits do not matter.
      const Logits logits = batch.At(request * batch.beams + beam);
      Row row(logits);
      bad = row.top >= kInfOrdinal || !(beam_score < kInfinity);
      if (bad) break;
      if (row.top == -kInfOrdinal) continue;
      if (!normalize) {
        leaders.Add(row, beam, {shifts.width ? shifts[request][beam] : 0, beam_score});
      } else if (ToOrdinal(beam_score) >= leaders.bar()) {
        const float log_mass = LogMass(row.WeighGroups().whole);
        const Continuation score = {row.weighing.top, beam_score - log_mass};
        if (bitmask.width) {
          leaders.AddAllowed(row, beam, score, {&bitmask[request][int64_t{beam} * words], words});
        } else {
          leaders.Add(row, beam, score);
        }
      }
    }

    const std::vector<Candidate>& best = leaders.Ranked();
    const Candidate unfilled = {bad ? kNanOrdinal : -kInfOrdinal, -1, -1};
    for (int64_t i = 0; i < scores.width; ++i) {
      const Candidate& candidate =
          !bad && static_cast<size_t>(i) < best.size() ? best[i] : unfilled;
      scores[request][i] = FromOrdinal(candidate.score);
      parents[request][i] = candidate.parent;
      tokens[request][i] = candidate.token;
    }
  });
}

}  // namespace jaxdecode
