// Short rows are worked on a block at a time, with a row in each lane of a vector. One by one, they
// would leave most lanes idle, and cost more to steer than to read.
#pragma once

#include <array>

#include "logits.h"
#include "settings.h"

namespace jaxdecode {

// A block sorts its rows to filter them, which costs too much for rows longer than this.
constexpr int32_t kShortRow = 64;
constexpr int32_t kLongestInBlock = kGroup;  // Past one group, a draw takes other steps.
constexpr int32_t kBlockRows = 16;           // The lanes of the widest vector.

// A block takes as long as several rows. A row has the same bits in one as it has alone.
inline bool TakesBlocks(const LogitsBatch& batch, bool ranks) {
  if (batch.size <= kShortRow) return batch.rows >= kBlockRows / 4;
  return batch.size <= kLongestInBlock && batch.rows >= kBlockRows && !ranks;
}

template <typename T>
using PerRow = std::array<T, kBlockRows>;

struct Block {
  LogitsBatch batch;
  int64_t first;
  int32_t rows;
};

// Each row's tokens, best first.
struct Rankings {
  PerRow<int32_t> ordinals[kShortRow], ids[kShortRow];
};

struct BlockRequest {
  const Settings* settings;
  bool shares_settings;  // Whether the first entry serves for all rows.
  const Key* keys;       // With none, nothing is drawn.
  bool wants_cutoffs, wants_moments;
  Rankings* rankings;  // Filled in, if given.
};

// Each row's token, the fields of its `Cutoff`, and its moment.
struct BlockDraws {
  PerRow<int32_t> token, ordinal, last, survivors;
  PerRow<float> top, mass, moment;
};

// Calls `work(block)` for the rows from `first` up to `end`.
template <typename Work>
void ForEachBlock(const LogitsBatch& batch, int64_t first, int64_t end, Work work) {
  for (; first < end; first += kBlockRows) {
    work(Block{batch, first, static_cast<int32_t>(std::min<int64_t>(kBlockRows, end - first))});
  }
}

}  // namespace jaxdecode
