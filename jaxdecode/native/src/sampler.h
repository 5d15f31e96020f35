// Exact filtering and sampling. draws.py explains the algorithm, and this draws its tokens.
#pragma once

#include <optional>

#include "passes.h"
#include "row.h"
#include "settings.h"

namespace jaxdecode {

// Which tokens of one row survive its filters, and the draw among them. Each pass over the row is
// made when it is first needed.
class Sampler {
 public:
  Sampler(Row& row, const Settings& settings);

  // One token from the filtered distribution, or -1 for a bad row.
  int32_t Draw(Key key);

  // The exact cut that `Draw` draws from. Its `survivors` may be 0 unless they are `counted`.
  // If `moment` is given, it gets the sum of each survivor's weight times its logarithm.
  Cutoff FindCutoff(bool counted, double* moment = nullptr);

 private:
  int32_t Best() const;
  int32_t Race(Key key);
  int32_t DrawWithinCut(Key key, int number);
  int32_t DrawByRejection(Key key);
  Token Propose(Key key, int number, const float* masses, Cut cut) const;
  bool SurelySurvives(Token token);
  bool LeavesRoom(Tally ahead, float margin);
  const Found& ExactCut();
  const Groups& Weighed();
  float Budget();

  Row& row_;
  const Settings settings_;
  const bool good_;
  const int32_t k_;      // The most tokens that survive.
  const int32_t floor_;  // The lowest ordinal that does.
  const bool renormalises_;
  std::optional<Groups> groups_;
  std::optional<Found> found_;
};

}  // namespace jaxdecode
