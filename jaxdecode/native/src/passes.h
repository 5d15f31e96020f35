// Every loop over many tokens. passes.cc is compiled once for each instruction set, and all of its
// builds give the same bits. The rest of the library is compiled once, and only steers.
#pragma once

#include "block.h"
#include "logits.h"
#include "scratch.h"

namespace jaxdecode {

// `maxima` has the ordinal of each group's best logit. An output may be written up to the end of
// its last group. A `moment`, if it is given, gets the sum of each weight times its logarithm.
class Passes {
 public:
  // Fills `maxima`, and returns the highest.
  virtual int32_t Summarise(const Logits& row, int32_t* maxima) const = 0;

  // Fills in each group's mass, or 0 if its maximum is under `floor`, and returns their sum.
  virtual double WeighGroups(const Logits& row, const int32_t* maxima, int32_t floor,
                             Weighing weighing, float* masses, double* moment) const = 0;

  // Fills in the mass that `cut` keeps of each group, and returns what it keeps in all.
  virtual Tally WeighWithin(const Logits& row, const int32_t* maxima, Cut cut, Weighing weighing,
                            float* masses, double* moment) const = 0;

  // Lists the tokens that reach `threshold`, reading only the groups that do.
  virtual List Sweep(const Logits& row, const int32_t* maxima, int32_t threshold,
                     List into) const = 0;

  // What `cut` keeps of a list. With no `weighing`, the mass is 0.
  virtual Tally Measure(List list, Cut cut, const Weighing* weighing) const = 0;

  // Lists the tokens that `cut` keeps, or the others. `into` may be `list`.
  virtual List Inside(List list, Cut cut, List into) const = 0;
  virtual List Outside(List list, Cut cut, List into) const = 0;

  // The weight of each listed token, or 0 if `cut` does not keep it.
  virtual void Weights(List list, Cut cut, Weighing weighing, float* weights) const = 0;

  // The same for the tokens of one group of a row.
  virtual void WeighTokens(const Logits& row, int32_t group, Cut cut, Weighing weighing,
                           float* weights) const = 0;

  // Draws one of `size` runners in proportion to its weight. Their random numbers are at
  // `positions`, or else side by side from `first`. It reads whole vectors.
  virtual int32_t Winner(Key key, uint32_t stream, const int32_t* positions, int32_t first,
                         const float* weights, int32_t size) const = 0;

  // Puts a list in the order of the ranking, if it is short enough to compare all with all.
  virtual bool RankIfShort(List list) const = 0;

  // An ordinal that at least `count` tokens reach, and few more: the `count`th highest maximum of
  // the row's `columns`. Those are 16, 32, 64 or 128.
  virtual int32_t ReachedBy(const Logits& row, int32_t count, int32_t columns) const = 0;

  virtual void RankBlock(const Block& block, Subnormals subnormals, Rankings& into) const = 0;
  virtual void SampleBlock(const Block& block, const BlockRequest& request,
                           BlockDraws& into) const = 0;

  // Copies the row as float32. With a bitmask, ids that are not set in its `words` become -inf.
  virtual void Widen(const Logits& row, const uint32_t* bitmask, int64_t words,
                     float* into) const = 0;

  // Copies the row in its own dtype, with 0 for the entries under `least`. It writes no more.
  virtual void ZeroBelow(const Logits& row, const int32_t* maxima, float least,
                         std::byte* into) const = 0;

  // `ZeroBelow` for a block, where `least` is a row's share of its maximum. It returns the maxima.
  // It reads and writes whole vectors, and so runs past rows that are shorter than one.
  virtual PerRow<float> ZeroBelowShares(const Block& block, const PerRow<float>& shares,
                                        std::byte* into) const = 0;

  // Whether every entry is finite, and none is negative.
  virtual bool AreProbabilities(const Logits& row) const = 0;

  // The logits of what is left of the target's probabilities after the draft's, if there is one.
  virtual void LogResidual(const Logits& target, const Cutoff& cutoff, float scale,
                           const Logits* draft, float* into) const = 0;

 protected:
  ~Passes() = default;
};

template <int kLanes>
const Passes& PassesOfWidth();

// The widest that this CPU runs.
const Passes& passes();

}  // namespace jaxdecode
