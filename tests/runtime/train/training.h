#pragma once

#include <gmock/gmock.h>

#include <fstream>
#include <memory>
#include <string>
#include <vector>

#include "io/json.h"
#include "support/numbers.h"
#include "support/shared_folder.h"
#include "tandem/train.h"

namespace tandem::test {

/// For tests of a Trainer whose --out is a temporary folder.
class Training : public testing::Test {
 protected:
  Training() {
    flags.out = folder.path();
    flags.dtype = "fp32";
    flags.progress = "lines";
  }

  /// Dense layers, yet to be attached.
  static std::shared_ptr<Net> make_net(train::Trainer& trainer) {
    auto net = std::make_shared<Net>(&trainer.engine(), false, torch::kFloat);
    net->fill(3);
    return net;
  }

  /// One key of each line of metrics.jsonl that has it. All ranks call it.
  std::vector<double> written(const char* key) const {
    world().barrier();
    std::vector<double> values;
    std::ifstream file(flags.out + "/metrics.jsonl");
    for (std::string text; std::getline(file, text);) {
      const auto line = detail::parse_json(text);
      if (line.contains(key)) values.push_back(line[key].get<double>());
    }
    world().barrier();
    return values;
  }

  SharedFolder folder;
  train::Flags flags{.steps = 4, .global_batch = 12};
};

}  // namespace tandem::test
