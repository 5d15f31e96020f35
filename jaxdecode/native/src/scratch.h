// Memory that a thread keeps from row to row. Only the pages that a row touches are ever resident.
#pragma once

#include <memory>

#include "ranking.h"

namespace jaxdecode {

template <typename T>
class Scratch {
 public:
  // Room for `size` entries, which hold no particular values.
  T* Reserve(size_t size) {
    if (size > size_) {
      data_.reset(new T[size]);
      size_ = size;
    }
    return data_.get();
  }

 private:
  std::unique_ptr<T[]> data_;
  size_t size_ = 0;
};

// Tokens in order of id. A pass may read or write up to `kSlack` entries past the end.
struct List {
  static constexpr int32_t kSlack = 16;  // The lanes of the widest vector.

  int32_t* ordinals;
  int32_t* ids;
  int32_t size = 0;

  Token operator[](int32_t i) const { return {ordinals[i], ids[i]}; }

  // Passes read whole vectors, so the last one is filled out with places that no cut keeps.
  void Close() const {
    const int32_t end = size;
    for (int32_t i = 0; i < kSlack; ++i) ordinals[end + i] = kAbsent;
    for (int32_t i = 0; i < kSlack; ++i) ids[end + i] = 0;
  }
};

class ListScratch {
 public:
  List Reserve(size_t tokens) {
    return {ordinals_.Reserve(tokens + List::kSlack), ids_.Reserve(tokens + List::kSlack)};
  }

 private:
  Scratch<int32_t> ordinals_, ids_;
};

}  // namespace jaxdecode
