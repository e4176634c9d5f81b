"""The manual's examples run, and its links lead somewhere."""

import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from tests.helpers import REPOSITORY, make_photos

pytestmark = pytest.mark.filterwarnings("ignore")


def blocks(page):
    """Each example's language, the file that it is to be saved as, and its code."""
    text = (REPOSITORY / page).read_text("utf-8")
    return re.findall(r"""```(bash|python)(?: title="(.*?)")?\n(.*?)```""", text, re.DOTALL)


def shortened(line, text_backbone):
    """A command with few steps and episodes, a tiny text model, and its runs one after another in this process."""
    line = re.sub(r" --trainer.max_steps \d{4,}| --seed_everything 2", "", line)
    if line.startswith("fewshot fit") and "--run_dir" in line and "max_steps" not in line:
        line += " --trainer.max_steps 2 --data.val_episodes 2 --data.test_episodes 4"
    if "--text " in line or "--data.text " in line:
        line += f" --{'data.' * ('--data.text ' in line)}backbone {text_backbone}"
    return line + " --jobs 1" * bool(re.search(r"--run_dir runs/(waves|paper)", line))


def write_tables():
    random, rows = np.random.default_rng(0), np.arange(600)
    names = [f"kind {chr(97 + row % 15)}" for row in rows]
    table = pd.DataFrame(random.normal(size=(600, 2)) + (rows % 15)[:, None], columns=["plan", "age"])
    table = table.assign(message=[f"w{row % 15} w{20 + row % 41}" for row in rows], sample=[f"s{x}" for x in rows])
    table = table.assign(site=[f"site {row // 30}" for row in rows], outcome=random.choice(["well", "ill"], 600))
    table.assign(intent=names)[["message", "intent"]].to_csv("intents.csv", index=False)
    table.assign(kind=names)[["plan", "age", "kind"]].to_csv("parts.csv", index=False)
    table[["plan", "age", "site", "outcome"]].to_csv("visits.csv", index=False)
    known = table.assign(**dict.fromkeys(["intent", "kind", "species", "label"], names))[:30]
    for name in ("examples", "tickets", "known"):
        known.to_csv(f"{name}.csv", index=False)
    known[["sample", "plan", "age", "species"]].to_excel("measured.xlsx", index=False)
    known.assign(label=["red;round", "red", "square"] * 10).to_csv("tagged.csv", index=False)
    table[30:35].assign(site="site 0").drop(columns="outcome").to_csv("new.csv", index=False)
    Path("names.txt").write_text("card_arrival\nrefund: the customer wants money back\n")


@pytest.fixture
def files(cli, photos, tiny_timm, monkeypatch):
    """What the pages assume that a reader has. The default backbone is replaced by a tiny untrained one."""
    Path("classes").symlink_to(photos)
    make_photos(Path("examples"), classes=2, images=2)
    make_photos(Path("photos"), classes=2, images=1)
    Path("sales.csv").write_text("shop,price,sales\n" + "".join(f"s{i % 15},{i % 11},{i}\n" for i in range(180)))
    Path("prices.csv").write_text("shop,price\ns1,4\n")
    write_tables()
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
def test_a_pages_examples_run(page, cli, files, tiny_bert):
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
                status = cli(shortened(line, tiny_bert).removeprefix("fewshot "))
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
