"""Chunking and step scheduling in plain Python, a token at a time."""

import dataclasses


def locate_items(input_ids, item_lens, placeholder_id):
    """The items' starts, or None if they do not cover the placeholders."""
    free = [i for i, token in enumerate(input_ids) if token == placeholder_id]
    starts = []
    for length in item_lens:
        mine, free = free[:length], free[length:]
        if length and (not mine or mine != list(range(mine[0], mine[0] + length))):
            return None
        starts.append(mine[0] if length else -1)
    return None if free else starts


def is_inside(items, position):
    return any(start < position < start + length for start, length in items)


def split_fuse(seq_len, items, budget, policy):
    """Each chunk's `(length, items begun)`, or None if an item can never fit."""
    chunks, position = [], 0
    while position < seq_len:
        end = min(position + budget, seq_len)
        while policy != "split" and is_inside(items, end):
            end += 1 if policy == "extend" else -1
        if end == position:
            return None
        chunks.append((end - position, sum(position <= start < end for start, _ in items)))
        position = end
    return chunks


@dataclasses.dataclass
class Slot:
    prompt_len: int = 0
    items: tuple = ()  # (start, length) pairs
    arrival: int = 0
    past_len: int = 0
    waited: int = 0


def schedule_step(slots, token_budget, item_budget, policy):
    """Each slot's tokens in the next step."""

    def next_piece(slot, position):
        """The tokens that must run together from here, and whether they begin an item."""
        length = dict(slot.items).get(position, 0)
        return (length or 1) if policy == "shrink" else 1, length > 0

    busy = [i for i, slot in enumerate(slots) if slot.prompt_len]
    decodes = [i for i in busy if slots[i].past_len >= slots[i].prompt_len]
    prefills = sorted((i for i in busy if i not in decodes), key=lambda i: slots[i].arrival)

    room = token_budget
    if prefills:
        oldest = slots[prefills[0]]
        if all(oldest.waited > slots[i].waited for i in decodes):
            room -= next_piece(oldest, oldest.past_len)[0]
    lens = [0] * len(slots)
    for i in sorted(decodes, key=lambda i: -slots[i].waited)[:room]:
        lens[i] = 1
    for i in prefills:
        while (position := slots[i].past_len + lens[i]) < slots[i].prompt_len:
            piece, is_item = next_piece(slots[i], position)
            if sum(lens) + piece > token_budget or is_item > item_budget:
                break
            lens[i] += piece
            item_budget -= is_item
    return lens


def random_prompt(rng, max_items, max_item_len):
    """A prompt's length and its `(start, length)` items, which are often adjacent."""
    items, position = [], 0
    for _ in range(rng.integers(max_items + 1)):
        position += int(rng.choice([0, 0, 1, 3, 6]))
        items.append((position, int(rng.integers(1, max_item_len + 1))))
        position += items[-1][1]
    return max(position + int(rng.choice([0, 1, 2, 9])), 1), tuple(items)
