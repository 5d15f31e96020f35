"""Parses a compiled kernel, and runs it a block at a time, with a warpgroup as one vector."""

import collections
import functools
import re

import numpy as np

from tests.ptx.arithmetic import TYPES, operation
from tests.ptx.memory import GARBAGE, THREADS, WARP, Fault, GlobalMemory, SharedMemory
from tests.ptx.trips import Trips

_MAX_STEPS = 20_000_000  # Far more than any bounded search takes.
_IDS = np.arange(THREADS)
_ALL = np.ones(THREADS, bool)
_REGISTERS = {"%p": TYPES["pred"], "%rs": TYPES["b16"], "%r": TYPES["b32"], "%rd": TYPES["b64"]}
_JUMPS = ("bra", "bra.uni", "ret")
_BARRIERS = ("bar.sync", "barrier.sync")
_STOPS = (*_JUMPS, *_BARRIERS)
_WARP_WIDE = ("shfl.", "redux.", "elect.", "bar.warp.")
_ATOMICS = {"red.shared.add.s32": np.add, "red.shared.or.b32": np.bitwise_or}
_ACCESS = re.compile(r"(ld|st)(?:\.(global|shared))?(?:\.nc)?(?:\.v(\d))?\.(\w+)")

# A block's longest chain of instructions, and its trips to global memory that wait on each other.
Cost = collections.namedtuple("Cost", "instructions trips")
_Barrier = collections.namedtuple("_Barrier", "number warpgroups place")


class Instruction(collections.namedtuple("Instruction", "opcode operands guard used text")):
    @functools.cached_property
    def writes(self):
        has_result = self.operands and self.operands[0][0] in "%{" and self.opcode not in _BARRIERS
        return re.findall(r"%\w+", self.operands[0]) if has_result else []

    @functools.cached_property
    def reads(self):
        return re.findall(
            r"%\w+", " ".join([self.guard or "", *self.operands[bool(self.writes) :]])
        )

    @functools.cached_property
    def loads_global(self):
        access = _ACCESS.fullmatch(self.opcode)
        return bool(access) and access[1] == "ld" and access[2] != "shared"


class Kernel:
    """One of `Program.kernels`: its PTX, and the host code that launches it."""

    def __init__(self, report):
        self.name, body = re.search(r"(?s)\.entry (\w+?)_mosaic.*?\n\{(.*?)\n\}", report).groups()
        self.code, self.labels = _parse(body)
        self.arguments, self.blocks, self.warpgroups, self.shared_bytes = _read_launch(report)
        self._steps = {}

    def __call__(self, inputs, out_types):
        """Returns the outputs, and each block's `Cost`."""
        outputs = [np.zeros(t.shape, t.dtype) for t in out_types]
        memory = GlobalMemory([np.ascontiguousarray(x) for x in inputs], outputs)
        counts = [self.run_block(memory, block) for block in range(self.blocks)]
        memory.check_written()
        return outputs, counts

    def run_block(self, memory, index):
        """Runs each warpgroup up to a barrier, and goes on with those whose barrier is full."""
        shared = SharedMemory(self.shared_bytes, self.warpgroups)
        groups = [_Warpgroup(self, memory, shared, index, g) for g in range(self.warpgroups)]
        ready, waiting, teams = list(groups), collections.defaultdict(list), {}
        while ready:
            group = ready.pop()
            with np.errstate(all="ignore"):
                barrier = group.run()
            if barrier is None:
                continue
            waiting[barrier].append(group)
            if len(waiting[barrier]) == barrier.warpgroups:
                met = waiting.pop(barrier)
                numbers = sorted(group.number for group in met)
                # Hardware lets go whoever comes first, so a barrier must always be the same team's.
                if teams.setdefault(barrier.number, numbers) != numbers:
                    raise Fault(f"{self.name}: two teams share barrier {barrier.number}")
                shared.barrier(numbers)
                slowest = _slowest(met)
                for group in met:
                    group.wait_until(slowest)
                ready += met
        if waiting:
            raise Fault(f"{self.name}: deadlock at {list(waiting)}")
        return _slowest(groups)

    def step(self, pc):
        """The instruction at `pc` as a function of a warpgroup. It is decoded on first use."""
        if pc not in self._steps:
            self._steps[pc] = _decode(self.code[pc])
        return self._steps[pc]


def _parse(body):
    code, labels, used = [], {}, None
    for line in body.splitlines():
        line = " ".join(line.partition("//")[0].split())
        if match := re.match(r'\.pragma "used_bytes_mask (\w+)"', line):
            used = int(match[1], 0).bit_length()  # The next load is wider than what it needs.
        elif line.endswith(":"):
            labels[line[:-1]] = len(code)
        elif line and not line.startswith((".loc", ".reg", ".shared", '.pragma "nounroll"')):
            guard, opcode, rest = re.match(r"(?:@(\S+) )?([^ ;]+)(.*)", line).groups()
            operands = re.findall(r"\{.*?\}|[^ ,;]+", rest)
            code.append(Instruction(opcode, operands, guard, used, line))
            used = None
    return code, labels


