// Every loop over many tokens. passes.cc is compiled once for each instruction set, and all of its
// builds give the same bits. The rest of the library is compiled once, and only steers.
#pragma once

#include "logits.h"
#include "scratch.h"

namespace jaxdecode {

// A PRNG key's words. Rows that share them differ in the first stream that they use.
struct Key {
  uint32_t words[2];
  uint32_t first_stream;
};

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

  // For a race: weights times speeds is largest at each entry in proportion to its weight.
  virtual void Speeds(Key key, uint32_t stream, const int32_t* positions, int32_t size,
                      float* speeds) const = 0;

  // Copies the row as float32. With a bitmask, ids that are not set in its `words` become -inf.
  virtual void Widen(const Logits& row, const uint32_t* bitmask, int64_t words,
                     float* into) const = 0;

  // Copies the row in its own dtype, with 0 for the entries under `least`. It writes no more.
  virtual void ZeroBelow(const Logits& row, const int32_t* maxima, float least,
                         std::byte* into) const = 0;

 protected:
  ~Passes() = default;
};

template <int kLanes>
const Passes& PassesOfWidth();

// The widest that this CPU runs.
const Passes& passes();

}  // namespace jaxdecode
