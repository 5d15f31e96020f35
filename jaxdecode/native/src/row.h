// One row of logits with its summary: what the sampler asks of a backend, as in row.py.
#pragma once

#include "logits.h"
#include "search.h"

namespace jaxdecode {

// The mass of each group of a row, and of them all.
struct Groups {
  const float* masses;
  float whole;
};

// It works in the thread's scratch, so a thread has one `Row` at a time. The arrays that a method
// returns last until that method's next call.
class Row {
 public:
  // Reads the whole row from memory. Later passes find it in the cache.
  explicit Row(const Logits& logits, float scale = 1);

  // The groups that reach `floor`, with none of their tokens cut. Here and below, `moment` gets
  // the sum of each weight times its logarithm.
  Groups WeighGroups(int32_t floor = kMinOrdinal, double* moment = nullptr);

  // What `cut` keeps. If `masses` is given, it gets that of each group.
  Tally Within(Cut cut, const float** masses = nullptr, double* moment = nullptr) const;

  // The shortest prefix that meets `goal`.
  Found Find(Goal goal);

  // The tokens of a prefix that `Find` has just returned, in order of id.
  List Listed(Cut cut) const;

  // The best `count` tokens, or as many as reach `floor`, in the order of the ranking.
  List Best(int32_t count, int32_t floor);

  // A lower bound on the ordinal of the `count`th best token.
  int32_t SurelyReachedBy(int32_t count) const;

  // The tokens that reach `threshold`, in order of id.
  List Sweep(int32_t threshold);

  const Logits& logits;
  int32_t* const maxima;  // The ordinal of each group's best logit.
  const int32_t top;      // The highest of those, which is `kNanOrdinal` if any logit is NaN.
  const Weighing weighing;

 private:
  int32_t Threshold(Goal goal) const;
  int32_t ThresholdOfBest(Goal goal) const;
  Tally ListEnough(Goal goal, const Weighing* by);

  List list_ = {};
  int32_t listed_from_ = kIntMax;  // `list_` holds every token that reaches this ordinal.
  float whole_ = 0;                // The mass of the row, once it is known.
};

}  // namespace jaxdecode
