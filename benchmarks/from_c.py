"""Links exports into one C program, and calls them there. The tests use this too."""

import io
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

MAIN = Path(__file__).with_name("caller.c")
POISON = b"\x7d"
TIME_LIMIT_SECONDS = 600


@dataclass(frozen=True)
class Machine:
    triple: str | None
    compiler: tuple[str, ...]
    emulator: tuple[str, ...] = ()

    @property
    def missing_tools(self):
        return [x for x in (self.compiler[0], *self.emulator[:1]) if not shutil.which(x)]

    def can_link(self, *libraries):
        command = [*self.compiler, "-x", "c", "-", "-o", "empty", *libraries]
        with tempfile.TemporaryDirectory() as folder:
            done = subprocess.run(command, input=b"int main() {}", capture_output=True, cwd=folder)
        return not done.returncode

    def build(self, program, *inputs):
        command = [*self.compiler, "-O1", "-Wall", "-Wextra", "-Werror", "-o", program, *inputs]
        subprocess.run(command, check=True)

    def run(self, program, *arguments, given=b""):
        command = [*self.emulator, program, *map(str, arguments)]
        return subprocess.run(
            command, input=given, stdout=subprocess.PIPE, timeout=TIME_LIMIT_SECONDS
        )


NATIVE = Machine(None, ("cc",))
AARCH64 = Machine("aarch64-linux-gnu", ("aarch64-linux-gnu-gcc", "-static"), ("qemu-aarch64",))


class Caller:
    def __init__(self, exports, machine=NATIVE):
        """The exports share a folder."""
        self.exports, self.machine, folder = exports, machine, exports[0].header.parent.resolve()
        self.program = folder / "caller"
        (folder / "exports.h").write_text(_table_of(exports))
        libraries = [library for export in exports for library in export.libraries]
        machine.build(self.program, f"-I{folder}", MAIN, *(x.object for x in exports), *libraries)

    def __call__(self, export, arguments):
        """The leaves of the result, but for tokens. No argument that is not donated may change."""
        results = {}
        output = self._run(export, arguments, 0)
        for parameter in export.parameters:
            data = output.read(parameter.first.shape.bytes)
            if leaf := parameter.result:
                array = np.frombuffer(data, leaf.shape.dtype.numpy)
                results[leaf.number] = array.reshape(leaf.shape.dims)
            else:
                assert data == _contents(parameter, arguments), f"{parameter.first.name} changed"
        return [results[number] for number in sorted(results)]

    def least_seconds(self, export, arguments, seconds):
        """Of a call, repeated for so long."""
        return np.frombuffer(self._run(export, arguments, seconds).read()[-8:], np.float64)[0]

    def _run(self, export, arguments, seconds):
        given = [_contents(parameter, arguments) for parameter in export.parameters]
        words = [self.exports.index(export), seconds, *map(len, given)]
        done = self.machine.run(self.program, *words, given=b"".join(given))
        done.check_returncode()
        return io.BytesIO(done.stdout)


def _contents(parameter, arguments):
    leaf = parameter.first
    if parameter.argument:
        return np.asarray(arguments[leaf.number], leaf.shape.dtype.numpy).tobytes()
    return POISON * leaf.shape.bytes


def _table_of(exports):
    lines, entries = [], []
    for export in exports:
        name, arrays = export.header.stem, [f"a[{n}]" for n in range(len(export.parameters))]
        call = f"{name}({', '.join([*arrays, 'scratch'])})"
        lines.append(f'#include "{export.header.name}"')
        lines.append(
            f"static int call_{name}(void **a, void *scratch) {{ (void)a; return {call}; }}"
        )
        entries.append(f"{{call_{name}, {name.upper()}_SCRATCH_BYTES}}")
    return "\n".join([*lines, f"static struct function functions[] = {{{', '.join(entries)}}};\n"])
