"""What MkDocs adds to docs/: the README and the changelog, the API reference, and equations as MathML."""

import html
import inspect
import re
from pathlib import Path
from typing import Any

from latex2mathml.converter import convert
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File

import datamodules
import fewshot

ROOT = Path(__file__).parents[1]
OUTSIDE = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
#: Each page's title, and the modules whose public names it has. The last takes all the rest.
PAGES = {
    "methods": ("Methods", ("fewshot.methods", "fewshot.rl.maml", "fewshot.rl.first_order", "fewshot.rl.rl2")),
    "networks": ("Networks", ("fewshot.networks", "fewshot.rl.policy", "fewshot.rl.recurrent")),
    "estimators": ("Estimators and runs", ("fewshot.serving", "fewshot.runs", "fewshot.cli", "fewshot.reports")),
    "sources": ("Sources", ("datamodules",)),
    "extending": ("Bases and building blocks", ("fewshot",)),
}
INTRODUCTION = (
    "Names are in alphabetical order. A class also takes its bases' arguments, as `**kwargs`. "
    "The examples assume `import datamodules, fewshot, torch`, and [Concepts](../concepts.md) explains the terms."
)
MEMBERS_ONLY = "show_root_heading: false, show_root_toc_entry: false, show_bases: false, heading_level: 3"
#: Classes whose hooks are defined in bases that are not public.
INHERITING = {"MetaLearner": "fewshot.interfaces.method.Method"}
#: Type aliases, which have no module of their own to ask for.
ALIASES = {"Predictor": "fewshot.adaptation.task", "Split": "datamodules.sampling.episode"}


def api_pages() -> dict[str, str]:
    pages = {name: f"# {title}\n\n{INTRODUCTION}\n" for name, (title, _) in PAGES.items()}
    for package in (fewshot, datamodules):
        for name in sorted(package.__all__, key=str.lower):
            value = getattr(package, name)
            if not (name in ALIASES or (vars(value).get("__doc__") if inspect.isclass(value) else value.__doc__)):
                raise PluginError(f"{package.__name__}.{name} is public, and has no docstring.")
            if (module := ALIASES.get(name) or value.__module__).startswith(package.__name__):
                page = next(page for page, (_, modules) in PAGES.items() if module.startswith(modules))
                options = f"{{heading: {package.__name__}.{name}, toc_label: {name}, show_root_full_path: false}}"
                pages[page] += f"\n::: {module}.{name}\n    options: {options}\n"
                if name in INHERITING:
                    pages[page] += f"\n::: {INHERITING[name]}\n    options: {{{MEMBERS_ONLY}}}\n"
    return {f"api/{name}.md": text for name, text in pages.items()}


def on_files(files: Any, config: Any) -> Any:
    pages = {page: (ROOT / name).read_text("utf-8").replace("](docs/", "](") for name, page in OUTSIDE.items()}
    for path, text in (pages | api_pages()).items():
        files.append(File.generated(config, path, content=text))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """Links that lead out of docs/ in the repository lead to those pages here."""
    for name, inside in OUTSIDE.items():
        markdown = markdown.replace(f"../{name}", inside).replace(f"]({name}", f"]({inside}")
    if page.file.src_uri == "concepts.md":  # A search for a term should find its definition first.
        page.meta["search"] = {"boost": 4}
    return markdown


def on_page_content(content: str, **_: Any) -> str:
    """Browsers draw MathML themselves, so the pages load no script from elsewhere."""

    def drawn(match: re.Match[str]) -> str:
        return convert(html.unescape(match[2]), display="block" if match[1] == "div" else "inline")

    return re.sub(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', drawn, content, flags=re.DOTALL)
