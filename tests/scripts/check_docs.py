"""Checks that the manual's links resolve, and that what it puts in backticks exists in the tree.

A path must be a file or a folder, or the end of one. Any other span is cut into flags and
identifiers, and each must occur in the code. Comments, tests and docs do not count as code, so a
name that survives only there is reported. The two halves of `Class::member` must share a file.
Overloads and arguments are not checked.
"""

import os
import re
import sys
from fnmatch import fnmatchcase
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FOREIGN_NAMES = Path(__file__).with_name("docs_foreign_names.txt")

WORD = re.compile(r"(?<![\w-])--?[A-Za-z][\w-]*|(?<!\w)(?:unisono-[a-z]+|[A-Za-z_]\w*)")
PATH = re.compile(r"[\w.][\w.-]*(/[\w.-]*)+|[\w.-]+\.(cc?|cuh?|h|hpp|in|md|pml|py|sh|txt|yml)")
C_COMMENT = re.compile(r"(?:^|\s)//.*")
SCRIPT_COMMENT = re.compile(r"(?:^|\s)# .*")


def tree():
    """The source files. This does not ask git, since a release's archive has no repository."""
    for folder, folders, files in os.walk(ROOT):
        folders[:] = [
            name
            for name in folders
            if name in (".ci", ".github") or not name.startswith((".", "__", "build"))
        ]
        yield from (Path(folder, name).relative_to(ROOT) for name in files)


def words_of(files):
    """The set of each file's words."""
    for file in files:
        is_c = file.suffix in (".c", ".cc", ".cu", ".cuh", ".h", ".hpp")
        text = (ROOT / file).read_text(errors="replace")
        text = (C_COMMENT if is_c else SCRIPT_COMMENT).sub("", text)
        yield {*WORD.findall(text), *re.findall(r"\w+", text)}


def prose(page):
    """The page without its fenced code, and with its line numbers intact."""
    return re.sub(
        r"^ *```.*?^ *```",
        lambda block: "\n" * block[0].count("\n"),
        page.read_text(),
        flags=re.DOTALL | re.MULTILINE,
    )


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def unknown_names(span, words, paths):
    for part in span.split():
        part = part.strip("<>[]")
        if PATH.fullmatch(part):
            if f"/{part.rstrip('/')}/" not in paths:
                yield part
            continue
        without_cmake_flag = re.sub(r"^-D(?=[A-Z])", "", part)
        for name in re.findall(rf"[A-Z]\w*::\w+|{WORD.pattern}", without_cmake_flag):
            if not any(in_file.issuperset(name.split("::")) for in_file in words):
                yield name


def main():
    files = [file for file in tree() if (ROOT / file).is_file()]
    paths = "\n".join(f"/{file}/" for file in files)
    code = [file for file in files if file.suffix not in (".md", ".svg")]
    tests = [file for file in code if file.parts[0] == "tests" and file.name != FOREIGN_NAMES.name]
    product_words = [*words_of(file for file in code if file.parts[0] != "tests")]
    all_words = [*product_words, *words_of(tests)]
    foreign = re.sub(r"#.*", "", FOREIGN_NAMES.read_text()).split()

    problems = []
    for page in [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]:
        # Only the contributors' page speaks of the tests' own names.
        words = all_words if page.name == "CONTRIBUTING.md" else product_words
        text = prose(page)
        found = [
            (link.start(), f"the link {link[1]} leads nowhere")
            for link in re.finditer(r"\]\((?!https:)([^)]+)\)", text)
            if not resolves(page, link[1])
        ]
        # A changelog also names what has gone.
        if page.name != "CHANGELOG.md":
            found += [
                (span.start(), f"{name} is not in the tree, nor in {FOREIGN_NAMES.name}")
                for span in re.finditer(r"`([^`]+)`", text)
                for name in unknown_names(span[1], words, paths)
                if not any(fnmatchcase(name, pattern) for pattern in foreign)
            ]
        for offset, problem in sorted(found):
            line = text.count("\n", 0, offset) + 1
            problems.append(f"{page.relative_to(ROOT)}:{line}: {problem}")
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
