// The edits to a row's logits before a draw: see edits.py.
#pragma once

#include "call.h"

namespace jaxdecode {

class Edits {
 public:
  explicit Edits(Call& call);

  bool IsEmpty() const;

  // The edited row, in the thread's scratch.
  Logits Apply(const Logits& logits, int64_t row) const;

 private:
  bool Penalises() const { return repetition_.width || frequency_.width || presence_.width; }
  void AddBiases(Span<float> x, int64_t row) const;
  void Penalise(Span<float> x, int64_t row) const;
  bool PenaltiesInRange(int64_t row) const;

  Rows<const uint32_t> bitmask_;
  Rows<const int32_t> bias_ids_;
  Rows<const float> bias_;
  Rows<const int32_t> prompt_tokens_, output_tokens_, added_ids_;
  Rows<const float> added_;
  Rows<const int32_t> banned_ids_;
  Rows<const float> repetition_, frequency_, presence_;
};

}  // namespace jaxdecode
