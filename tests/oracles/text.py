"""Stops on text, by a search of the decoded bytes."""


def first_stop(tokens, pieces, stops, counts=lambda tokens: True):
    """The length of the output and the index of its stop, or None. `counts` may hold the stops."""
    text = b""
    for length, token in enumerate(tokens, 1):
        before = len(text)
        text += pieces[token] if token < len(pieces) else b""
        ends = []
        for index, stop in enumerate(stops):
            if isinstance(stop, str):
                inside = range(before + 1, len(text) + 1)
                ends += [(end, index) for end in inside if text[:end].endswith(stop.encode())]
            elif stop and tokens[:length][-len(stop) :] == list(stop):
                ends.append((len(text), index))
        if ends and counts(tokens[:length]):
            return length, min(ends)[1]
    return None
