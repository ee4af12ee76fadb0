#pragma once

// Each probe is like a `main`, with its own name in argv[0]. All ranks call it.

namespace collective_times {
int run(int argc, char** argv);
}

namespace step_parts {
int run(int argc, char** argv);
}
