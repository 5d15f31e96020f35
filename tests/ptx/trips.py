"""Counts the trips to global memory that a block makes one after another.

Between two jumps or barriers, `ptxas` may issue loads together unless one needs another's result.
Past one, every load whose result has been used is taken to have been waited for.
"""


class Trips:
    def __init__(self):
        self.count = 0
        self._waited = 0
        self._ready = {}  # For registers that are not ready yet, the trip after which they are.

    def note(self, instruction):
        if not self._ready and not instruction.loads_global:
            return
        issued = max([self._waited, *(self._ready.get(name, 0) for name in instruction.reads)])
        self.count = max(self.count, issued)
        for name in instruction.writes:
            self._ready[name] = issued + instruction.loads_global
        if instruction.opcode.startswith(("bra", "bar")):
            self.wait_until(self.count)

    def wait_until(self, count):
        self.count = self._waited = count
        self._ready = {name: at for name, at in self._ready.items() if at > count}
