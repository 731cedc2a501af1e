"""Fails if a link to or from a page leads nowhere, or a page gives a message, name or version that no source has."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

ROOT = Path(__file__).resolve().parent.parent
FENCED = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\(([^)\s]+)\)")
SOURCE_FOLDERS = [
    "cmake",
    "core",
    "data",
    "distributed",
    "engine",
    "formats",
    "handlers",
    "jobs",
    "kernels",
    "launch",
    "models",
    "packaging",
    "python",
    "scripts",
    "torch_internals",
    "trackers",
]


def prose_of(page: Path) -> str:
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors_of(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page: Path) -> Iterator[str]:
    for link in LINK.findall(re.sub(r"`[^`\n]*`", "", prose_of(page))):
        if re.match(r"[a-z]+:", link):
            continue
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            yield f"{page.relative_to(ROOT)}: the link {link} leads nowhere"


def read_sources() -> str:
    """With adjacent string literals joined."""
    files = [file for folder in SOURCE_FOLDERS for file in (ROOT / folder).rglob("*.*") if file.suffix != ".pyc"]
    files.append(ROOT / "CMakeLists.txt")
    return re.sub(r'"\s+"', "", "\n".join(file.read_text(encoding="utf-8") for file in files))


def unknown_names(page: Path, sources: str) -> Iterator[str]:
    for name in re.findall(r"`(?:\w+::)?(\w+)`", prose_of(page)):
        if not re.search(rf"\b{name}\b", sources):
            yield f"{page.relative_to(ROOT)}: no source has `{name}`"


def unknown_messages(page: Path, sources: str) -> Iterator[str]:
    """A table row that starts with code quotes a message, with … for what varies."""
    for message in re.findall(r"^\| `([^`]+)` \|", prose_of(page), re.MULTILINE):
        if not all(piece.strip() in sources for piece in message.split("…")):
            yield f"{page.relative_to(ROOT)}: nothing prints `{message}`"


def missing_pages() -> Iterator[str]:
    """Comments and messages refer to pages by their paths."""
    folders = [*SOURCE_FOLDERS, ".github", "benchmarks", "docker", "examples", "tests"]
    for file in sorted(file for folder in folders for file in (ROOT / folder).rglob("*")):
        if not file.is_file() or file.suffix == ".pyc":
            continue
        for page in re.findall(r"\bdocs/\w+\.md", file.read_text(encoding="utf-8", errors="replace")):
            if not (ROOT / page).exists():
                yield f"{file.relative_to(ROOT)}: there is no page {page}"


def stale_versions() -> Iterator[str]:
    newest = re.findall(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"), re.MULTILINE)[0]
    wanted = {
        "CMakeLists.txt": f"VERSION {newest} ",
        "pyproject.toml": f'version = "{newest}"',
        "python/pyproject.toml": f'version = "{newest}"',
        "packaging/conda/recipe.yaml": f"version: {newest}\n",
    }
    for file, words in wanted.items():
        if words not in (ROOT / file).read_text(encoding="utf-8"):
            yield f"{file}: its version is not {newest}, the newest in CHANGELOG.md"


def main() -> None:
    pages = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
    problems = [problem for page in pages for problem in broken_links(page)]
    sources = read_sources()
    problems += unknown_messages(ROOT / "docs/troubleshooting.md", sources)
    problems += unknown_names(ROOT / "docs/reference.md", sources)
    problems += missing_pages()
    problems += stale_versions()
    if problems:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
