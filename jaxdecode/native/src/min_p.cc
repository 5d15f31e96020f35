// Min-p on probabilities: see min_p.py.
#include <cmath>

#include "call.h"
#include "passes.h"
#include "row.h"
#include "settings.h"

namespace jaxdecode {

RowWork MinPFilter(Call& call) {
  const LogitsBatch batch = call.logits();
  const size_t bytes = batch.size * ByteWidth(batch.dtype);
  const Rows<const float> min_p = call.Operand<float>("min_p", 1);
  const Rows<std::byte> filtered = call.Result<std::byte>("filtered", bytes);

  return RowByRow([=](int64_t index) {
    const Logits probs = batch.At(index, kSubnormalsOrdered);
    const Row row(probs);
    const float top = FromOrdinal(row.top), share = min_p.Get(index, 0);
    if (std::isfinite(top) && Between(0, share, 1)) {
      passes().ZeroBelow(probs, row.maxima, share * top, filtered[index].data);
    } else {
      std::memset(filtered[index].data, 0xFF, bytes);  // NaN, in each of the dtypes.
    }
  });
}

}  // namespace jaxdecode
