"""Puts the C++ examples of Markdown pages into one source file, whose errors point at the pages' lines.

Usage: doc_examples.py OUTPUT PAGE...

An example that starts with `#include`, `class`, `struct` or `int main` is at namespace scope, where the page's later
examples see it. Any other is the body of a function. tests/docs/surroundings.h declares what they may all use.
"""

import json
import re
import sys
from pathlib import Path

EXAMPLE = re.compile(r"^ *```(?:cpp|c\+\+)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
INCLUDE = re.compile(r"^ *#include .*", re.MULTILINE)
DECLARATIONS = re.compile(r"\s*(#include|class|struct|int main)\b")


def wrap(example: re.Match[str], page: Path) -> str:
    line = example.string.count("\n", 0, example.start(1)) + 1
    code = f"#line {line} {json.dumps(str(page), ensure_ascii=False)}\n{INCLUDE.sub('', example[1])}"
    if not DECLARATIONS.match(example[1]):
        return f"void line_{line}() {{\n{code}}}\n"
    return code.replace("int main(", f"int main_at_line_{line}(")


def translate(pages: list[Path]) -> str:
    includes = {'#include "surroundings.h"'}
    namespaces = []
    for number, page in enumerate(pages):
        examples = list(EXAMPLE.finditer(page.read_text(encoding="utf-8")))
        includes |= {line.strip() for example in examples for line in INCLUDE.findall(example[1])}
        if examples:
            namespaces.append(f"namespace page_{number} {{\n{''.join(wrap(each, page) for each in examples)}}}")
    if not namespaces:
        sys.exit(f"error: none of the {len(pages)} pages has a C++ example")
    return "\n".join([*sorted(includes), *namespaces, ""])


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(translate([Path(name) for name in sys.argv[2:]]), encoding="utf-8")
