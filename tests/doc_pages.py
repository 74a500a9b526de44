"""Runs the examples of a Markdown page: `python -m tests.doc_pages PAGE [NEED]...`.

`python` blocks run in order in one namespace. In `console` blocks each `opsreg` command runs, and
must exit with 0, or with 2 if the output shown is an error, or with N after a comment `# exits N`.
A block that follows the line `<!-- needs: NEED -->` runs only if that need is given.
"""

import re
import shlex
import sys
import textwrap
import types
from pathlib import Path
from typing import NamedTuple

from click.testing import CliRunner

from opsreg.cli import main

BLOCK = re.compile(
    r"^(?: *<!-- needs: (?P<need>\w+) -->\s*\n)?"
    r" *```(?P<language>python|console)\n(?P<text>.*?)^ *```",
    re.MULTILINE | re.DOTALL,
)
COMMAND = re.compile(r"(?:\$ )?(?:\S*python3? -m |\S*/)?opsreg (.*)")


class Block(NamedTuple):
    need: str | None
    language: str
    text: str
    line: int


def blocks(page):
    text = page.read_text("utf-8")
    return [
        Block(m["need"], m["language"], textwrap.dedent(m["text"]), text.count("\n", 0, m.start(3)))
        for m in BLOCK.finditer(text)
    ]


def commands(text):
    """The arguments of each `opsreg` command, with the output shown below it."""
    prompt = r"^(?=\$ )" if text.startswith("$ ") else r"^"
    for part in re.split(prompt, text.replace("\\\n", " "), flags=re.MULTILINE):
        line, _, shown = part.partition("\n")
        if match := COMMAND.fullmatch(line):
            yield match[1], shown


def run_command(line, shown, compare):
    arguments = shlex.split(re.split(r" [|>] ", line)[0], comments=True)
    stated = re.search(r"# exits? (\d)", line)
    expected = int(stated[1]) if stated else 2 * shown.startswith("Error:")
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    assert result.exit_code == expected, f"opsreg {line}: exit {result.exit_code}\n{result.output}"
    pattern = ".*".join(
        re.escape("".join(part.split())) for part in re.split(r"(?m)^\.\.\.$", shown)
    )
    if compare and not re.fullmatch(pattern, "".join(result.output.split())):
        raise AssertionError(f"opsreg {line}: the page shows\n{shown}\nbut got\n{result.output}")


def run_page(page, needs):
    # As in a script, what the page defines belongs to `__main__`, where pickling looks for it.
    script = sys.modules["__main__"] = types.ModuleType("__main__")
    for block in blocks(page):
        if block.need not in (None, *needs):
            continue
        if block.language == "python":
            exec(compile("\n" * block.line + block.text, str(page), "exec"), vars(script))
        else:
            for line, shown in commands(block.text):
                # Other pages show timings and sizes, which differ between machines.
                run_command(line, shown, compare=page.name == "cli.md")


if __name__ == "__main__":
    run_page(Path(sys.argv[1]), sys.argv[2:])
