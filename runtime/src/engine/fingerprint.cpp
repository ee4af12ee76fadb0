#include "engine/fingerprint.h"

#include <ATen/ATen.h>

#include <algorithm>

#include "hash.h"
#include "schedule/layout.h"

namespace tandem::detail {
namespace {

// An element's bits, as a signed number, are multiplied by a key for its place in a row, and the
// row's sum by one for the row's number. Keys are odd, so a change of one element always shows.
constexpr std::int64_t kFingerprintRow = 1 << 10;

// They are distinct and below 2^21, so a row's sum fits into 63 bits.
at::Tensor make_row_keys() {
  auto keys = at::empty({kFingerprintRow}, at::kLong);
  auto* key = keys.mutable_data_ptr<std::int64_t>();
  for (std::int64_t place = 0; place < kFingerprintRow; ++place)
    key[place] = (static_cast<std::int64_t>(mix(place) >> 54) << 11) | (place << 1) | 1;
  return keys;
}

}  // namespace

std::uint64_t fingerprint_of(const at::Tensor& values, std::int64_t begin) {
  // Pieces fit a CPU's cache. A GPU is waited for after each, so it gets larger ones.
  const std::int64_t most = values.is_cpu() ? 1 << 16 : 1 << 22;
  const auto flat = values.detach().reshape({-1});
  const auto keys = make_row_keys().to(flat.device());
  std::uint64_t sum = 0;
  for (std::int64_t done = 0; done < flat.numel(); done += most) {
    const auto count = std::min(most, flat.numel() - done);
    const auto before = (begin + done) % kFingerprintRow;
    const auto rows = at::zeros({round_up(before + count, kFingerprintRow)}, keys.options());
    // Adding zero makes -0 into 0, as a sum over replicas does.
    rows.narrow(0, before, count)
        .copy_(flat.narrow(0, done, count).to(at::kFloat).add(0.0).view(at::kInt));
    const auto sums = rows.view({-1, kFingerprintRow}).mul_(keys).sum(1).cpu();
    const auto* row_sum = sums.const_data_ptr<std::int64_t>();
    const auto first_row = (begin + done) / kFingerprintRow;
    for (std::int64_t row = 0; row < sums.numel(); ++row)
      sum += static_cast<std::uint64_t>(row_sum[row]) * (mix(first_row + row) | 1);
  }
  return sum;
}

}  // namespace tandem::detail
