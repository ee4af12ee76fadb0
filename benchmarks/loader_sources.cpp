// Times one run over a source, from before it is opened, for loader_remote.py. The job and the
// result are JSON.
#include <chrono>
#include <cstdint>
#include <fstream>
#include <iostream>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <thread>

#include "tandem/data_loader.h"
#include "tandem/tar_dataset.h"
#include "tandem/token_dataset.h"
#include "tandem/vision.h"

namespace loader_sources {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;
using Json = nlohmann::json;

double mebibytes(const std::string& counter) {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with(counter + ':')) return std::stod(line.substr(counter.size() + 1)) / 1024;
  }
  throw tandem::Error("/proc/self/status has no ", counter);
}

std::shared_ptr<const tandem::Dataset> open_dataset(const Json& job) {
  if (job.contains("tokens")) {
    return std::make_shared<tandem::TokenDataset>(job["tokens"].get<std::string>(),
                                                  tandem::TokenOptions{.seq_len = 1024});
  }
  namespace vision = tandem::vision;
  vision::ImageOptions options = {
      .transforms = {vision::RandomFlip{}, vision::Normalize{{0.5}, {0.25}}}};
  options.shards.storage.cache_folder = job.value("cache_folder", "");
  options.shards.storage.cache_bytes = job.value("cache_bytes", options.shards.storage.cache_bytes);
  return std::make_shared<vision::ImageDataset>(job.at("shards").get<std::string>(), options);
}

Json measure(tandem::World& world, const Json& job) {
  if (job.value("write_indexes", false)) tandem::TarDataset::write_indexes(job.at("shards"));
  const auto own = [] { return mebibytes("RssAnon"); };
  const auto own_before = own();
  const auto mapped_before = mebibytes("RssFile");
  const auto start = Clock::now();
  tandem::DataLoader loader(world, open_dataset(job),
                            {.global_batch = job.at("batch"), .steps = job.value("steps", 0)});
  Seconds first{};
  for (auto& step : loader) {
    step.begin();
    if (first == Seconds()) first = Clock::now() - start;
    // Like a step on a GPU: it takes its time, and no core.
    std::this_thread::sleep_for(Seconds(job.value("step_seconds", 0.0)));
  }
  return {{"seconds", Seconds(Clock::now() - start).count()},
          {"first_seconds", first.count()},
          {"samples", loader.position()},
          {"own_mib", own() - own_before},
          {"mapped_mib", mebibytes("RssFile") - mapped_before}};
}

}  // namespace

int run(int argc, char** argv) {
  return tandem::run(argc, argv, [&] {
    if (argc != 2) throw tandem::Error("loader-sources is run by benchmarks/loader_remote.py");
    tandem::World world(argc, argv, {.device = tandem::DeviceKind::kCpu, .threads = 1});
    std::cout << measure(world, Json::parse(argv[1])) << '\n';
    return 0;
  });
}

}  // namespace loader_sources
