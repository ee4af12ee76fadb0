#pragma once

#include <ATen/Context.h>

#include <vector>

namespace tandem::detail {

/// While it lives, the process's fp32 products, convolutions and RNNs use all 24 bits. TF32, which
/// is cuDNN's default, keeps 11 and is used or not by shape and alignment, so two right results
/// could differ by 5e-4. `at::NoTF32Guard` covers only cuBLAS, and not autograd's threads.
class StrictFp32 {
 public:
  StrictFp32() {
    for (const auto backend : {at::Float32Backend::CUDA, at::Float32Backend::MKLDNN}) {
      for (const auto op : {at::Float32Op::MATMUL, at::Float32Op::CONV, at::Float32Op::RNN})
        saved_.push_back({backend, op, at::globalContext().float32Precision(backend, op)});
    }
    if (for_products_ != at::Float32MatmulPrecision::HIGHEST)
      at::globalContext().setFloat32MatmulPrecision("highest");
    for (const auto& [backend, op, precision] : saved_) {
      if (precision != at::Float32Precision::NONE) set({backend, op, at::Float32Precision::IEEE});
    }
  }
  ~StrictFp32() {
    if (for_products_ != at::Float32MatmulPrecision::HIGHEST) {
      at::globalContext().setFloat32MatmulPrecision(
          for_products_ == at::Float32MatmulPrecision::HIGH ? "high" : "medium");
    }
    for (const auto& setting : saved_) set(setting);
  }
  StrictFp32(const StrictFp32&) = delete;
  StrictFp32& operator=(const StrictFp32&) = delete;

 private:
  struct Setting {
    at::Float32Backend backend;
    at::Float32Op op;
    at::Float32Precision precision;
  };

  // Writing an equal value would turn an inherited setting into an explicit one.
  static void set(const Setting& setting) {
    auto& context = at::globalContext();
    if (context.float32Precision(setting.backend, setting.op) != setting.precision)
      context.setFloat32Precision(setting.backend, setting.op, setting.precision);
  }
  // Products have an older switch too, and libtorch throws where it finds that the two disagree.
  static at::Float32MatmulPrecision older_switch() {
    try {
      return at::globalContext().float32MatmulPrecision();
    } catch (const c10::Error&) {
      return at::Float32MatmulPrecision::HIGHEST;  // the program has used only the newer one
    }
  }

  at::Float32MatmulPrecision for_products_ = older_switch();
  std::vector<Setting> saved_;
};

}  // namespace tandem::detail
