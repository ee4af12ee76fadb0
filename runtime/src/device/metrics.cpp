#include "tandem/metrics.h"

#include <ATen/record_function.h>

#include <cmath>
#include <cstring>
#include <string>

#include "device/device.h"

namespace tandem {

Timestamp::Timestamp(World& world)
    : time_(world.state()->backend().stamp(detail::compute_stream(*world.state()))) {}

double Timestamp::seconds_since(const Timestamp& earlier) const {
  return std::chrono::duration<double>(time_() - earlier.time_()).count();
}

std::vector<double> max_over_ranks(World& world, std::vector<double> values) {
  RECORD_USER_SCOPE("tandem::max_over_ranks");
  const std::string own(reinterpret_cast<const char*>(values.data()),
                        values.size() * sizeof(double));
  const auto all = world.state()->host().all_gather("max_over_ranks", own);
  for (std::size_t rank = 0; rank < all.size(); ++rank) {
    if (all[rank].size() == all.front().size()) continue;
    throw Error("[max_over_ranks] rank 0 has ", all.front().size() / sizeof(double),
                " value(s), but rank ", rank, " has ", all[rank].size() / sizeof(double),
                "; pass equally many on all ranks");
  }
  for (const auto& bytes : all) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      double value = 0;
      std::memcpy(&value, bytes.data() + (i * sizeof(double)), sizeof(double));
      if (std::isnan(value) || value > values[i]) values[i] = value;
    }
  }
  return values;
}

}  // namespace tandem
