"""Finds the code samples of the manual, and says which of them cannot run here."""

import re
import shlex
from dataclasses import dataclass

from markdown_it import MarkdownIt

from tests.support.fresh import ROOT

PAGES = {page.stem: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}

# Shell lines, by how they start. Every other must be an `xla-data` command, and is run.
CANNOT_RUN = {
    "gcloud ": "It needs a Google Cloud project.",
    "everywhere": "It is gcloud, on each host of a TPU slice.",
    "export ": "It sets up a TPU VM.",
    "pip install ": "Installing takes minutes; tests/install does it.",
    "make ": "It installs, and `make test` would run this test.",
    "ray start ": "A cluster started that way asks the clouds' metadata addresses where it is.",
}
NOT_CODE = ("text", "json")


@dataclass(frozen=True)
class Sample:
    line: int
    language: str
    text: str


def samples_of(page):
    tokens = MarkdownIt().parse(PAGES[page].read_text())
    blocks = [token for token in tokens if token.type in ("fence", "code_block")]
    found = [Sample(block.map[0] + 1, block.info, block.content) for block in blocks]
    for sample in found:
        known = sample.language in ("python", "pycon", "sh", "console", *NOT_CODE)
        assert known, f"{page}, line {sample.line}: the block names no language that is known"
    return [sample for sample in found if sample.language not in NOT_CODE]


def commands_of(page):
    """The words of each command, and the output that the page shows for it, if any."""
    for sample in samples_of(page):
        if sample.language == "console":
            command, output = sample.text.removeprefix("$ ").split("\n", 1)
            yield shlex.split(command), output
        elif sample.language == "sh":
            for line in sample.text.replace("\\\n", "").splitlines():
                if line and not line.startswith(tuple(CANNOT_RUN)):
                    yield shlex.split(line, comments=True), None


def has_code(page):
    return any(s.language.startswith("py") for s in samples_of(page)) or any(commands_of(page))


def needs_xla(page):
    code = "".join(sample.text for sample in samples_of(page))
    uses = r'"xla"|^import torch_xla|torch_xla\.device\(|device=device|^lightning_trainer'
    return bool(re.search(uses, code, re.M))
