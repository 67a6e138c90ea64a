"""Build the corpus of the `texts` benchmark: real text from Debian's packages, with no long line twice.

Usage: .peers/bin/python benchmarks/corpus.py FOLDER

It needs `apt-get`, `dpkg-deb` and the network. It leaves `texts.jsonl` in FOLDER, and in `composition.json`
what each package gave. The same package versions always give the same bytes.
"""

import gzip
import json
import random
import re
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import lxml.html

LONG_LINE = 50
"""A line of this many characters is kept only where it first occurs."""
PAGE_CHARACTERS = 4000
"""A dictionary is one file, so it is cut into documents of about a web page's size."""

DICTIONARIES = "gcide wn foldoc freedict-fin-eng freedict-fra-eng freedict-pol-eng"
HELP_LANGUAGES = "en-us cs de el es fr hu it ja ko nl pl pt-br ru tr zh-cn"
MAN_LANGUAGES = "dev de es fr ja pl ru uk"

PACKAGES = {
    **{f"dict-{name}": ("dictionaries", r"\.dict\.dz$") for name in DICTIONARIES.split()},
    **{f"libreoffice-help-{name}": ("manuals", r"/text/.*\.html$") for name in HELP_LANGUAGES.split()},
    **{f"manpages-{name}": ("manuals", r"/share/man/") for name in MAN_LANGUAGES.split()},
    "manpages-zh": ("manuals", r"/share/man/zh_CN/"),
    "debian-handbook": ("manuals", r"\.html$"),
    "linux-doc-6.1": ("manuals", r"/Documentation/.*\.(rst|txt)\.gz$"),
    "perl-doc": ("manuals", r"\.pod$"),
    "postgresql-doc-15": ("manuals", r"\.html$"),
    "python3.11-doc": ("manuals", r"\.rst\.txt$"),
    "golang-1.19-src": ("code", r"\.go$"),
    "libpython3.11-testsuite": ("code", r"\.py$"),
    "rust-src": ("code", r"\.rs$"),
}
"""For each package of Debian 12: its kind of text, and which of its files to take. A manual that comes both
as HTML and as source is taken once."""


def read_files(archive: Path, pattern: str) -> Iterator[tuple[str, str]]:
    """Yield the name and the text of each matching file of a package, less any bytes that are not UTF-8."""
    with (
        subprocess.Popen(["dpkg-deb", "--fsys-tarfile", archive], stdout=subprocess.PIPE) as unpacking,
        tarfile.open(fileobj=unpacking.stdout, mode="r|") as members,
    ):
        for member in members:
            if member.isfile() and re.search(pattern, member.name):
                data = members.extractfile(member).read()
                data = gzip.decompress(data) if member.name.endswith((".gz", ".dz")) else data
                yield member.name, data.decode(errors="ignore")


def text_of_html(page: str) -> str:
    """Return the text of a page's body, with a line for each paragraph and no markup."""
    body = lxml.html.document_fromstring(page.encode(), lxml.html.HTMLParser(encoding="utf-8")).body
    for element in list(body.iter("script", "header", "aside", "footer")):
        element.drop_tree()
    for element in body.iter("p", "div", "li", "td", "dt", "pre", "h1", "h2", "h3", "h4"):
        element.tail = "\n" + (element.tail or "")
    return "".join(f"{line}\n" for line in map(str.strip, body.text_content().split("\n")) if line)


def without_repeats(text: str, seen: set[str]) -> str:
    """Remove the long lines that are in `seen`, and add the others to it."""
    kept = []
    for line in text.splitlines(keepends=True):
        if len(core := line.strip()) >= LONG_LINE:
            if core in seen:
                continue
            seen.add(core)
        kept.append(line)
    return "".join(kept)


def read_documents(archive: Path, pattern: str, seen: set[str]) -> Iterator[str]:
    for name, content in read_files(archive, pattern):
        text = text_of_html(content) if name.endswith(".html") else content
        kept = without_repeats(text, seen)
        if name.endswith(".dict.dz"):
            yield from re.findall(rf"(?s).{{1,{PAGE_CHARACTERS}}}[^\n]*\n?", kept)
        elif kept.strip() and len(kept) > len(text) / 2:  # Otherwise it is mostly a copy of another.
            yield kept


def main(folder: Path) -> None:
    seen: set[str] = set()
    documents: dict[str, None] = {}
    composition, kinds = {}, Counter[str]()
    with tempfile.TemporaryDirectory() as downloads:
        subprocess.run(["apt-get", "download", "-qq", *PACKAGES], cwd=downloads, check=True)
        for package, (kind, pattern) in PACKAGES.items():
            [archive] = Path(downloads).glob(f"{package}_*.deb")
            new = dict.fromkeys(d for d in read_documents(archive, pattern, seen) if d not in documents)
            documents |= new
            size = sum(len(document.encode()) for document in new)
            composition[archive.stem] = {"kind": kind, "documents": len(new), "bytes": size}
            kinds[kind] += size
    # Shuffled, as training data is, so that a document's neighbours do not share its words.
    shuffled = list(documents)
    random.Random(0).shuffle(shuffled)
    folder.mkdir(exist_ok=True)
    (folder / "composition.json").write_text(json.dumps(composition, indent=2))
    with (folder / "texts.partial").open("w", encoding="utf-8") as file:
        file.writelines(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in shuffled)
    (folder / "texts.partial").replace(folder / "texts.jsonl")
    print(f"{len(shuffled):,} documents:", ", ".join(f"{n / 1e6:.0f} MB of {k}" for k, n in kinds.items()))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
