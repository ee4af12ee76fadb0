#pragma once

#include <map>
#include <string>
#include <utility>

#include "backend.h"
#include "kernels/cuda/arguments.h"
#include "kernels/cuda/compiler.h"

namespace tandem::detail::cuda {

/// A kernel by its file and its name there.
struct Kernel {
  const char* file;
  const char* name;
};

/// Sizes past CUDA's limits are cut to them, so a kernel that can meet such sizes loops.
struct Grid {
  Index x;
  Index y;
  int threads;
};

/// A GPU, with the kernels that have been loaded for it. Thread-safe.
class Gpu {
 public:
  static Gpu& at(int index);

  /// Such as 90.
  int capability() const { return capability_; }
  int multiprocessors() const { return multiprocessors_; }

  /// Compiles and loads the kernel at its first launch. The GPU must be the thread's current one.
  void launch(Kernel kernel, Format format, Grid grid, void* arguments, Stream stream);

 private:
  explicit Gpu(int index);
  const void* find(Kernel kernel, Format format);

  int capability_;
  int multiprocessors_;
  // CUDA's handles, by file and by kernel. They last as long as the process.
  std::map<std::pair<std::string, Format>, void*> libraries_;
  std::map<std::pair<std::string, Format>, const void*> kernels_;
};

}  // namespace tandem::detail::cuda
