// Tandem's side of benchmarks/loader: the same job, timing and answers as in loader_job.py.
#include <torch/types.h>

#include <chrono>
#include <cstdint>
#include <ctime>
#include <iostream>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "tandem/data_loader.h"
#include "tandem/subset.h"
#include "tandem/token_dataset.h"
#include "tandem/vision.h"

namespace loader_epochs {
namespace {

using Json = nlohmann::json;
using Clock = std::chrono::steady_clock;
namespace vision = tandem::vision;

std::shared_ptr<const tandem::Dataset> make_dataset(const Json& job) {
  const std::string path = job["path"];
  if (job["seq_len"] > 0) {
    return std::make_shared<tandem::TokenDataset>(path,
                                                  tandem::TokenOptions{.seq_len = job["seq_len"]});
  }
  vision::ImageOptions options;
  if (job["crop"] > 0)
    options.transforms.emplace_back(vision::RandomResizedCrop{job["crop"].get<int>()});
  options.transforms.emplace_back(vision::RandomFlip{});
  options.transforms.emplace_back(vision::Normalize{job["mean"], job["std"]});
  auto images = std::make_shared<vision::ImageDataset>(path, options);
  if (job["labels"].empty()) return images;
  return std::make_shared<tandem::Subset>(tandem::Subset::with_labels(images, job["labels"]));
}

Json measure(tandem::DataLoader& loader, const std::string& field, double least_seconds) {
  double sum = 0;
  double counted = 0;
  for (auto& step : loader) {
    for (auto& batch : step) {
      sum += batch[field].select(-1, 0).mean(torch::kDouble).item<double>();
      ++counted;
    }
  }
  double samples = 0;
  int epochs = 0;
  std::chrono::duration<double> taken{};
  const auto start = Clock::now();
  const auto cpu_start = std::clock();
  for (; epochs == 0 || taken.count() < least_seconds; taken = Clock::now() - start, ++epochs) {
    for (auto& step : loader) {
      for (auto& batch : step) samples += static_cast<double>(batch[field].size(0));
    }
  }
  return {
      {"rate", samples / taken.count()},
      {"cpu_us", static_cast<double>(std::clock() - cpu_start) * 1e6 / CLOCKS_PER_SEC / samples},
      {"epoch", samples / epochs},
      {"mean", sum / counted}};
}

}  // namespace

int run(int argc, char** argv) {
  return tandem::run(argc, argv, [&] {
    if (argc != 2) throw tandem::Error("benchmarks/loader runs this program");
    const auto job = Json::parse(argv[1]);
    tandem::World world(argc, argv, {.device = tandem::DeviceKind::kCpu});
    const auto dataset = make_dataset(job);
    for (const std::int64_t batch : job["batches"]) {
      for (const int workers : job["workers"]) {
        tandem::DataLoader loader(world, dataset, {.global_batch = batch, .workers = workers});
        auto result = measure(loader, dataset->fields()[0].name, job["seconds"]);
        result.update({{"batch", batch}, {"workers", workers}});
        std::cout << result << '\n';
      }
    }
    return 0;
  });
}

}  // namespace loader_epochs
