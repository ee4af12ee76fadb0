"""What launch/tokenize and launch/download run, and what launch/train does before a job.

Packages beyond the standard library are imported where they are used: they take seconds to load,
and a job on bytes or on ready tokens runs without them.
"""

import sys
from collections.abc import Callable


class BadInputError(Exception):
    """Something that the user can fix. The message says where and what."""


def note(text: str) -> None:
    print(f"tokenize: {text}", file=sys.stderr)


def run(program: str, main: Callable[[], None]) -> None:
    try:
        main()
    except (BadInputError, OSError) as failure:
        sys.exit(f"{program}: {failure}")
    except KeyboardInterrupt:
        sys.exit(130)
