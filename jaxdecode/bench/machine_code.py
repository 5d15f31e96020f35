"""The size of a kernel's machine code, which JAX does not report. `ptxas` assembles it again."""

import importlib.util
import os
import re
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

# Of a 64-bit ELF file: where its section headers are, and what one says.
_HEADERS = struct.Struct("<40xQ10xHH")
_FLAGS_AND_SIZE = struct.Struct("<8xQ16xQ")
_EXECUTABLE = 0x4


def size(report: str) -> int:
    """Bytes of instructions, for one of `Program.kernels`."""
    ptx = report.partition("ptxas ")[0]
    [target] = re.findall(r"\.target (\w+)", ptx)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [_ptxas(), "-arch", target, "kernel.ptx", "-o", "kernel.cubin"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        elf = Path(folder, "kernel.cubin").read_bytes()
    start, stride, count = _HEADERS.unpack_from(elf)
    sections = (_FLAGS_AND_SIZE.unpack_from(elf, start + i * stride) for i in range(count))
    return sum(length for flags, length in sections if flags & _EXECUTABLE)


def _ptxas() -> str:
    """The one on the PATH, or else in one of NVIDIA's wheels."""
    wheels = importlib.util.find_spec("nvidia")
    roots = (wheels.submodule_search_locations if wheels else None) or ()
    folders = [*os.get_exec_path(), *(str(d) for root in roots for d in Path(root).glob("*/bin"))]
    return shutil.which("ptxas", path=os.pathsep.join(folders)) or "ptxas"
