"""Global and shared memory that fault on any access that hardware might not forgive."""

import functools

import numpy as np

THREADS = 128
WARP = 32
GARBAGE = 0xCD  # In memory and registers that nothing has written.
_WARP_BITS = (1 << np.arange(THREADS) // WARP).astype(np.uint8)
_REGION_BITS = 40  # Buffers lie far apart, so that no overrun lands in another.
_CLASHES = {"load": ("store", "sum"), "store": ("load", "store", "sum"), "sum": ("load", "store")}


class Fault(Exception):
    """The kernel did something illegal, or that the emulator does not know."""


def _check(what, offsets, span, used, size):
    """Each thread touches `used` bytes, with an instruction that is `span` bytes wide."""
    if np.bitwise_or.reduce(offsets) & (span - 1):
        raise Fault(f"misaligned {span}-byte access to {what} at {offsets[offsets % span > 0][0]}")
    low, high = int(np.minimum.reduce(offsets)), int(np.maximum.reduce(offsets)) + used
    if low < 0 or high > size:
        raise Fault(f"out of bounds: bytes {low} to {high} of {what}, which has {size}")
    return low


def _elements(offsets, dtype, count):
    """Indices as `[count, threads]`."""
    return offsets // dtype.itemsize + np.arange(count)[:, None]


def _bytes(offsets, span):
    return offsets + np.arange(span)[:, None]


class GlobalMemory:
    """A kernel's arguments: the inputs, which it may only read, then the outputs."""

    def __init__(self, inputs, outputs):
        self.buffers = [x.reshape(-1).view(np.uint8) for x in (*inputs, *outputs)]
        self.written = {i: np.zeros(x.nbytes, bool) for i, x in enumerate(outputs, len(inputs))}
        self.lowest = {}  # The first byte touched in each buffer.

    def address(self, index):
        return (2 * index + 1) << (_REGION_BITS - 1)

    def load(self, addresses, threads, dtype, count, used):
        regions = addresses >> _REGION_BITS
        if (regions == regions[0]).all():
            return self._read(addresses, dtype, count, used)
        # LLVM may turn a choice between two loads into one load from a choice of buffers.
        values = np.empty((count, len(addresses)), dtype)
        for region in np.unique(regions):
            own = regions == region
            values[:, own] = self._read(addresses[own], dtype, count, used)
        return values

    def _read(self, addresses, dtype, count, used):
        index, offsets = self._locate(addresses, dtype.itemsize * count, used)
        if index in self.written:
            raise Fault(f"read of output {index}")
        buffer = self.buffers[index]
        whole = buffer[: buffer.size - buffer.size % dtype.itemsize].view(dtype)
        return whole.take(_elements(offsets, dtype, count), mode="clip")

    def store(self, addresses, threads, values):
        span = values.itemsize * len(values)
        index, offsets = self._locate(addresses, span, span)
        if index not in self.written:
            raise Fault(f"write to input {index}")
        where, data = _bytes(offsets, span), _split(values)
        buffer, written = self.buffers[index], self.written[index]
        changed = written[where] & (buffer[where] != data)
        buffer[where], written[where] = data, True
        if changed.any() or (buffer[where] != data).any():
            raise Fault(f"race: two values for one element of output {index}")

    def check_written(self):
        for index, written in self.written.items():
            if not written.all():
                raise Fault(f"byte {written.argmin()} of output {index} was never written")

    def _locate(self, addresses, span, used):
        index = int(addresses[0]) >> _REGION_BITS
        if not 0 <= index < len(self.buffers):
            raise Fault(f"out of bounds: address {int(addresses[0]):#x} is in no buffer")
        offsets = addresses - self.address(index)
        low = _check(f"argument {index}", offsets, span, used, self.buffers[index].size)
        self.lowest[index] = min(low, self.lowest.get(index, low))
        return index, offsets


class SharedMemory:
    """One block's. Warpgroups take turns here, so it looks for the races that this would hide.

    Each has a clock that ticks at its barriers, and stamps the bytes that it touches. A barrier
    tells all who meet there of the latest times that any of them knows. To meet a stamp from a
    time that one has not been told of is a race (Lamport 1978; Mattern 1989).
    """

    def __init__(self, size, warpgroups):
        self.buffer, self.size = np.full(-(-size // 16) * 16, GARBAGE, np.uint8), size
        self.views = [_View(self, number) for number in range(warpgroups)]
        self.known = np.eye(warpgroups, dtype=np.int32)
        self.stamps = {kind: np.zeros((size, warpgroups), np.int32) for kind in _CLASHES}

    def barrier(self, numbers):
        self.known[numbers] = self.known[numbers].max(0)
        self.known[numbers, numbers] += 1
        for number in numbers:
            self.views[number].barrier()

    def touch(self, number, kind, offsets, span):
        if len(self.views) == 1:
            return
        where, known = _bytes(offsets, span).ravel(), self.known[number]
        for other in _CLASHES[kind]:
            if (self.stamps[other].take(where, 0) > known).any():
                raise Fault(f"race: a {kind} with no barrier since another warpgroup's {other}")
        self.stamps[kind][where, number] = known[number]


class _View:
    """A warpgroup's use of shared memory. Its warps run in step, which would hide races too."""

    def __init__(self, shared, number):
        self.buffer, self.size = shared.buffer, shared.size
        self.touch = functools.partial(shared.touch, number)
        self.barrier()

    def barrier(self):
        # A bit for each warp that has touched each byte since. Most loads never meet a store, so
        # they wait in a list.
        self.writers = self.users = self.adders = None
        self.loads = []

    def load(self, offsets, threads, dtype, count, used):
        _check("shared memory", offsets, dtype.itemsize * count, used, self.size)
        self.touch("load", offsets, used)
        self._check_no_sum(offsets)
        if self.writers is not None:
            writers = self.writers[_bytes(offsets, used)]
            if ((writers > 0) & (writers & _WARP_BITS[threads] == 0)).any():
                raise Fault("race: shared memory is read with no barrier since another wrote it")
        self.loads.append((offsets, threads, used))
        return self.buffer.view(dtype)[_elements(offsets, dtype, count)]

    def store(self, offsets, threads, values):
        span = values.itemsize * len(values)
        _check("shared memory", offsets, span, span, self.size)
        self.touch("store", offsets, span)
        self._check_no_sum(offsets)
        self._mark_loads()
        where, data = _bytes(offsets, span), _split(values)
        clash = (self.users[where] & ~_WARP_BITS[threads] > 0) & (self.buffer[where] != data)
        self.buffer[where] = data
        if clash.any() or not _same_but_for_rounding(self.buffer[where], data):
            raise Fault("race: shared memory is written with no barrier since another used it")
        for marks in (self.writers, self.users):
            _mark(marks, offsets, threads, span)

    def update(self, operation, offsets, threads, values):
        """Atomic updates may meet each other, but no load or store."""
        _check("shared memory", offsets, 4, 4, self.size)
        self.touch("sum", offsets, 4)
        self._mark_loads()
        if (self.users[offsets] & ~_WARP_BITS[threads]).any():
            raise Fault("race: shared memory is added to with no barrier since another used it")
        if self.adders is None:
            self.adders = np.zeros(self.size, bool)
        self.adders[offsets] = True
        operation.at(self.buffer.view(np.int32), offsets // 4, values)

    def _check_no_sum(self, offsets):
        if self.adders is not None and self.adders[offsets].any():
            raise Fault("race: shared memory is used with no barrier since it was added to")

    def _mark_loads(self):
        if self.writers is None:
            self.writers, self.users = np.zeros((2, self.size), np.uint8)
        while self.loads:
            _mark(self.users, *self.loads.pop())


def _same_but_for_rounding(a, b):
    """Whether threads that stored to one place agreed.

    A warp's lanes all store its sum. Where LLVM fuses a product into the first addition, they
    round differently. Any of theirs will do, since every thread then reads the same one.
    """
    if (a == b).all():
        return True
    return len(a) == 4 and np.allclose(*(x.T.copy().view(np.float32) for x in (a, b)), 1e-6, 0)


def _mark(marks, offsets, threads, span):
    np.bitwise_or.at(marks, _bytes(offsets, span).ravel(), np.tile(_WARP_BITS[threads], span))


def _split(values):
    """`[count, threads]` elements as `[bytes, threads]`."""
    return np.ascontiguousarray(values.T).view(np.uint8).T
