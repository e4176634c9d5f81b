"""The manual's examples run, and its links lead somewhere."""

import re
import sys
from pathlib import Path

import pytest

from tests.helpers import REPOSITORY, make_photos

pytestmark = pytest.mark.filterwarnings("ignore")


def blocks(page):
    """Each example's language, the file that it is to be saved as, and its code."""
    text = (REPOSITORY / page).read_text("utf-8")
    return re.findall(r"""```(bash|python)(?: title="(.*?)")?\n(.*?)```""", text, re.DOTALL)


def shortened(line):
    """A tutorial's command, with fewer steps and episodes, and its runs one after another in this process."""
    line = re.sub(r"max_steps \d{4,}", "max_steps 2 --data.val_episodes 2 --data.test_episodes 4", line)
    return line.replace(" --seed_everything 2", "") + " --jobs 1" * line.endswith("runs/waves")


@pytest.fixture
def files(cli, photos, tiny_timm, monkeypatch):
    """What the pages assume that a reader has. The default backbone is replaced by a tiny untrained one."""
    Path("classes").symlink_to(photos)
    make_photos(Path("examples"), classes=2, images=2)
    make_photos(Path("photos"), classes=2, images=1)
    Path("sales.csv").write_text("shop,price,sales\n" + "".join(f"s{i % 15},{i % 11},{i}\n" for i in range(180)))
    Path("prices.csv").write_text("shop,price\ns1,4\n")
    monkeypatch.syspath_prepend(Path.cwd())


@pytest.mark.parametrize(
    "page",
    [
        *[
            "runs",
            "data",
            "own-data",
            "own-method",
            "labelling",
            "regression",
            "reinforcement",
            "lightning",
            "learn2learn",
            "../README",
        ],
        "concepts",
        *(f"tutorials/{path.stem}" for path in sorted(REPOSITORY.glob("docs/tutorials/*"))),
    ],
)
def test_a_pages_examples_run(page, cli, files):
    if page == "learn2learn":
        pytest.importorskip("learn2learn", reason="scripts/test.sh installs learn2learn")
    examples = [block for block in blocks(f"docs/{page}.md") if page != "../README" or block[0] == "python"]
    assert examples
    for language, file, code in examples:
        if language == "python":
            exec(code, {"__name__": "example"})
            Path(file or "my_method.py").write_text(code, "utf-8")
            continue
        for line in code.splitlines():
            try:
                status = cli(shortened(line).removeprefix("fewshot "))
            except SystemExit as stop:  # After printing help.
                status = stop.code
            assert status == 0, line
    sys.modules.pop("my_method", None)


@pytest.mark.parametrize(
    "page", [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/**/*.md"))], ids=lambda p: p.stem
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
