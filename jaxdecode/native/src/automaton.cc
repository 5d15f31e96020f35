// Walks an automaton: see sampling/automaton.py for its layout, and xla/automaton.py for the rules.
#include <algorithm>
#include <stdexcept>

#include "call.h"

namespace jaxdecode {
namespace {

constexpr int32_t kFree = -1, kDead = -2;
constexpr int32_t kFlagBits = 2;
constexpr int32_t kRanks = 3;  // The run of a dense state that counts its edges.

struct State {
  int64_t first = 0, degree = 0;
  bool accepts = false;
};

// One row's. Its tables are traced, so every read is kept inside them.
struct Automaton {
  Span<const int32_t> offsets, labels, targets;
  int32_t vocab_size;

  int64_t words() const { return CeilDiv(vocab_size, 32); }
  bool IsDense(State state) const { return state.degree >= (kRanks + 1) * words(); }

  State At(int32_t number) const {
    if (number < 0 || number >= offsets.size - 1) return {};
    const int64_t first = offsets[number] >> 1, end = offsets[number + 1] >> 1;
    if (first < 0 || end < first || end > labels.size) return {};
    return {first, end - first, (offsets[number] & 1) == 1};
  }

  // Which of a state's edges bears `token`, or -1.
  int64_t Rank(State state, int32_t token) const {
    if (token < 0 || token >= vocab_size) return -1;
    const int32_t* own = &labels[state.first];
    if (IsDense(state)) {
      const uint32_t mask = own[token / 32], bit = 1u << token % 32;
      const int64_t before = own[kRanks * words() + token / 32];
      return mask & bit ? before + __builtin_popcount(mask & (bit - 1)) : -1;
    }
    const int32_t* found = std::partition_point(
        own, own + state.degree, [=](int32_t label) { return label >> kFlagBits < token; });
    return found < own + state.degree && *found >> kFlagBits == token ? found - own : -1;
  }

  int32_t Follow(int32_t number, int32_t token) const {
    if (number == kFree || token == -1) return number;
    const State state = At(number);
    const int64_t rank = Rank(state, token), edge = state.first + rank;
    if (rank < 0 || rank >= state.degree) return kDead;
    return targets[edge] < 0 ? edge + 1 : targets[edge];
  }

  void SetEdges(State state, int32_t kind, Span<uint32_t> mask) const {
    if (IsDense(state)) {
      std::copy_n(&labels[state.first + kind * words()], mask.size, mask.data);
      return;
    }
    std::fill(mask.begin(), mask.end(), 0);
    for (int64_t edge = state.first; edge < state.first + state.degree; ++edge) {
      const int32_t token = labels[edge] >> kFlagBits;
      const uint32_t counts = (labels[edge] & kind) == kind;
      if (token >= 0 && token < vocab_size) mask[token / 32] |= counts << token % 32;
    }
  }
};

class Tables {
 public:
  const int32_t vocab_size;

  explicit Tables(Call& call)
      : vocab_size(call.Operand<int32_t>("vocab_size", 1).Get(0, 0)),
        offsets_(call.Operand<int32_t>("offsets")),
        labels_(call.Operand<int32_t>("labels", offsets_.width)),
        targets_(call.Operand<int32_t>("targets", offsets_.width)) {
    if (!labels_.width || !targets_.width || vocab_size < 1) {
      throw std::invalid_argument("a table is missing");
    }
  }

  Automaton operator[](int64_t row) const {
    return {offsets_[row], labels_[row], targets_[row], vocab_size};
  }

 private:
  const Rows<const int32_t> offsets_, labels_, targets_;
};

}  // namespace

RowWork Follow(Call& call) {
  const Tables tables(call);
  const Rows<const int32_t> states = call.Operand<int32_t>("states", 1);
  const Rows<const int32_t> tokens = call.Operand<int32_t>("tokens", 1);
  const Rows<int32_t> next = call.Result<int32_t>("state", 1);
  const Rows<int32_t> is_leaf = call.Result<int32_t>("is_leaf", 1);

  return RowByRow([=](int64_t row) {
    const int32_t number = tables[row].Follow(states.Get(row, kDead), tokens.Get(row, -1));
    const State state = tables[row].At(number);
    next.Set(row, number);
    is_leaf.Set(row, state.accepts && state.degree == 0);
  });
}

RowWork Allowed(Call& call) {
  const Tables tables(call);
  const int32_t size = tables.vocab_size;
  const Rows<const int32_t> states = call.Operand<int32_t>("states", 1);
  const Rows<const int32_t> eos_ids = call.Operand<int32_t>("eos_ids");
  const Rows<const int32_t> kinds = call.Operand<int32_t>("kind", 1);
  const Rows<uint32_t> masks = call.Result<uint32_t>("bitmask", CeilDiv(size, 32));
  if (!masks.width) throw std::invalid_argument("an array is missing");

  return RowByRow([=](int64_t row) {
    const Span<uint32_t> mask = masks[row];
    const int32_t number = states.Get(row, kDead);
    if (number == kFree) {
      std::fill(mask.begin(), mask.end(), ~0u);
      mask[mask.size - 1] >>= mask.size * 32 - size;
      return;
    }
    const State state = tables[row].At(number);
    tables[row].SetEdges(state, std::clamp(kinds.Get(row, 0), 0, kRanks - 1), mask);
    for (const int32_t id : eos_ids[row]) {
      if (id < 0 || id >= size) continue;
      const uint32_t bit = 1u << id % 32;
      mask[id / 32] = state.accepts ? mask[id / 32] | bit : mask[id / 32] & ~bit;
    }
  });
}

}  // namespace jaxdecode
