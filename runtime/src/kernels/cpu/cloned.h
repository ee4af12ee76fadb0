#pragma once

// The build defines this where the compiler can make copies of a function for newer processors.
// What such a copy calls must be inlined into it.
#ifdef TANDEM_CLONES
#define TANDEM_CLONED [[gnu::target_clones("avx512f", "avx2", "default"), gnu::flatten]]
#else
#define TANDEM_CLONED
#endif
