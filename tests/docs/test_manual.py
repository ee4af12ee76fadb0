"""The manual against the programs and the tree: flags, defaults, predictions and links."""

import os
import re
import sys
from functools import cache

import predictions
import pytest
from conftest import BIN, ROOT, run_alone, run_job

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FLAG = r"--[a-z][a-z0-9-]*"
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
TRAINERS = ("tandem-lm", "tandem-images")
SOURCE_FOLDERS = ("benchmarks", "cmake", "collectives", "examples", "launch", "runtime", "tests")
# Of Slurm and Open MPI, which the manual also names outside their commands.
FOREIGN_FLAGS = {
    "--bind-to",
    "--cpus-per-task",
    "--gpu-bind",
    "--gpus-per-node",
    "--gpus-per-task",
    "--ntasks",
    "--ntasks-per-gpu",
    "--signal",
}


def read(path):
    return path.read_text(encoding="utf-8")


def prose(page):
    return CODE_BLOCK.sub("", read(page))


@cache
def documented():
    """The default of each flag, by the section of flags.md. A trainer's own rows come last."""
    tables = {}
    for section in re.split(r"^## ", prose(ROOT / "docs" / "flags.md"), flags=re.MULTILINE)[1:]:
        heading, _, body = section.replace("`", "").partition("\n")
        tables[heading] = dict(re.findall(rf"^\| ({FLAG}) \| *(.*?) *\|", body, re.MULTILINE))
    common = tables.pop("Every trainer")
    return tables | {trainer: common | tables[trainer] for trainer in TRAINERS}


@cache
def help_of(program):
    name, *command = program.split()
    if name in TRAINERS:
        if name == "tandem-images" and not (BIN / name).exists():
            pytest.skip("built without tandem::vision")
        outcome = run_job(1, name, "--help")
    elif name == "launch/tokenize":
        # The script itself would install packages, and import transformers.
        code = "from tokenizing.flags import parse_flags; parse_flags(None)"
        environment = os.environ | {"PYTHONPATH": str(ROOT / "launch")}
        outcome = run_alone(sys.executable, "-c", code, "--help", env=environment)
    else:
        outcome = run_alone(BIN / name if name == "tandem" else ROOT / name, *command, "--help")
    assert outcome.status == 0, outcome.err
    return outcome.out


def flags_in(help_text):
    """Each flag's default, or None where the help states none."""
    defaults = {}
    entries = re.split(rf"^ {{2,10}}(?:-\w, *)?({FLAG})", help_text, flags=re.MULTILINE)
    for flag, entry in zip(entries[1::2], entries[2::2], strict=True):
        text = " ".join(entry.split("\n\n")[0].split())
        # CLI11 writes TYPE=VALUE up to version 2.1, and TYPE [VALUE] since. KEY=NAME is a type.
        stated = re.match(r"\S+?(?:=(?![A-Z]+ )(\S+)| \[(\S+)\])", text)
        stated = stated or re.search(r"\(default: (.*?)\)", text)
        defaults[flag] = stated[stated.lastindex] if stated else None
    defaults.pop("--help", None)
    return defaults


def agree(default, stated):
    """Either may go on after a comma where the other ends."""
    return all(a == b for a, b in zip(default.split(", "), stated.split(", "), strict=False))


@pytest.mark.parametrize("program", documented())
def test_a_table_has_the_flags_and_defaults_of_the_help(program):
    table, stated = documented()[program], flags_in(help_of(program))
    assert sorted(table) == sorted(stated)
    wrong = {
        flag: (table[flag], default)
        for flag, default in stated.items()
        if default is not None and not agree(table[flag], default)
    }
    assert wrong == {}


@pytest.mark.parametrize(
    "help_text",
    [
        "Options:\n  -h,--help   Print\n  --steps N=200   The end\n  --lr X\n"
        "                Peak (default: 1, or less)\n  -o,--out TEXT   A folder\n",
        "OPTIONS:\n  -h,     --help   Print\n          --steps N [200]   The end\n"
        "          --lr X   Peak (default: 1,\n                 or less)\n"
        "  -o,     --out TEXT   A folder, as\n                       --other has\n",
    ],
)
def test_defaults_are_read_from_the_help_of_old_and_new_cli11(help_text):
    assert flags_in(help_text) == {"--steps": "200", "--lr": "1, or less", "--out": None}


