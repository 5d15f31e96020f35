// The shortest prefix of a list's ranking that meets a goal.
#pragma once

#include "scratch.h"

namespace jaxdecode {

struct Found {
  Cut cut;
  Tally tally;
};

// Searches the tokens of `list` that reach the goal's floor, which together must meet the goal.
// `weighing` is for a goal that has a mass. Without it, the tally's mass is 0.
Found Search(List list, Goal goal, const Weighing* weighing = nullptr);

// The same by ranking all of `candidates`, in place, which follow the tokens that are `ahead`. If
// they do not meet the goal, the last of them ends the prefix.
Found SearchRanked(List candidates, Goal goal, const Weighing* weighing, Tally ahead = {});

// The `rank`th highest of `size` ordinals, counting from 1, which `ordinal(i)` gives.
template <typename Ordinal>
int32_t NthHighest(int32_t rank, int32_t size, Ordinal ordinal) {
  thread_local ListScratch scratch;
  List list = scratch.Reserve(size);
  for (int32_t i = 0; i < size; ++i) list.ordinals[i] = ordinal(i);
  for (int32_t i = 0; i < size; ++i) list.ids[i] = i;
  list.size = size;
  list.Close();
  return Search(list, {rank, kInfinity, -kInfOrdinal}).cut.ordinal;
}

// Puts a list in the order of the ranking, in place of that of id.
void Rank(List list);

}  // namespace jaxdecode
