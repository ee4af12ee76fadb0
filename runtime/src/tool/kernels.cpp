// `tandem kernels`.
#include <ATen/ATen.h>

#include <chrono>
#include <cmath>
#include <functional>
#include <future>
#include <iomanip>
#include <iostream>

#include "backend.h"
#include "device/device.h"
#include "doctor/checks.h"
#include "failure.h"
#include "io/text.h"
#include "kernels/choice.h"
#include "kernels/cuda/gpu.h"
#include "kernels/trials.h"
#include "tandem/tool.h"

namespace tandem::tool {
namespace {

namespace cuda = detail::cuda;
namespace kernels = detail::kernels;
using detail::concat;

std::string row(const std::string& first, const std::string& second, const std::string& name) {
  return concat(std::left, std::setw(9), first, std::setw(10), second, std::setw(23), name);
}

// As --dtype spells them, in the order of cuda::Format.
constexpr const char* kDtypeNames[] = {"fp32", "bf16", "fp16"};

std::string usage_table(const std::string& architecture) {
  std::string lines;
  for (const auto& program : cuda::all_programs(architecture)) {
    for (const auto& [kernel, registers, spilled] : cuda::measure_usage(program)) {
      lines += concat(row(architecture, kDtypeNames[static_cast<int>(program.format)], kernel),
                      std::setw(9), registers, std::setw(15), spilled, "\n");
    }
  }
  return lines;
}

std::vector<at::ScalarType> dtypes_of(c10::Device device) {
  if (cuda::Gpu::at(detail::gpu_index(device)).capability() < 80) return {at::kFloat, at::kHalf};
  return {at::kFloat, at::kBFloat16, at::kHalf};
}

/// In GB/s, where `work` moves `bytes`.
double rate_of(c10::Device device, double bytes, const std::function<void()>& work) {
  constexpr int kRuns = 20;
  const auto when_idle = [&] {
    at::zeros({}, device).item<float>();
    return std::chrono::steady_clock::now();
  };
  work();
  const auto start = when_idle();
  for (int run = 0; run < kRuns; ++run) work();
  return kRuns * bytes / std::chrono::duration<double>(when_idle() - start).count() / 1e9;
}

/// Three columns: the rates of our kernel, of libtorch's operations, and of a copy of as many
/// bytes.
std::string rates_of(const kernels::Operation& operation, c10::Device device, at::ScalarType dtype,
                     std::int64_t tokens) {
  // The head makes the logits of a quarter of 8,192 tokens at a time.
  const auto rows = operation.typical_width > 1 << 16 ? (tokens + 3) / 4 : tokens;
  const auto tensor_bytes = rows * operation.typical_width * c10::elementSize(dtype);
  const std::int64_t bytes =
      std::llround(operation.tensors_moved * static_cast<double>(tensor_bytes));
  const auto rate = [&](const std::function<void()>& work) {
    return concat(std::setw(10),
                  detail::format_fixed(rate_of(device, static_cast<double>(bytes), work), 1));
  };
  const auto of_table = [&](const kernels::Table& table) {
    return rate([&, trial = operation.trial({rows, operation.typical_width}, device, dtype)] {
      trial(table);
    });
  };
  const auto rates = of_table(kernels::cuda_table()) + of_table(kernels::libtorch_table());
  return rates + rate([halves = at::empty({2, bytes / 2}, at::dtype(at::kByte).device(device))] {
           halves[0].copy_(halves[1]);
         });
}

}  // namespace

void compile_kernels(const std::vector<std::string>& architectures) {
  std::vector<std::future<std::string>> tables;
  tables.reserve(architectures.size());
  for (const auto& each : architectures)
    tables.push_back(std::async(std::launch::async, usage_table, each));
  std::cout << row("GPU", "dtype", "kernel") << "registers  spilled bytes\n";
  for (auto& table : tables) std::cout << table.get() << std::flush;
}

int check_and_time_kernels(std::int64_t tokens) {
  if (const auto gpus = detail::find_gpus(); gpus.count == 0) {
    throw Error("[kernels] there is no GPU to run them on: ", gpus.problem,
                ". With --compile sm_90 they are only compiled");
  }
  const auto device = detail::gpu_device(0);
  int failures = 0;
  std::cout << row("check", "dtype", "operation") << "      GB/s  libtorch      copy\n";
  for (const auto dtype : dtypes_of(device)) {
    const char* dtype_name = kDtypeNames[dtype == at::kFloat ? 0 : dtype == at::kBFloat16 ? 1 : 2];
    for (const auto& operation : kernels::operations()) {
      if (!operation.takes(device, dtype)) continue;
      try {
        operation.check(device, dtype);
      } catch (const std::exception&) {
        ++failures;
        std::cout << row("FAILED", dtype_name, operation.name)
                  << detail::cause_of(std::current_exception()) << '\n';
        continue;
      }
      const auto rates = rates_of(operation, device, dtype, tokens);
      std::cout << row("ok", dtype_name, operation.name) << rates << '\n' << std::flush;
    }
    detail::doctor::check_attention(device, dtype);
  }
  const auto faults = kernels::faults();
  for (const auto& [name, cause] : faults) std::cout << row("FAILED", "", name) << cause << '\n';
  if (faults.empty()) std::cout << row("ok", "all", "attention") << '\n';
  return failures > 0 || !faults.empty() ? 1 : 0;
}

}  // namespace tandem::tool
