"""usage: extract.py OUTPUT. Writes the C++ blocks of the README and docs/ as one source file."""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BLOCK = re.compile(r"^( *)```(?:cpp|c\+\+)\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
INCLUDE = re.compile(r"^ *#include .*", re.MULTILINE)
# A block that defines a function or a module's holder cannot stand inside a function.
DEFINITION = re.compile(r"^(template |TORCH_MODULE|[\w:<>&*]+ \w+\(.*\) \{$)", re.MULTILINE)
# test_readme_trainer.py builds this one, as a project of its own.
WHOLE_PROGRAM = (ROOT / "examples" / "minimal" / "main.cpp").read_text(encoding="utf-8")


def source(pages: list[Path]) -> str:
    includes = ['#include "docs/surroundings.h"']
    parts: list[str] = []
    for page in pages:
        text = page.read_text(encoding="utf-8")
        for block in BLOCK.finditer(text):
            if block[2] == WHOLE_PROGRAM:
                continue
            includes += INCLUDE.findall(block[2])
            line = text.count("\n", 0, block.start(2)) + 1
            code = f'#line {line} "{page.relative_to(ROOT)}"\n{INCLUDE.sub("", block[2])}'
            if not DEFINITION.search(code):
                code = f"int statements() {{\n{code}return 0;\n}}"
            parts.append(f"namespace example{len(parts)} {{\n{code}\n}}")
    if not parts:
        sys.exit("extract.py: the manual has no ```cpp blocks; change BLOCK to the mark it uses")
    return "\n".join([*includes, *parts, ""])


def main() -> None:
    output = Path(sys.argv[1])
    text = source([ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))])
    if not output.exists() or output.read_text(encoding="utf-8") != text:
        output.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
