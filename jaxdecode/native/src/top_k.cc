// The k largest entries of each row, bit for bit, and their places.
#include <stdexcept>

#include "call.h"
#include "passes.h"
#include "row.h"

namespace jaxdecode {

RowWork TopK(Call& call) {
  const LogitsBatch batch = call.logits();
  const Subnormals subnormals = call.Flag("flush") ? kSubnormalsZero : kSubnormalsOrdered;
  const size_t bytes = ByteWidth(batch.dtype);
  const Rows<int32_t> indices = call.Result<int32_t>("indices");
  const Rows<std::byte> values = call.Result<std::byte>("values", indices.width * bytes);
  if (!values.width || indices.width > batch.size) throw std::invalid_argument("k is out of range");

  // `id(i)` is that of the `i`th best entry.
  const auto write = [=](int64_t index, auto id) {
    const auto copy = [&, k = indices.width, ids = indices[index].data, into = values[index].data,
                       row = batch.Address(index, 0)](auto size) {
      for (int64_t i = 0; i < k; ++i) {
        std::memcpy(into + i * size, row + int64_t{ids[i] = id(i)} * size, size);
      }
    };
    // A copy of a constant size is no call.
    bytes == 4 ? copy(std::integral_constant<int, 4>()) : copy(std::integral_constant<int, 2>());
  };

  if (!TakesBlocks(batch, true)) {
    return RowByRow([=](int64_t index) {
      const Logits logits = batch.At(index, subnormals);
      // The -inf that fills out the last group has the highest ids, so it ranks after all V tokens.
      const List best = Row(logits).Best(indices.width, -kInfOrdinal);
      write(index, [&](int32_t i) { return best.ids[i]; });
    });
  }
  return [=](int64_t first, int64_t end) {
    ForEachBlock(batch, first, end, [&](const Block& block) {
      Rankings rankings;
      passes().RankBlock(block, subnormals, rankings);
      for (int32_t row = 0; row < block.rows; ++row) {
        write(block.first + row, [&](int32_t i) { return rankings.ids[i][row]; });
      }
    });
  };
}

}  // namespace jaxdecode
