"""The manual's examples run, and its lists match the code."""

import re
from pathlib import Path

import pytest

import insitu
from insitu import cli
from insitu.callouts import callout
from insitu.cpu import backend, resources
from insitu.hlo import growth, scanner, verifier

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# A block that cannot run here has a comment that says why on the line above: <!-- needs a GPU -->
EXAMPLE = re.compile(r"(?<!-->\n)^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
LINK = re.compile(r"\]\((?!\w+:)([^)#]*)(?:#([^)]*))?\)")


def name_of(page):
    return page.name


@pytest.mark.parametrize("page", [p for p in PAGES if EXAMPLE.search(p.read_text())], ids=name_of)
def test_a_page_s_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(), {"__name__": "__main__"}
    try:
        for example in EXAMPLE.finditer(text):
            padding = "\n" * text.count("\n", 0, example.start(1))  # so that line numbers are true
            exec(compile(padding + example[1], page, "exec"), names)
    finally:
        callout.TARGETS.clear()


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for path, anchor in LINK.findall(re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]


def test_install_commands_give_a_path():
    """On a package index the name may be another project's."""
    text = "".join(path.read_text() for path in [*PAGES, *(ROOT / "src").rglob("*.py")])
    commands = re.findall(r"pip install (\S+)", text)
    assert commands
    assert [command for command in commands if not command.startswith("'.[")] == []


def test_the_reference_has_every_public_name_option_and_variable():
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    wanted = [f"insitu.{name}" for name in insitu.__all__]
    wanted += re.findall(r'"(--[a-z]+)"', Path(cli.__file__).read_text())
    wanted += re.findall(r"INSITU_[A-Z]+", source)
    reference = (ROOT / "docs/reference.md").read_text()
    assert [name for name in wanted if name not in reference] == []


def test_the_limits_are_those_of_the_code():
    stated = re.findall(r"(?m)\| ([\d,]+) \|$", (ROOT / "docs/limits.md").read_text())
    assert [int(number.replace(",", "")) for number in stated] == [
        *(verifier.MAX_INSTRUCTIONS, growth.MAX_VALUES_PER_CHARACTER),
        *(verifier.MAX_NESTING, verifier.MAX_CALL_DEPTH),
        *(
            scanner.MAX_TUPLE_DEPTH,
            scanner.MAX_RANK,
            backend.MAX_STACK_BYTES,
            resources.MAX_THREADS,
        ),
    ]
