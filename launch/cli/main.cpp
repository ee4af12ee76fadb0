// The `tandem` tool's arguments. Its commands are those of tandem/tool.h.
#include <CLI/CLI.hpp>
#include <chrono>
#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "plan.h"
#include "tandem/log.h"
#include "tandem/tool.h"
#include "tandem/train/flag_parser.h"

namespace tandem::cli {
namespace {

// A command's callback owns the values of its flags, and leaves its exit status in `status`.

void add_checkpoint_command(CLI::App& app, int& status) {
  auto* checkpoint = app.add_subcommand("checkpoint", "Read checkpoints")->require_subcommand(1);
  const auto path = std::make_shared<std::string>();
  const auto add = [&](const char* name, const char* help) {
    auto* command = checkpoint->add_subcommand(name, help);
    command->add_option("DIR", *path, "A checkpoint, a folder of them, or a trainer's --out folder")
        ->required();
    return command;
  };
  add("inspect", "Show the run's health, and what the newest one holds")->callback([path] {
    tool::inspect_checkpoint(*path);
  });
  add("verify", "Read each one, and fail if any is damaged")->callback([path, &status] {
    status = tool::verify_checkpoints(*path);
  });

  const auto request = std::make_shared<tool::ExportRequest>();
  auto* to_export = add("export", "Write the weights of the newest whole one as Hugging Face does");
  to_export->add_option("TO,--out", request->folder,
                        "The folder to write (default: export-step-N)");
  to_export->add_option("--dtype", request->dtype, "Of the weights (default: fp32)")
      ->check(CLI::IsMember({"fp32", "bf16", "fp16"}));
  to_export->add_option("--experts", request->experts, "Their layout (default: separate)")
      ->check(CLI::IsMember({"separate", "stacked"}));
  to_export->add_option("--engine", request->engine, "Which model, if it holds several");
  to_export->add_option(
      "--base", request->base,
      "The folder or file of the frozen weights, if it is no longer where the run read it");
  to_export->add_flag("--best", request->best,
                      "Export the run's best checkpoint (see --keep-best) in place of the newest");
  to_export->callback([path, request] { tool::export_checkpoint(*path, *request); });
}

void add_report_command(CLI::App& app) {
  auto* report = app.add_subcommand("report", "Draw a run as one HTML page");
  const auto folder = std::make_shared<std::string>();
  const auto page = std::make_shared<std::string>();
  report->add_option("DIR", *folder, "A trainer's --out folder")->required();
  report->add_option("-o,--out", *page, "The file to write (default: DIR/report.html)");
  report->callback([folder, page] { tool::write_report(*folder, *page); });
}

/// Such as sm_80, sm_100 or sm_90a.
bool is_architecture(std::string_view name) {
  if (name.ends_with('a') || name.ends_with('f')) name.remove_suffix(1);
  return name.starts_with("sm_") && (name.size() == 5 || name.size() == 6) &&
         name.find_first_not_of("0123456789", 3) == std::string_view::npos;
}

void add_kernels_command(CLI::App& app, int& status) {
  auto* kernels =
      app.add_subcommand("kernels", "Check and time the CUDA kernels on this host's first GPU");
  const auto architectures = std::make_shared<std::vector<std::string>>();
  const auto check_name = [](const std::string& name) {
    return is_architecture(name)
               ? std::string()
               : "'" + name + "' names no kind of GPU; write names such as sm_80,sm_90";
  };
  auto* compile =
      kernels
          ->add_option(
              "--compile", *architectures,
              "Only compile them for these GPUs, and show registers and spills; needs no GPU")
          ->delimiter(',')
          ->type_name("sm_80,sm_90,...")
          ->check(check_name);
  const auto tokens = std::make_shared<std::int64_t>(8192);
  const auto set_tokens = [tokens](const std::string& text) {
    *tokens = train::parse_number<std::int64_t>("--tokens", text, 1, 1 << 20);
  };
  kernels
      ->add_option_function<std::string>("--tokens", set_tokens, "To time them on (default: 8192)")
      ->type_name("N")
      ->excludes(compile);
  kernels->callback([architectures, tokens, &status] {
    if (architectures->empty()) {
      status = tool::check_and_time_kernels(*tokens);
    } else {
      tool::compile_kernels(*architectures);
    }
  });
}

void add_doctor_command(CLI::App& app, int& argc, char**& argv, int& status) {
  auto* doctor = app.add_subcommand("doctor", "Check a cluster; start it as you would a trainer");
  const auto request = std::make_shared<tool::DoctorRequest>();
  doctor->add_option("--out", request->folder, "The folder for checkpoints (default: this one)");
  const auto set_device = [request](const std::string& name) {
    request->world.device = train::parse_device(name);
  };
  doctor->add_option_function<std::string>("--device", set_device, "auto takes the GPUs, if any")
      ->type_name("auto|cpu|cuda");
  const auto set_timeout = [request](const std::string& text) {
    request->world.timeout =
        std::chrono::duration<double>(train::parse_number("--timeout", text, 1.0, 1e9));
  };
  doctor->add_option_function<std::string>(
      "--timeout", set_timeout, "Seconds that a rank may wait for the others (default: 40)");
  doctor->callback([request, &argc, &argv, &status] {
    status =
        tandem::run(argc, argv, request->world.timeout, [&] { return tool::run_doctor(*request); });
  });
}

int run_command(int argc, char** argv) {
  CLI::App app("Tandem's tool. Only doctor runs under mpirun.", "tandem");
  app.require_subcommand(1);
  int status = 0;
  add_plan_command(app);
  add_checkpoint_command(app, status);
  add_report_command(app);
  add_kernels_command(app, status);
  add_doctor_command(app, argc, argv, status);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  return status;
}

}  // namespace
}  // namespace tandem::cli

int main(int argc, char** argv) try {
  return tandem::cli::run_command(argc, argv);
} catch (const std::exception& error) {
  tandem::log::error(error.what());
  return 1;
}
