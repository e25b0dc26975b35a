"""Gathers the pages of the site in build/pages, where mkdocs.yml looks for them.

The manual is written to be read in the repository. For the site, this makes the README the front
page, adds the API pages, turns GitHub's notation for mathematics into MathML, and gives a page to
each file outside docs/ that the manual links to.
"""

import os
import re
import shutil
from pathlib import Path

from latex2mathml.converter import convert

import pyfactor as pf

ROOT = Path(__file__).resolve().parents[2]
DOCS, PAGES = ROOT / "docs", ROOT / "build" / "pages"

# A public name goes to the first page whose pattern matches its start.
API = {
    "Null spaces": r".*(_null|Null)",
    "QR and LQ": r"qr_|lq_|QR|LQ|PivotedQR|.*(_orth|Orth)",
    "Singular values": r"svd_|Sector|.*(SVD|Split|_polar|Polar)",
    "Eigenvalues": r"(gen_)?eig|schur_|Schur|Subspace|.*Eigen",
    "Operators and products": r"Operator|Product|Projectors|oblique",
    "Fixed points": r"fixed_point|FixedPoint|match_gauge|GaugeMatch|MatchInfo",
    "Truncation": r"(no)?trunc|Truncation",
    "Derivatives and options": r"pullback|pushforward|options|[dD]iagnostic|.*(Warning|Error)",
    "Other libraries": r"julia|quimb",
    "Other functions": r"",
}
# Code comes after mathematics and before links, so that nothing inside code is rewritten.
MARKUP = re.compile(
    r"^```math\n(?P<block>.*?)^```|\$`(?P<inline>[^`]+)`\$"
    r"|^```.*?^```|`[^`]+`"
    r"|\]\((?!https?:)(?P<link>[^)#]+)",
    re.DOTALL | re.MULTILINE,
)
LANGUAGES = {".py": "python", ".jl": "julia", ".toml": "toml", ".yml": "yaml"}


def page_of(source: Path) -> Path:
    if source == ROOT / "README.md":
        return PAGES / "index.md"
    if source.is_relative_to(DOCS):
        return PAGES / source.relative_to(DOCS)
    # The site leaves out names that begin with a dot.
    name = source.relative_to(ROOT).as_posix().lstrip(".").removesuffix(".md")
    return PAGES / "source" / f"{name}.md"


def mathml(latex: str, display: str) -> str:
    markup = convert(" ".join(latex.split()), display=display)
    # Markdown would take these for its own.
    markup = re.sub(r"[*_\[\]|\\]", lambda match: f"&#{ord(match[0])};", markup)
    return f"<span>{markup}</span>" if display == "inline" else f'<div class="math">{markup}</div>'


def markdown_of(source: Path) -> str:
    name = source.relative_to(ROOT)
    if source.is_dir():
        shown = sorted(path.name for path in source.iterdir() if path.suffix in LANGUAGES)
        return f"# `{name}/`\n\n" + "".join(f"- [`{file}`]({name.name}/{file})\n" for file in shown)
    text = source.read_text(encoding="utf-8")
    if source.suffix == ".md":
        return text
    return f"# `{name}`\n\n```{LANGUAGES.get(source.suffix, 'text')}\n{text}```\n"


def gather(source: Path, gathered: set[Path]) -> None:
    """Write the page of `source`, and those of all that it links to."""
    if source in gathered:
        return
    gathered.add(source)
    page = page_of(source)
    page.parent.mkdir(parents=True, exist_ok=True)
    if source.is_relative_to(DOCS / "images"):
        shutil.copy(source, page)
        return

    def rewritten(match: re.Match[str]) -> str:
        if match.lastgroup in ("block", "inline"):
            return mathml(match[match.lastgroup], match.lastgroup)
        if match.lastgroup is None:
            # In a table, GitHub needs a bar escaped even inside code. The site does not.
            return match[0] if "\n" in match[0] else match[0].replace(r"\|", "|")
        target = (source.parent / match["link"]).resolve()
        if not target.exists():
            raise SystemExit(f"{source.relative_to(ROOT)} links to {match['link']}: no such file")
        gather(target, gathered)
        return f"]({os.path.relpath(page_of(target), page.parent)}"

    text = markdown_of(source)
    is_code = source.is_file() and source.suffix != ".md"
    page.write_text(text if is_code else MARKUP.sub(rewritten, text), encoding="utf-8")


def write_api_pages() -> None:
    (PAGES / "api").mkdir()
    # Functions come before the classes of their results.
    remaining = sorted(pf.__all__, key=lambda name: (name[0].isupper(), name))
    for title, pattern in API.items():
        names = [name for name in remaining if re.match(pattern, name)]
        remaining = [name for name in remaining if name not in names]
        entries = "".join(f"::: pyfactor.{name}\n\n" for name in names)
        page = PAGES / "api" / f"{title.lower().replace(' ', '-')}.md"
        introduction = "The [reference](../reference.md) has the conventions and the `options`."
        page.write_text(f"# {title}\n\n{introduction}\n\n{entries}", encoding="utf-8")


if __name__ == "__main__":
    shutil.rmtree(PAGES, ignore_errors=True)
    done: set[Path] = set()
    for path in [ROOT / "README.md", *DOCS.glob("*.md")]:
        gather(path, done)
    write_api_pages()
    shutil.copy(DOCS / "site" / "style.css", PAGES)
