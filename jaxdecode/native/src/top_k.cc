// The k largest entries of each row, bit for bit, and their places.
#include <stdexcept>

#include "call.h"
#include "row.h"

namespace jaxdecode {

RowWork TopK(Call& call) {
  const LogitsBatch batch = call.logits();
  const Subnormals subnormals = call.Flag("flush") ? Subnormals::kZero : Subnormals::kOrdered;
  const size_t bytes = ByteWidth(batch.dtype);
  const Rows<int32_t> indices = call.Result<int32_t>("indices");
  const Rows<std::byte> values = call.Result<std::byte>("values", indices.width * bytes);
  if (!values.width || indices.width > batch.size) throw std::invalid_argument("k is out of range");

  return [=](int64_t index) {
    const Logits logits = batch.At(index, subnormals);
    // The -inf that fills out the last group has the highest ids, so it ranks after all V tokens.
    const List best = Row(logits).Best(indices.width, -kInfOrdinal);
    for (int32_t i = 0; i < best.size; ++i) {
      indices[index][i] = best.ids[i];
      std::memcpy(&values[index][i * bytes], logits.Address(best.ids[i]), bytes);
    }
  };
}

}  // namespace jaxdecode
