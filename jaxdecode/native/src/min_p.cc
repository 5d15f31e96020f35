// Min-p on probabilities: see min_p.py.
#include <cmath>

#include "call.h"
#include "passes.h"
#include "row.h"
#include "settings.h"

namespace jaxdecode {

// A summary lets a longer row skip most of its groups. A shorter one would not repay it.
constexpr int32_t kLongestUnsummarised = 2048;

RowWork MinPFilter(Call& call) {
  const LogitsBatch batch = call.logits();
  const size_t bytes = batch.size * ByteWidth(batch.dtype);
  const Rows<const float> min_p = call.Operand<float>("min_p", 1);
  const Rows<std::byte> filtered = call.Result<std::byte>("filtered", bytes);

  const bool overruns = batch.size < kBlockRows;  // Whether a vector may be longer than a row.

  const auto spoil_if_bad = [=](int64_t index, float top) {
    if (std::isfinite(top) && Between(0, min_p.Get(index, 0), 1)) return false;
    std::memset(filtered[index].data, 0xFF, bytes);  // NaN, in each of the dtypes.
    return true;
  };

  const auto do_block = [=](const Block& block) {
    PerRow<float> shares;
    for (int32_t i = 0; i < block.rows; ++i) shares[i] = min_p.Get(block.first + i, 0);
    // What runs past the block's end must not reach the next rows, which another thread may have.
    std::byte own[kBlockRows * kBlockRows * sizeof(float)];
    std::byte* into = filtered[block.first].data;
    const PerRow<float> tops = passes().ZeroBelowShares(block, shares, overruns ? own : into);
    if (overruns) std::memcpy(into, own, block.rows * bytes);
    for (int32_t i = 0; i < block.rows; ++i) spoil_if_bad(block.first + i, tops[i]);
  };
  const int64_t rows_in_blocks =
      batch.size > kLongestUnsummarised ? 0 : batch.rows - (overruns ? kBlockRows / batch.size : 0);

  return [=](int64_t first, int64_t end) {
    ForEachBlock(batch, first, std::min(end, rows_in_blocks), do_block);
    for (int64_t index = std::max(first, rows_in_blocks); index < end; ++index) {
      const Logits probs = batch.At(index, kSubnormalsOrdered);
      const Row row(probs);
      const float top = FromOrdinal(row.top);
      if (spoil_if_bad(index, top)) continue;
      passes().ZeroBelow(probs, row.maxima, min_p.Get(index, 0) * top, filtered[index].data);
    }
  };
}

}  // namespace jaxdecode
