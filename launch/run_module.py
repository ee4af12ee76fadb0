"""As `python -m`, but the working folder's files cannot shadow a library. 3.10 has no `-P`."""

import runpy
import sys

runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
