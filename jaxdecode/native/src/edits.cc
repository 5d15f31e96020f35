#include "edits.h"

#include <cmath>
#include <functional>
#include <numeric>
#include <utility>

#include "passes.h"
#include "settings.h"

namespace jaxdecode {
namespace {

bool Holds(Span<float> x, int32_t id) { return id >= 0 && id < x.size; }

// Lists are padded to the longest that a loop allows, so this skips the padding a group at a time.
Span<const int32_t> Unpadded(Span<const int32_t> ids) {
  while (ids.size >= kGroup && std::reduce(ids.end() - kGroup, ids.end(), -1, std::bit_and()) < 0) {
    ids.size -= kGroup;
  }
  return ids;
}

// A number for each id. Only the entries of ids that an edit lists are ever written or read.
float* Table(Span<float> x) {
  thread_local Scratch<float> scratch;
  return scratch.Reserve(x.size);
}

}  // namespace

Edits::Edits(Call& call)
    : bitmask_(call.Operand<uint32_t>("bitmask")),
      bias_ids_(call.Operand<int32_t>("bias_ids")),
      bias_(call.Operand<float>("bias", bias_ids_.width)),
      prompt_tokens_(call.Operand<int32_t>("prompt_tokens")),
      output_tokens_(call.Operand<int32_t>("output_tokens")),
      added_ids_(call.Operand<int32_t>("added_ids")),
      added_(call.Operand<float>("added", added_ids_.width)),
      banned_ids_(call.Operand<int32_t>("banned_ids")),
      repetition_(call.Operand<float>("repetition", 1)),
      frequency_(call.Operand<float>("frequency", 1)),
      presence_(call.Operand<float>("presence", 1)) {}

bool Edits::IsEmpty() const {
  return !bitmask_.width && !bias_.width && !Penalises() && !added_.width && !banned_ids_.width;
}

Logits Edits::Apply(const Logits& logits, int64_t row) const {
  thread_local Scratch<float> scratch;
  const Span<float> x = {scratch.Reserve(logits.groups * kGroup), logits.size};
  passes().Widen(logits, bitmask_[row].data, bitmask_.width, x.data);
  if (bias_.width) AddBiases(x, row);
  if (Penalises()) Penalise(x, row);
  const Span<const int32_t> added_ids = Unpadded({added_ids_[row].data, added_.width});
  for (int64_t i = 0; i < added_ids.size; ++i) {
    if (Holds(x, added_ids[i])) x[added_ids[i]] += added_[row][i];
  }
  for (const int32_t id : Unpadded(banned_ids_[row])) {
    if (Holds(x, id)) x[id] += -kInfinity;  // Added, so that a NaN stays in sight.
  }
  if (!PenaltiesInRange(row)) x[0] = kNan;
  return {x.data, Dtype::kFloat32, logits.size};
}

// The biases of a repeated id are totalled before they meet its logit.
void Edits::AddBiases(Span<float> x, int64_t row) const {
  const Span<const int32_t> ids = bias_ids_[row];
  const Span<const uint32_t> bitmask = bitmask_[row];
  const auto counts = [&](int32_t id) {  // A bias must not undo a ban.
    if (!Holds(x, id)) return false;
    return !bitmask.size || (id / 32 < bitmask.size && (bitmask[id / 32] >> id % 32 & 1));
  };
  float* totals = Table(x);
  for (const int32_t id : ids) {
    if (counts(id)) totals[id] = 0;
  }
  for (int64_t i = 0; i < ids.size; ++i) {
    if (counts(ids[i])) totals[ids[i]] += bias_[row][i];
  }
  for (const int32_t id : ids) {
    if (counts(id)) x[id] += std::exchange(totals[id], 0);
  }
}

void Edits::Penalise(Span<float> x, int64_t row) const {
  constexpr float kDone = -1;  // In place of a count, since a history repeats its ids.
  const float repetition = repetition_.Get(row, 1);
  const float frequency = frequency_.Get(row, 0), presence = presence_.Get(row, 0);
  const Span<const int32_t> outputs = Unpadded(output_tokens_[row]);
  const Span<const int32_t> histories[] = {Unpadded(prompt_tokens_[row]), outputs};
  float* counts = Table(x);
  for (const auto& history : histories) {
    for (const int32_t id : history) {
      if (Holds(x, id)) counts[id] = 0;
    }
  }
  for (const int32_t id : outputs) {
    if (Holds(x, id)) ++counts[id];
  }
  for (const auto& history : histories) {
    for (const int32_t id : history) {
      if (!Holds(x, id) || counts[id] == kDone) continue;
      const float count = std::exchange(counts[id], kDone);
      const float choices[] = {x[id] * repetition, x[id] / repetition};  // A branch would miss.
      x[id] = choices[x[id] > 0];
      // XLA fuses this product and sum too. A gradient must find the same logits that were cut.
      if (count > 0) x[id] = std::fma(-count, frequency, x[id]) - presence;
    }
  }
}

bool Edits::PenaltiesInRange(int64_t row) const {
  return Between(1e-6f, repetition_.Get(row, 1)) && std::isfinite(frequency_.Get(row, 0)) &&
         std::isfinite(presence_.Get(row, 0));
}

}  // namespace jaxdecode
