// The two passes of `verify_draft` over a draft's probabilities: see draft_probs.py.
#include <cmath>
#include <stdexcept>

#include "call.h"
#include "passes.h"
#include "sampler.h"

namespace jaxdecode {

RowWork AreProbabilities(Call& call) {
  const LogitsBatch batch = call.logits();
  const Rows<int32_t> valid = call.Result<int32_t>("valid", 1);
  return RowByRow([=](int64_t row) { valid.Set(row, passes().AreProbabilities(batch.At(row))); });
}

RowWork DrawResidual(Call& call) {
  const LogitsBatch targets = call.logits(), drafts = call.logits("draft_probs");
  const Rows<const int32_t> positions = call.Operand<int32_t>("position", 1);
  const Rows<const int32_t> rejected = call.Operand<int32_t>("rejected", 1);
  const Rows<const uint32_t> words = call.Operand<uint32_t>("words", 2);
  const Rows<const float> temperature = call.Operand<float>("temperature", 1);
  const Rows<const float> top = call.Operand<float>("top", 1),
                          mass = call.Operand<float>("mass", 1);
  const Rows<const int32_t> ordinal = call.Operand<int32_t>("ordinal", 1);
  const Rows<const int32_t> last = call.Operand<int32_t>("last", 1);
  const Rows<int32_t> token = call.Result<int32_t>("token", 1);
  if (!words.width || drafts.size != targets.size) throw std::invalid_argument("an array is wrong");

  return RowByRow([=](int64_t row) {
    const int64_t position = positions.Get(row, 0);
    const bool subtracts = rejected.Get(row, 0);
    const Cutoff cutoff = {
        top.Get(row, kNan), {ordinal.Get(row, 0), last.Get(row, 0)}, mass.Get(row, 1)};
    if (std::isnan(cutoff.top) || position < 0 || position >= targets.beams ||
        (subtracts && position >= drafts.beams)) {
      return token.Set(row, -1);
    }
    const Logits target = targets.At(row * targets.beams + position);
    const Logits draft = drafts.At(row * drafts.beams + (subtracts ? position : 0));
    thread_local Scratch<float> scratch;
    float* logits = scratch.Reserve(target.groups * kGroup);
    const float scale = Settings{temperature.Get(row, 1)}.Scale();
    passes().LogResidual(target, cutoff, scale, subtracts ? &draft : nullptr, logits);
    const Logits residual(logits, Dtype::kFloat32, target.size);
    Row drawn_from(residual);
    token.Set(row, Sampler(drawn_from, Settings()).Draw({{words[row][0], words[row][1]}, 0}));
  });
}

}  // namespace jaxdecode
