"""public_calls*.cpp make every call that the public headers declare, in each of its overloads."""

import re
import subprocess
from collections import Counter

import pytest
from conftest import BIN, ROOT

NAME = r"(operator(?:\(\)| bool|[^\w\s(]+)|\w+)\("
FORWARD_DECLARATION = re.compile(r"^namespace \S+ \{\n((class|struct) \w+;\n)+\}.*", re.MULTILINE)
DETAIL = re.compile(r"^namespace detail \{$.*?^\}  // namespace detail", re.MULTILINE | re.DOTALL)
NO_CALL = re.compile(
    r"""^\s*(//|using\ |template\ |requires\ |friend\ |static_assert)
    | ^[^(]*(\ =\ |std::function<)           # a variable
    | ~ | \boverride\b | =\ (0|delete|default);  # the compiler and the linker check these
    | \([^)]*detail::                        # only Tandem can call it
    """,
    re.VERBOSE,
)


def declared_calls(header):
    """Counts the overloads of each public function. It relies on clang-format's indentation."""
    calls = Counter()
    namespaces, owner, public, own_use = [], [], True, False
    for line in DETAIL.sub("", FORWARD_DECLARATION.sub("", header)).splitlines():
        own_use = "For Tandem's own use" in line or (own_use and line != "")
        if opened := re.match(r"namespace ([\w:]+) \{", line):
            namespaces.append(opened[1])
        elif line.startswith("}  // namespace"):
            namespaces.pop()
        elif opened := re.match(r"(class|struct) (\w+)[^;]*$", line):
            owner, public = [opened[2]], opened[1] == "struct"
        elif line == "};":
            owner, public = [], True
        elif re.match(r" (public|protected|private):", line):
            public = "public" in line
        elif re.match(r"  \S" if owner else r"\w", line) and not NO_CALL.search(line):
            name = re.search(NAME, line)
            if name and public and not own_use and not line.startswith("TORCH_MODULE"):
                calls["::".join([*namespaces, *owner, name[1]])] += 1
    assert not namespaces and not owner, "the header's layout is not understood"
    return calls


def made_calls(symbols):
    """The same count for demangled symbols. All instances of a template count as one."""
    overloads = set()
    for symbol in symbols:
        plain = symbol = re.sub(r"\[abi:\w+\]", "", symbol)
        while plain != (shorter := re.sub(r"(?<=[\w)])<[^<>]*>", "", plain)):
            plain = shorter
        call = re.match(r"(?:[^(]* )?(tandem::(?:\w+::)*)" + NAME, plain)
        # What lies inside a function, such as a lambda, bears that function's name too.
        if call and not re.search(r"\)( const)?::(\{lambda|operator|\w+$)", plain.split(", ")[0]):
            is_template = not symbol.startswith(call[0])
            overloads.add((call[1] + call[2], plain if is_template else symbol))
    return Counter(name for name, _ in overloads)


def test_the_program_makes_every_public_call():
    archive = BIN.parent / "tests" / "libpublic_calls.a"
    if not archive.exists():
        pytest.skip("built without tandem::vision")
    listing = subprocess.check_output(["nm", "--demangle", archive], text=True)
    made = made_calls(re.findall(r"^[0-9a-f ]+ [UWtT] (.+)", listing, re.MULTILINE))
    headers = [
        path for path in ROOT.glob("*/include/tandem/**/*.h") if path.parent.name != "detail"
    ]
    declared = sum((declared_calls(header.read_text()) for header in headers), Counter())
    assert declared["tandem::Engine::backward"] == 2
    missing = dict(declared - made)
    assert not missing, f"tests/package/public_calls*.cpp must also call {missing}"


def test_a_missing_overload_is_noticed():
    declared = declared_calls("""
namespace other {
class Elsewhere;
}
namespace tandem {
namespace detail {
void hidden();
}  // namespace detail
struct Options {
  std::function<void(int)> callback;
  int limit = largest();
};
class Thing {
 public:
  void turn(int by = 1);
  void turn(const std::vector<int>& by,
            Options options = Options());

 private:
  void click();
};
std::optional<Thing> make();
}  // namespace tandem
""")
    made = made_calls(["tandem::Thing::turn(int)", "tandem::make[abi:cxx11]()"])
    assert declared == {"tandem::Thing::turn": 2, "tandem::make": 1}
    assert declared - made == {"tandem::Thing::turn": 1}
