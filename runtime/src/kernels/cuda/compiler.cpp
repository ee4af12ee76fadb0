#include "kernels/cuda/compiler.h"

#include <nvrtc.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <string_view>

#include "io/text.h"
#include "tandem/error.h"

namespace tandem::detail::cuda {
namespace {

struct File {
  std::string_view name;
  std::string_view text;
};

// The build writes this list.
constexpr File kFiles[] = {
#include "kernel_sources.inc"
};

std::string text_of(const std::string& name) {
  const auto* file = std::ranges::find(kFiles, name, &File::name);
  if (file == std::end(kFiles)) throw Error("[kernels] there is no source named ", name);
  return concat("#line 1 \"", name, "\"\n", file->text);
}

std::string source_of(const Program& program) {
  return concat(text_of("arguments.h"), "using namespace tandem::detail::cuda;\n",
                text_of("prelude.cu"), text_of(program.file + ".cu"));
}

std::vector<std::string> options_of(const Program& program) {
  return {"--std=c++17", "--gpu-architecture=" + program.architecture,
          concat("-DTANDEM_FORMAT=", name_of(program.format))};
}

void check_nvrtc(nvrtcResult result, const char* call) {
  if (result != NVRTC_SUCCESS)
    throw Error("[NVRTC] ", call, " failed: ", nvrtcGetErrorString(result));
}

/// As in CUDART_VERSION.
int version() {
  int major = 0;
  int minor = 0;
  check_nvrtc(nvrtcVersion(&major, &minor), "nvrtcVersion");
  return (1000 * major) + (10 * minor);
}

/// Such as 90, for "sm_90" or "sm_90a".
int known_capability(const std::string& architecture) {
  int count = 0;
  check_nvrtc(nvrtcGetNumSupportedArchs(&count), "nvrtcGetNumSupportedArchs");
  std::vector<int> known(count);
  check_nvrtc(nvrtcGetSupportedArchs(known.data()), "nvrtcGetSupportedArchs");
  const int capability = std::stoi(architecture.substr(architecture.find('_') + 1));
  if (std::ranges::count(known, capability) > 0) return capability;
  std::string names;
  for (const int each : known) names += concat(" sm_", each);
  throw Error("[NVRTC] this libtorch's compiler does not know ", architecture, "; it knows", names);
}

std::optional<int> number_before(std::string_view words, std::string_view line) {
  const auto end = line.find(words);
  if (end == std::string_view::npos) return std::nullopt;
  line = line.substr(0, end);
  return to_number<int>(line.substr(line.rfind(' ') + 1));
}

struct Output {
  std::string cubin;
  std::string log;
};

Output run_compiler(const Program& program, const std::vector<std::string>& options) {
  if (known_capability(program.architecture) < 80 && program.format == Format::kBf16)
    throw Error("[NVRTC] bf16 needs sm_80 or later, and this is ", program.architecture);
  nvrtcProgram handle = nullptr;
  check_nvrtc(
      nvrtcCreateProgram(&handle, source_of(program).c_str(), "kernels.cu", 0, nullptr, nullptr),
      "nvrtcCreateProgram");
  const std::unique_ptr<nvrtcProgram, decltype(&nvrtcDestroyProgram)> owner(&handle,
                                                                            nvrtcDestroyProgram);
  const auto fetch = [&](auto get_size, auto get) {
    std::size_t size = 0;
    check_nvrtc(get_size(handle, &size), "asking for a result's size");
    std::string bytes(size, '\0');
    if (size > 0) check_nvrtc(get(handle, bytes.data()), "fetching a result");
    return bytes;
  };
  std::vector<const char*> words(options.size());
  std::ranges::transform(options, words.begin(), &std::string::c_str);
  const auto result = nvrtcCompileProgram(handle, static_cast<int>(words.size()), words.data());
  auto log = fetch(nvrtcGetProgramLogSize, nvrtcGetProgramLog);
  log.erase(log.find_last_not_of(std::string_view("\n\0", 2)) + 1);
  Output output{result == NVRTC_SUCCESS ? fetch(nvrtcGetCUBINSize, nvrtcGetCUBIN) : "", log};
  if (output.cubin.empty()) {
    throw Error("[NVRTC] ", program.file, ".cu does not compile in ", name_of(program.format),
                " for ", program.architecture, ": ", nvrtcGetErrorString(result), ". ", log);
  }
  return output;
}

bool exists_for(const std::string& file, Format format, int capability) {
  if (file == "sort") return format == Format::kFp32;
  if (format == Format::kBf16) return capability >= (file == "fp8" ? kLeastFp8Capability : 80);
  return file != "fp8" && file != "rounding" && (file != "update" || format == Format::kFp32);
}

}  // namespace

std::vector<Program> all_programs(const std::string& architecture) {
  const int capability = known_capability(architecture);
  std::vector<Program> programs;
  for (const auto& [name, text] : kFiles) {
    if (!name.ends_with(".cu") || name == "prelude.cu") continue;
    const std::string file(name.substr(0, name.find('.')));
    for (const auto format : {Format::kFp32, Format::kBf16, Format::kFp16}) {
      if (exists_for(file, format, capability)) programs.push_back({file, format, architecture});
    }
  }
  return programs;
}

std::string identity_of(const Program& program) {
  std::string identity = concat("NVRTC ", version(), "\n");
  for (const auto& option : options_of(program)) identity += option + "\n";
  return identity + source_of(program);
}

std::string compile(const Program& program) {
  return run_compiler(program, options_of(program)).cubin;
}

std::vector<KernelUsage> measure_usage(const Program& program) {
  auto options = options_of(program);
  options.emplace_back("--ptxas-options=-v");
  // What the driver has cached comes without the assembler's report.
  if (version() >= 12090) options.emplace_back("--no-cache");
  const auto log = run_compiler(program, options).log;
  // Each kernel has three lines: its symbol, its spills and its registers.
  constexpr std::string_view kStart = "properties for tandem_";
  const auto lines = split_text(log, '\n');
  std::vector<KernelUsage> kernels;
  for (std::size_t i = 0; i + 2 < lines.size(); ++i) {
    const auto start = lines[i].find(kStart);
    const auto spilled = number_before(" bytes spill stores", lines[i + 1]);
    const auto registers = number_before(" registers", lines[i + 2]);
    if (start == std::string_view::npos || !spilled || !registers) continue;
    const auto symbol = lines[i].substr(start + kStart.size());
    kernels.push_back({std::string(symbol.substr(0, symbol.rfind('_'))), *registers, *spilled});
  }
  if (kernels.empty())
    throw Error("[NVRTC] its report on ", program.file, ".cu names no kernel: ", log);
  std::ranges::sort(kernels, {}, &KernelUsage::kernel);
  return kernels;
}

}  // namespace tandem::detail::cuda
