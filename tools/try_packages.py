"""Installs insitu as its users do, each time into a clean environment, and runs it there.

python tools/try_packages.py

The git URL gives the last commit, and the wheel the working tree.
"""

import os
import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
HLO = "ENTRY main { x = s32[3] iota(), iota_dimension=0  ROOT y = s32[3] add(x, x) }"


def run(*command):
    print("$", *command, flush=True)
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def expect(wanted, output):
    if wanted not in output:
        sys.exit(f"expected {wanted!r} in:\n{output}")


def try_without_jax(tools):
    if "jax" in run(tools / "pip", "freeze"):
        sys.exit("JAX was installed without being asked for")
    Path("twice.hlo").write_text(HLO)
    expect("[0 2 4]", run(tools / "insitu", "run", "twice.hlo"))
    run(tools / "insitu", "explain", "twice.hlo", "--html", "page.html")
    expect("<style>", Path("page.html").read_text())


def try_the_readme(tools):
    example = re.search(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())[1]
    Path("example.py").write_text(example)
    expect("0 in loops", run(tools / "python", "example.py"))


def clean_environment(name):
    venv.create(name, with_pip=True)
    return Path(name, "bin")


def main():
    os.environ.pop("PYTHONPATH", None)
    os.environ["INSITU_CACHE"] = "off"
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        tools = clean_environment("from-wheel")
        run(tools / "pip", "wheel", "-q", "--no-deps", ROOT)
        (wheel,) = Path().glob("insitu-*.whl")
        run(tools / "pip", "install", "-q", wheel)
        try_without_jax(tools)
        run(tools / "pip", "install", "-q", f"{wheel}[jax]")
        try_the_readme(tools)

        tools = clean_environment("from-git")
        url = f"git+file://localhost{ROOT}"  # An older pip refuses one with no host.
        run(tools / "pip", "install", "-q", f"insitu[jax] @ {url}")
        try_the_readme(tools)
    print("The wheel and the git URL both work.")


if __name__ == "__main__":
    main()
