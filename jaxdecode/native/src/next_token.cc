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

// The best tokens of one row of a block, as `Row::Best` lists them.
struct RankedRow {
  const Rankings& rankings;
  int32_t row, size;

  RankedRow Best(int32_t count, int32_t) const { return {rankings, row, std::min(count, size)}; }
  Token operator[](int32_t i) const { return {rankings.ordinals[i][row], rankings.ids[i][row]}; }
};

Cutoff CutoffOf(const BlockDraws& draws, int32_t row) {
  return {
      draws.top[row], {draws.ordinal[row], draws.last[row]}, draws.mass[row], draws.survivors[row]};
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
        log_mass_(call.Result<float>("log_mass", 1)),
        moment_(call.Result<float>("moment", 1)) {}

  void operator()(int64_t first, int64_t end) const {
    const bool ranks =
        top_k_.width || top_p_.width || min_p_.width || top_tokens_.width || kept_.width;
    if (TakesBlocks(logits_, ranks)) {
      return ForEachBlock(logits_, first, end, [this](const Block& block) { DoBlock(block); });
    }
    for (int64_t index = first; index < end; ++index) DoRow(index);
  }

 private:
  void DoRow(int64_t index) const {
    const Logits raw = logits_.At(index);
    const int32_t token =
        edits_.IsEmpty() ? Draw(raw, index) : Draw(edits_.Apply(raw, index), index);
    if (reports_raw_) {
      Row row(raw);
      Describe(row, Sampler(row, Settings()).FindCutoff(false), token, index);
    }
  }

  int32_t Draw(const Logits& edited, int64_t index) const {
    const Settings settings = SettingsOf(index);
    Row row(edited, settings.Scale());
    Sampler sampler(row, settings);
    const int32_t token = key_words_.width ? sampler.Draw(KeyOf(index)) : -1;
    token_.Set(index, token);

    if (!Describes() && !kept_.width) return token;
    double moment = 0;
    const Cutoff cutoff = sampler.FindCutoff(kept_.width > 0, moment_.width ? &moment : nullptr);
    moment_.Set(index, moment);
    if (Describes()) Describe(row, cutoff, token, index);
    if (kept_.width) ListSurvivors(row, cutoff, index);
    return token;
  }

  // `DoRow`, for short rows.
  void DoBlock(const Block& raw) const {
    float edited[kBlockRows * kLongestInBlock];
    const Block block = edits_.IsEmpty() ? raw : Edit(raw, edited);
    const bool shares = !temperature_.width && !top_k_.width && !top_p_.width && !min_p_.width;
    PerRow<Settings> settings;
    for (int32_t i = 0; i < (shares ? 1 : raw.rows); ++i) settings[i] = SettingsOf(raw.first + i);
    PerRow<Key> keys;
    for (int32_t i = 0; key_words_.width && i < raw.rows; ++i) keys[i] = KeyOf(raw.first + i);

    Rankings rankings;
    BlockDraws draws;
    draws.token.fill(-1);
    const bool ranks = kept_.width || (Describes() && top_tokens_.width);
    BlockRequest request = {settings.data(),
                            shares,
                            key_words_.width ? keys.data() : nullptr,
                            Describes() || kept_.width,
                            moment_.width > 0,
                            ranks ? &rankings : nullptr};
    passes().SampleBlock(block, request, draws);
    token_.SetEach(raw.first, raw.rows, draws.token.data());
    moment_.SetEach(raw.first, raw.rows, draws.moment.data());
    if (Describes()) Describe(block, request, draws, raw.first);
    for (int32_t i = 0; kept_.width && i < raw.rows; ++i) {
      RankedRow row = {rankings, i, logits_.size};
      ListSurvivors(row, CutoffOf(draws, i), raw.first + i);
    }
    if (reports_raw_) {
      const Settings none;
      request = {&none, true, nullptr, true, false, top_tokens_.width ? &rankings : nullptr};
      passes().SampleBlock(raw, request, draws);
      Describe(raw, request, draws, raw.first);
    }
  }

  Block Edit(const Block& raw, float* into) const {
    const int32_t size = logits_.size;
    for (int32_t i = 0; i < raw.rows; ++i) {
      const Logits row = edits_.Apply(logits_.At(raw.first + i), raw.first + i);
      std::memcpy(into + i * size, row.Address(0), size * sizeof(float));
    }
    return {{reinterpret_cast<std::byte*>(into), Dtype::kFloat32, size, raw.rows, 1}, 0, raw.rows};
  }

  Settings SettingsOf(int64_t index) const {
    return {greedy_ ? 0 : temperature_.Get(index, 1),
            top_k_.Get(index, 0),
            top_p_.Get(index, 1),
            min_p_.Get(index, 0),
            min_p_first_,
            top_p_first_};
  }

  Key KeyOf(int64_t index) const {
    return {{key_words_[index][0], key_words_[index][1]}, first_stream_.Get(index, 0)};
  }

  // Whether the report is of the distribution that the token is drawn from.
  bool Describes() const { return top_.width && !reports_raw_; }

  // The cutoff of the reported distribution, the token's scaled logit, and its top n.
  void Describe(Row& row, const Cutoff& cutoff, int32_t token, int64_t index) const {
    const float scale = row.weighing.scale;
    top_.Set(index, cutoff.top);
    cut_ordinal_.Set(index, cutoff.cut.ordinal);
    cut_last_.Set(index, cutoff.cut.last);
    mass_.Set(index, cutoff.mass);
    if (log_mass_.width) log_mass_.Set(index, LogMass(cutoff.mass));
    scaled_.Set(index, token < 0 ? 0 : Scaled(cutoff, scale, {row.logits.Ordinal(token), token}));
    ListTop(row, cutoff, scale, index);
  }

  // The same for a block, whose results start at the row `first`.
  void Describe(const Block& block, const BlockRequest& request, const BlockDraws& draws,
                int64_t first) const {
    top_.SetEach(first, block.rows, draws.top.data());
    cut_ordinal_.SetEach(first, block.rows, draws.ordinal.data());
    cut_last_.SetEach(first, block.rows, draws.last.data());
    mass_.SetEach(first, block.rows, draws.mass.data());
    for (int32_t i = 0; log_mass_.width && i < block.rows; ++i)
      log_mass_.Set(first + i, LogMass(draws.mass[i]));
    for (int32_t i = 0; (scaled_.width || top_tokens_.width) && i < block.rows; ++i) {
      const Cutoff cutoff = CutoffOf(draws, i);
      const float scale = request.settings[request.shares_settings ? 0 : i].Scale();
      const int32_t id = draws.token[i];
      scaled_.Set(
          first + i,
          id < 0 ? 0 : Scaled(cutoff, scale, {block.batch.Ordinal(block.first + i, id), id}));
      if (!top_tokens_.width) continue;
      RankedRow row = {*request.rankings, i, logits_.size};
      ListTop(row, cutoff, scale, first + i);
    }
  }

  template <typename AnyRow>
  void ListTop(AnyRow& row, const Cutoff& cutoff, float scale, int64_t index) const {
    const Span<int32_t> tokens = top_tokens_[index];
    const Span<float> scaled = top_scaled_[index];
    std::fill(tokens.begin(), tokens.end(), -1);
    std::fill(scaled.begin(), scaled.end(), cutoff.top - kInfinity);
    if (!scaled.size || std::isnan(cutoff.top)) return;
    const auto best = row.Best(scaled.size, cutoff.cut.ordinal);
    for (int32_t i = 0; i < best.size; ++i) {
      scaled[i] = Scaled(cutoff, scale, best[i]);
      if (scaled[i] > -kInfinity) tokens[i] = best[i].id;
    }
  }

  // All of the survivors, best first, or their number if they do not fit: see kept.py.
  template <typename AnyRow>
  void ListSurvivors(AnyRow& row, const Cutoff& cutoff, int64_t index) const {
    const Span<int32_t> kept = kept_[index];
    const Span<float> logits = kept_logits_[index];
    std::fill(kept.begin(), kept.end(), -1);
    std::fill(logits.begin(), logits.end(), -kInfinity);
    kept_count_.Set(index, cutoff.survivors);
    if (cutoff.survivors > kept.size) kept[0] = 2 * (cutoff.survivors - 1) - kIntMax - 1;
    if (cutoff.survivors == 0 || cutoff.survivors > kept.size) return;
    const auto best = row.Best(cutoff.survivors, cutoff.cut.ordinal);
    for (int32_t i = 0; i < best.size; ++i) {
      kept[i] = best[i].id;
      if (logits.size) logits[i] = FromOrdinal(best[i].ordinal);
    }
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
  Rows<float> mass_, log_mass_, moment_;
};

}  // namespace

RowWork NextToken(Call& call) { return Step(call); }

}  // namespace jaxdecode
