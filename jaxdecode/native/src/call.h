// One call from XLA, as an op sees it: arrays of rows, found by the names that Python gave them.
#pragma once

#include <functional>
#include <string_view>
#include <type_traits>

#include "logits.h"

namespace jaxdecode {

template <typename T>
struct Span {
  T* data = nullptr;
  int64_t size = 0;

  T* begin() const { return data; }
  T* end() const { return data + size; }
  T& operator[](int64_t i) const { return data[i]; }
};

// An array with `width` entries for each row. If it was left out of the call, its rows are empty.
template <typename T>
struct Rows {
  T* data = nullptr;
  int64_t width = 0;
  bool is_shared = false;  // Whether one row serves for all.

  Span<T> operator[](int64_t row) const { return {data + (is_shared ? 0 : row * width), width}; }

  // For an array of one entry a row, which may have been left out.
  std::remove_const_t<T> Get(int64_t row, T otherwise) const {
    return width ? (*this)[row][0] : otherwise;
  }
  void Set(int64_t row, T value) const {
    if (width) (*this)[row][0] = value;
  }
  void SetEach(int64_t first, int32_t count, const T* values) const {
    if (width) std::copy_n(values, count, data + first);
  }
};

// Its methods throw if an array has another type or shape than is asked for. The call fails too if
// an op leaves any of its arguments unread, so that a new setting cannot be skipped in silence.
class Call {
 public:
  static constexpr int64_t kAnyWidth = -1;

  virtual LogitsBatch logits(std::string_view name = "logits") = 0;
  virtual bool Flag(std::string_view name) = 0;

  template <typename T>
  Rows<const T> Operand(std::string_view name, int64_t width = kAnyWidth) {
    const Rows<std::byte> rows = Find(name, false, sizeof(T), std::is_integral_v<T>, width);
    return {reinterpret_cast<const T*>(rows.data), rows.width, rows.is_shared};
  }

  // With `std::byte`, it is an array of the logits' dtype, and `width` counts bytes.
  template <typename T>
  Rows<T> Result(std::string_view name, int64_t width = kAnyWidth) {
    const Rows<std::byte> rows = Find(name, true, sizeof(T), std::is_integral_v<T>, width);
    return {reinterpret_cast<T*>(rows.data), rows.width};
  }

 protected:
  ~Call() = default;
  virtual Rows<std::byte> Find(std::string_view name, bool is_result, size_t bytes, bool is_integer,
                               int64_t width) = 0;
};

// An op reads its call, and returns the work for the rows from `first` up to `end`. Any thread may
// then do any of them.
using RowWork = std::function<void(int64_t first, int64_t end)>;

template <typename Work>
RowWork RowByRow(Work work) {
  return [work](int64_t first, int64_t end) {
    for (int64_t row = first; row < end; ++row) work(row);
  };
}

RowWork NextToken(Call& call);
RowWork TopK(Call& call);
RowWork BeamTopK(Call& call);
RowWork MinPFilter(Call& call);
RowWork AreProbabilities(Call& call);
RowWork DrawResidual(Call& call);
RowWork Follow(Call& call);
RowWork Allowed(Call& call);

}  // namespace jaxdecode
