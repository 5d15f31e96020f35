// The whole step: the edits, the draw and its report. See report.py.
//
// It does only what its results call for, so it is also `sample`, which has only a token, and the
// exact cut, which has no token.
#include <algorithm>
#include <cmath>

#include "call.h"
#include "edits.h"
#include "sampler.h"

namespace jaxdecode {
namespace {

// A logprob, but for the logarithm of the mass. ops.py takes that, to round as `logprobs` does.
float Scaled(const Cutoff& cutoff, float scale, Token token) {
  if (!cutoff.cut.Keeps(token)) return cutoff.top - kInfinity;  // -inf, or NaN in a bad row.
  return (FromOrdinal(token.ordinal) - cutoff.top) * scale;
}

class Step {
 public:
  explicit Step(Call& call)
      : logits_(call.logits()),
        edits_(call),
        key_words_(call.Operand<uint32_t>("words", 2)),
        first_stream_(call.Operand<uint32_t>("first_stream", 1)),
        temperature_(call.Operand<float>("temperature", 1)),
        top_k_(call.Operand<int32_t>("top_k", 1)),
        top_p_(call.Operand<float>("top_p", 1)),
        min_p_(call.Operand<float>("min_p", 1)),
        min_p_first_(call.Flag("min_p_first")),
        top_p_first_(call.Flag("top_p_first")),
        greedy_(call.Flag("greedy")),
        reports_raw_(call.Flag("reports_raw")),
        token_(call.Result<int32_t>("token", 1)),
        scaled_(call.Result<float>("scaled", 1)),
        top_tokens_(call.Result<int32_t>("top_tokens")),
        top_scaled_(call.Result<float>("top_scaled", top_tokens_.width)),
        kept_(call.Result<int32_t>("kept")),
        kept_logits_(call.Result<float>("kept_logits", kept_.width)),
        kept_count_(call.Result<int32_t>("kept_count", 1)),
        top_(call.Result<float>("top", 1)),
        cut_ordinal_(call.Result<int32_t>("ordinal", 1)),
        cut_last_(call.Result<int32_t>("last", 1)),
        mass_(call.Result<float>("mass", 1)),
        moment_(call.Result<float>("moment", 1)) {}

  void operator()(int64_t index) const {
    const Logits raw = logits_.At(index);
    const int32_t token = Draw(edits_.Apply(raw, index), index);
    if (reports_raw_) {
      Row row(raw);
      Describe(row, Sampler(row, Settings()).FindCutoff(false), token, index);
    }
  }

 private:
  int32_t Draw(const Logits& edited, int64_t index) const {
    const Settings settings = {greedy_ ? 0 : temperature_.Get(index, 1),
                               top_k_.Get(index, 0),
                               top_p_.Get(index, 1),
                               min_p_.Get(index, 0),
                               min_p_first_,
                               top_p_first_};
    Row row(edited, settings.Scale());
    Sampler sampler(row, settings);
    int32_t token = -1;
    if (const auto words = key_words_[index]; words.size) {
      token = sampler.Draw({{words[0], words[1]}, first_stream_.Get(index, 0)});
      token_.Set(index, token);
    }

    const bool describes = top_.width && !reports_raw_;
    if (!describes && !kept_.width) return token;
    double moment = 0;
    const Cutoff cutoff = sampler.FindCutoff(kept_.width > 0, moment_.width ? &moment : nullptr);
    moment_.Set(index, moment);
    if (describes) Describe(row, cutoff, token, index);
    if (kept_.width) ListSurvivors(row, cutoff, index);
    return token;
  }

  // The cutoff of the reported distribution, the token's scaled logit, and its top n.
  void Describe(Row& row, const Cutoff& cutoff, int32_t token, int64_t index) const {
    const float scale = row.weighing.scale;
    top_.Set(index, cutoff.top);
    cut_ordinal_.Set(index, cutoff.cut.ordinal);
    cut_last_.Set(index, cutoff.cut.last);
    mass_.Set(index, cutoff.mass);
    scaled_.Set(index, token < 0 ? 0 : Scaled(cutoff, scale, {row.logits.Ordinal(token), token}));

    const Span<int32_t> tokens = top_tokens_[index];
    const Span<float> scaled = top_scaled_[index];
    std::fill(tokens.begin(), tokens.end(), -1);
    std::fill(scaled.begin(), scaled.end(), cutoff.top - kInfinity);
    if (!scaled.size || std::isnan(cutoff.top)) return;
    const List best = row.Best(scaled.size, cutoff.cut.ordinal);
    for (int32_t i = 0; i < best.size; ++i) {
      scaled[i] = Scaled(cutoff, scale, best[i]);
      if (scaled[i] > -kInfinity) tokens[i] = best.ids[i];
    }
  }

  // All of the survivors, best first, or their number if they do not fit: see kept.py.
  void ListSurvivors(Row& row, const Cutoff& cutoff, int64_t index) const {
    const Span<int32_t> kept = kept_[index];
    const Span<float> logits = kept_logits_[index];
    std::fill(kept.begin(), kept.end(), -1);
    std::fill(logits.begin(), logits.end(), -kInfinity);
    kept_count_.Set(index, cutoff.survivors);
    if (cutoff.survivors > kept.size) kept[0] = 2 * (cutoff.survivors - 1) - kIntMax - 1;
    if (cutoff.survivors == 0 || cutoff.survivors > kept.size) return;
    const List best = row.Best(cutoff.survivors, cutoff.cut.ordinal);
    std::copy_n(best.ids, best.size, kept.data);
    if (logits.size)
      std::transform(best.ordinals, best.ordinals + best.size, logits.data, FromOrdinal);
  }

  LogitsBatch logits_;
  Edits edits_;
  Rows<const uint32_t> key_words_, first_stream_;
  Rows<const float> temperature_;
  Rows<const int32_t> top_k_;
  Rows<const float> top_p_, min_p_;
  bool min_p_first_, top_p_first_, greedy_, reports_raw_;

  Rows<int32_t> token_;
  Rows<float> scaled_;
  Rows<int32_t> top_tokens_;
  Rows<float> top_scaled_;
  Rows<int32_t> kept_;
  Rows<float> kept_logits_;
  Rows<int32_t> kept_count_;
  Rows<float> top_;
  Rows<int32_t> cut_ordinal_, cut_last_;
  Rows<float> mass_, moment_;
};

}  // namespace

RowWork NextToken(Call& call) { return Step(call); }

}  // namespace jaxdecode