def _read_launch(report):
    """Which buffer each parameter is, the blocks, their warpgroups and their shared bytes."""
    offsets = dict(re.findall(r"(%\d+) = getelementptr ptr, ptr %\d+, i32 (\d+)", report))
    buffers = {
        pointer: int(offsets.get(slot, 0))
        for pointer, slot in re.findall(r"(%\d+) = load ptr, ptr (%\d+)", report)
    }
    arguments = [buffers[p] for p in re.findall(r"store ptr (%\d+)", report) if p in buffers]
    [call] = re.findall(r"call \w+ @mosaic_gpu_(?:launch_kernel|build_kernel_spec)(.*)", report)
    blocks, *shape, shared_bytes = [int(n) for n in re.findall(r"i32 (\d+)", call)][:10]
    warpgroups = shape[5] // THREADS
    if shape != [1, 1, 0, 0, 0, warpgroups * THREADS, 1, 1]:
        raise Fault(f"only a flat grid of flat blocks is emulated: {call}")
    return arguments, blocks, warpgroups, shared_bytes


def _slowest(groups):
    return Cost(max(int(g.counts.max()) for g in groups), max(g.trips.count for g in groups))


class _Warpgroup:
    """Threads at the same instruction run together, the earliest first, so that they meet again."""

    def __init__(self, kernel, memory, shared, block, number):
        self.kernel, self.memory, self.shared = kernel, memory, shared.views[number]
        self.number, self.active, self.waiting = number, _ALL, {0: _ALL}
        self.counts, self.trips = np.zeros(THREADS // WARP, int), Trips()
        self.registers = {
            "%tid.x": (_IDS + number * THREADS).astype(np.uint32),
            "%ctaid.x": np.full(THREADS, block, np.uint32),
        }

    def run(self):
        """Goes on to the next `_Barrier` and returns it, or else to the end."""
        while self.waiting:
            start, threads = self._take(self.waiting)
            pc = self._run_straight(start, threads)
            self.counts += (pc - start) * threads.reshape(-1, WARP).any(1)
            if self.counts.max() > _MAX_STEPS:
                raise Fault(f"{self.kernel.name} does not end")
            opcode, operands, guard, *_ = last = self.kernel.code[pc - 1]
            paths = [(pc, threads)]
            if opcode in _STOPS:
                self.trips.note(last)
            if opcode in _JUMPS:
                taken = threads & (_source(guard, "pred")(self) if guard else True)
                paths = [
                    (pc, threads & ~taken),
                    *((self.kernel.labels[to], taken) for to in operands),
                ]
            for to, those in paths:
                if those.any():
                    those = those | self.waiting.get(to, False)
                    self.waiting[to] = _ALL if those.all() else those
            if opcode in _BARRIERS:
                return self._barrier(last)
        return None

    def wait_until(self, cost):
        self.counts += cost.instructions - self.counts.max()
        self.trips.wait_until(cost.trips)

    def _barrier(self, instruction):
        whole_block = str(self.kernel.warpgroups * THREADS)
        number, threads = (
            _source(x, "u32")(self) for x in [*instruction.operands, whole_block][:2]
        )
        if instruction.guard or np.ptp(number) or np.ptp(threads) or threads[0] % THREADS:
            raise Fault(f"{self.kernel.name}: a warpgroup splits at `{instruction.text}`")
        # The aligned form meets only the threads that reach the same instruction.
        place = id(instruction) if instruction.opcode == "bar.sync" else None
        return _Barrier(int(number[0]), int(threads[0]) // THREADS, place)

    def _run_straight(self, pc, threads):
        """Runs up to and including a jump or barrier, or one instruction if others may wait."""
        self.active, kernel = threads, self.kernel
        try:
            while kernel.code[pc].opcode not in _STOPS:
                kernel.step(pc)(self)
                self.trips.note(kernel.code[pc])
                if threads is not _ALL:
                    break
                pc += 1
        except Fault as fault:
            raise Fault(f"{kernel.name}: {fault}, at `{kernel.code[pc].text}`") from None
        return pc + 1

    def _take(self, waiting):
        """Removes the earliest threads that need not wait for others."""
        for pc in sorted(waiting):
            threads, opcode = waiting[pc], self.kernel.code[pc].opcode
            if threads is not _ALL and opcode in _BARRIERS:
                continue
            if threads is not _ALL and opcode.startswith(_WARP_WIDE):
                whole = threads.reshape(-1, WARP).all(1).repeat(WARP)
                if not whole.any():
                    continue
                if (threads & ~whole).any():
                    waiting[pc] = threads & ~whole
                    return pc, whole
            return pc, waiting.pop(pc)
        raise Fault(
            f"{self.kernel.name}: deadlock at {[self.kernel.code[i].text for i in waiting]}"
        )

    def read(self, register):
        value = self.registers.get(register)
        if value is None:  # LLVM leaves a register undefined where its value cannot matter.
            dtype = _register_type(register)
            value = np.full(THREADS * dtype.itemsize, GARBAGE, np.uint8).view(dtype)
        return value

    def write(self, register, value):
        dtype = _register_type(register)
        # A narrow integer is extended by its own signedness.
        value = (
            value.view(dtype) if value.nbytes == THREADS * dtype.itemsize else value.astype(dtype)
        )
        if self.active is not _ALL:
            value = np.where(self.active, value, self.read(register))
        self.registers[register] = value


@functools.cache
def _register_type(register):
    special = register in ("%tid.x", "%ctaid.x")
    return _REGISTERS["%r" if special else register.rstrip("0123456789")]


@functools.lru_cache(maxsize=4096)
def _source(operand, kind):
    """A function from a warpgroup to the operand's value."""
    dtype = TYPES[kind]
    bits = dtype if kind == "pred" else np.dtype(f"u{dtype.itemsize * (1 + kind.endswith('x2'))}")
    if operand[0] == "!":
        return lambda group: ~group.read(operand[1:])
    if operand[0] == "%" and _register_type(operand) == bits:
        return lambda group: group.read(operand).view(dtype)
    if operand[0] == "%":
        return lambda group: group.read(operand).astype(bits).view(dtype)
    number = 0 if operand.startswith("__dynamic_shmem") else int(re.sub("^0f", "0x", operand), 0)
    constant = np.full(THREADS, number % 2**64, np.uint64).astype(bits).view(dtype)
    return lambda group: constant


def _parts(operand):
    return re.findall(r"[^{}, ]+", operand)


def _decode(instruction):
    opcode, operands = instruction.opcode, instruction.operands
    if instruction.guard:
        return _decode_guarded(instruction.guard, _decode(instruction._replace(guard=None)))
    if opcode in ("bar.warp.sync", "fence.mbarrier_init.release.cluster"):
        return lambda group: None
    if opcode == "elect.sync":
        return lambda group: group.write(operands[0].split("|")[1], _IDS % WARP == 0)
    if opcode.startswith("ld.param"):
        index = int(re.search(r"_(\d+)\]", operands[1])[1])
        return lambda group: group.write(
            operands[0], np.full(THREADS, group.memory.address(group.kernel.arguments[index]))
        )
    if opcode in _ATOMICS:
        return _decode_atomic(_ATOMICS[opcode], *operands)
    if match := _ACCESS.fullmatch(opcode):
        return _decode_access(instruction, *match.groups())
    if opcode.startswith("mov.") and "{" in "".join(operands):
        return _decode_packing(int(opcode.removeprefix("mov.b")), *map(_parts, operands))

    function, kinds = operation(opcode)
    sources = [_source(*pair) for pair in zip(operands[1:], kinds, strict=True)]

    def compute(group):
        group.write(operands[0], function(*[source(group) for source in sources]))

    def compare_pairs(group):
        result = function(*[source(group) for source in sources])
        for target, half in zip(operands[0].split("|"), (result[::2], result[1::2]), strict=True):
            group.write(target, half)

    return compare_pairs if "|" in operands[0] else compute


def _decode_guarded(guard, step):
    def guarded(group):
        threads = group.active
        group.active = threads & _source(guard, "pred")(group)
        if group.active.any():
            step(group)
        group.active = threads

    return guarded


def _decode_packing(bits, targets, operands):
    sources = [_source(operand, f"b{bits // len(operands)}") for operand in operands]

    def move(group):
        packed = np.stack([source(group) for source in sources], 1)
        pieces = packed.view(TYPES[f"b{bits // len(targets)}"]).T.copy()
        for target, piece in zip(targets, pieces, strict=True):
            if target != "_":
                group.write(target, piece)

    return move


def _address(operand):
    base, _, offset = operand.strip("[]").partition("+")
    return _source(base, "s64"), int(offset or 0)


def _decode_atomic(operation, address, value):
    (base, offset), value = _address(address), _source(value, "s32")

    def update(group):
        threads = _IDS[group.active]
        group.shared.update(
            operation, base(group)[threads] + offset, threads, value(group)[threads]
        )

    return update


def _decode_access(instruction, direction, space, count, kind):
    data, address = instruction.operands[:: 1 if direction == "ld" else -1]
    (base, offset), data = _address(address), _parts(data)
    dtype, count = TYPES[kind], int(count or 1)
    used = instruction.used or dtype.itemsize * count
    sources = [_source(part, kind) for part in data] if direction == "st" else None

    def access(group):
        memory = group.shared if space == "shared" else group.memory
        threads = _IDS[group.active]
        addresses = base(group)[threads] + offset
        if sources:
            memory.store(addresses, threads, np.stack([s(group)[threads] for s in sources]))
            return
        values = np.zeros((count, THREADS), dtype)
        values[:, threads] = memory.load(addresses, threads, dtype, count, used)
        for register, value in zip(data, values, strict=True):
            if register != "_":
                group.write(register, value)

    return access
