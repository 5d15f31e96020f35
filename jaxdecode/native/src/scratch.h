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

// Tokens in order of id. A pass may read or write up to a group past the end.
struct List {
  int32_t* ordinals;
  int32_t* ids;
  int32_t size = 0;

  Token operator[](int32_t i) const { return {ordinals[i], ids[i]}; }

  // Passes read whole groups, so the last one is filled out with places that no cut keeps.
  void Close() {
    for (int32_t i = 0; i < kGroup; ++i) ordinals[size + i] = kAbsent;
    for (int32_t i = 0; i < kGroup; ++i) ids[size + i] = 0;
  }
};

class ListScratch {
 public:
  List Reserve(size_t tokens) {
    return {ordinals_.Reserve(tokens + kGroup), ids_.Reserve(tokens + kGroup)};
  }

 private:
  Scratch<int32_t> ordinals_, ids_;
};

}  // namespace jaxdecode