def commands_below(command):
    parts = re.split(r"^subcommands:\n", help_of(command), flags=re.MULTILINE | re.IGNORECASE)
    for name in re.findall(r"^  (\w+)", "".join(parts[1:]), re.MULTILINE):
        yield f"{command} {name}"
        yield from commands_below(f"{command} {name}")


def test_every_command_of_the_tool_that_has_flags_has_a_table():
    with_flags = {command for command in commands_below("tandem") if flags_in(help_of(command))}
    assert with_flags == {program for program in documented() if program.startswith("tandem ")}


@cache
def known_flags():
    """By program. The benchmarks' are read from their sources, which are slow to import."""
    known = {program: set(table) for program, table in documented().items()}
    only_for_folders = {"--show", "--shard-tokens"}
    known["launch/train"] = known["tandem-lm"] | {"--hostfile"}
    known["launch/train"] |= known["launch/tokenize"] - only_for_folders
    known["launch/download"] = set()
    known["minimal"] = (known["tandem-lm"] & known["tandem-images"]) | {"--data"}
    known["tandem checkpoint inspect"] = known["tandem checkpoint verify"] = set()
    for script in (ROOT / "benchmarks").glob("*.py"):
        source = read(script)
        for owner in ("text_run", "Cluster"):  # the first calls the second
            if f"{owner}.add_arguments" in source:
                source += read(script.with_name(f"{owner.lower()}.py"))
        flags = set(re.findall(rf'"({FLAG})"', source))
        known[f"benchmarks/{script.name}"] = known[f"benchmarks/{script.stem}"] = flags
    return known


def commands_in(page):
    """From its shell blocks and its inline code."""
    lines = re.findall(r"`([^`]+)`", prose(page))
    for language, code in CODE_BLOCK.findall(read(page)):
        if language in ("sh", "text"):
            lines += re.sub(r" #.*", "", code.replace("\\\n", " ")).splitlines()
    return [command.strip() for line in lines for command in line.split("&&")]


def unknown_flags(command):
    """Those that its program lacks, or for flags without a program, that all lack."""
    known = known_flags()
    if command.startswith(("--", "flags=(")):
        allowed = FOREIGN_FLAGS.union(*known.values())
    elif program := re.search(rf"(?:^|[ /])({'|'.join(map(re.escape, known))})(?= )", command):
        allowed, command = known[program[1]], command[program.end() :]
    else:
        return set()
    return set(re.findall(FLAG, command)) - allowed - {"--help"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_uses_only_flags_that_exist(page):
    assert [command for command in commands_in(page) if unknown_flags(command)] == []


def test_a_flag_of_another_program_or_of_none_is_noticed():
    assert unknown_flags("mpirun --host a build/bin/tandem doctor --out b --lr 1") == {"--lr"}
    assert unknown_flags("--lr 1 --no-such-flag") == {"--no-such-flag"}


@pytest.mark.parametrize("page", predictions.TABLES, ids=lambda page: page.name)
def test_the_predictions_are_those_of_this_planner(page):
    assert read(page) == predictions.refreshed(page), "run tests/docs/predictions.py"


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def resolves(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchors(target).count(anchor) == 1)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_a_pages_links_resolve(page):
    links = re.findall(r"\]\((?!https?:)([^)]*)\)", prose(page))
    assert [link for link in links if not resolves(link, page)] == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", read(ROOT / "README.md"), re.MULTILINE)
    assert sorted(listed) == sorted(page.name for page in PAGES[1:])


def test_the_pages_that_the_sources_name_exist():
    files = [file for folder in SOURCE_FOLDERS for file in (ROOT / folder).rglob("*")]
    named = [
        (file, link)
        for file in files
        if file.is_file() and "__pycache__" not in file.parts
        for link in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", file.read_text("latin-1"))
    ]
    assert named
    assert [(file, link) for file, link in named if not resolves(link, ROOT / "README.md")] == []
