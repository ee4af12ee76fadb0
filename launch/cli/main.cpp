#include <CLI/CLI.hpp>
#include <exception>
#include <regex>
#include <string>

#include "checkpoint.h"
#include "doctor.h"
#include "kernels.h"
#include "plan.h"
#include "report.h"
#include "tandem/log.h"
#include "training/flags.h"

namespace tandem::cli {
namespace {

CLI::App* add_doctor_command(CLI::App& app, DoctorRequest& request) {
  auto* doctor = app.add_subcommand("doctor", "Check a cluster; start it as you would a trainer");
  doctor->add_option("--out", request.folder, "The folder for checkpoints (default: this one)");
  const auto device = [&](const std::string& name) {
    request.world.device = training::parse_device(name);
  };
  doctor->add_option_function<std::string>("--device", device, "auto takes the GPUs, if any")
      ->type_name("auto|cpu|cuda");
  const auto timeout = [&](const std::string& text) {
    request.world.timeout =
        std::chrono::duration<double>(training::parse_number("--timeout", text, 1.0, 1e9));
  };
  doctor->add_option_function<std::string>(
      "--timeout", timeout, "Seconds that a rank may wait for the others (default: 40)");
  return doctor;
}

CLI::App* add_kernels_command(CLI::App& app, KernelsRequest& request) {
  auto* kernels =
      app.add_subcommand("kernels", "Check and time the CUDA kernels on this host's first GPU");
  const auto check_name = [](const std::string& name) {
    return std::regex_match(name, std::regex("sm_[0-9]{2,3}[af]?"))
               ? std::string()
               : "'" + name + "' names no kind of GPU; write names such as sm_80,sm_90";
  };
  auto* compile =
      kernels
          ->add_option(
              "--compile", request.architectures,
              "Only compile them for these GPUs, and show registers and spills; needs no GPU")
          ->delimiter(',')
          ->type_name("sm_80,sm_90,...")
          ->check(check_name);
  const auto tokens = [&](const std::string& text) {
    request.tokens = training::parse_number<std::int64_t>("--tokens", text, 1, 1 << 20);
  };
  kernels->add_option_function<std::string>("--tokens", tokens, "To time them on (default: 8192)")
      ->type_name("N")
      ->excludes(compile);
  return kernels;
}

int run(int argc, char** argv) {
  CLI::App app("Tandem's tool. Only doctor runs under mpirun.", "tandem");
  app.require_subcommand(1);
  int status = 0;
  add_plan_command(app);

  auto* checkpoint = app.add_subcommand("checkpoint", "Read checkpoints")->require_subcommand(1);
  std::string path;
  const auto add = [&](const char* name, const char* help) {
    auto* command = checkpoint->add_subcommand(name, help);
    command->add_option("DIR", path, "A checkpoint, a folder of them, or a trainer's --out folder")
        ->required();
    return command;
  };
  add("inspect", "Show the run's health, and what the newest one holds")->callback([&] {
    status = inspect_checkpoint(path);
  });
  add("verify", "Read each one, and fail if any is damaged")->callback([&] {
    status = verify_checkpoints(path);
  });

  ExportRequest request;
  auto* to_export = add("export", "Write the weights of the newest whole one as Hugging Face does");
  to_export->add_option("TO,--out", request.folder, "The folder to write (default: export-step-N)");
  to_export->add_option("--dtype", request.dtype, "Of the weights (default: fp32)")
      ->check(CLI::IsMember({"fp32", "bf16", "fp16"}));
  to_export->add_option("--engine", request.engine, "Which model, if it holds several");
  to_export->callback([&] { status = export_checkpoint(path, request); });

  std::string page;
  auto* report = app.add_subcommand("report", "Draw a run as one HTML page");
  report->add_option("DIR", path, "A trainer's --out folder")->required();
  report->add_option("-o,--out", page, "The file to write (default: DIR/report.html)");
  report->callback([&] { write_report(path, page); });

  KernelsRequest trials;
  add_kernels_command(app, trials)->callback([&] { status = examine_kernels(trials); });

  DoctorRequest examination;
  add_doctor_command(app, examination)->callback([&] {
    status = tandem::run(argc, argv, examination.world.timeout,
                         [&] { return examine_cluster(examination); });
  });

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
  return tandem::cli::run(argc, argv);
} catch (const std::exception& error) {
  tandem::log::error(error.what());
  return 1;
}
