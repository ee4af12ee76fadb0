// The kernels' sources under AddressSanitizer, and the proof that a fault in them would show.
#include "doubles/emulator/emulator.h"

#include <ATen/ATen.h>

#include <set>

#include "doubles/emulator/planted_faults.h"
#include "runtime/kernels/random_problems.h"
#include "support/errors.h"

namespace tandem::test {
namespace {

namespace kernels = detail::kernels;
using emulator::Order;

class Emulated : public testing::Test {
 protected:
  void TearDown() override { emulator::settings() = {}; }

  static const kernels::Operation& operation(std::string_view name) {
    return *std::ranges::find(kernels::operations(), name, &kernels::Operation::name);
  }
  c10::Device gpu = device(world());
};

TEST_F(Emulated, KernelsMatchLibtorchInBothOrders) {
  for (const auto order : {Order::kAscending, Order::kDescending}) {
    emulator::settings().order = order;
    check_random_problems(100 + static_cast<int>(order), case_count(20));
  }
}

TEST_F(Emulated, KernelsCoverMoreRowsThanAGridCanHaveBlocks) {
  emulator::settings().most_blocks = 1;
  for (const auto* name :
       {"norm", "swiglu", "geglu_backward", "rotary", "cross_entropy", "route", "route_backward",
        "dispatch", "combine", "expert_gate", "expert_gate_backward", "store_expert_gradient"}) {
    for (const int width : {2051, 4096})
      EXPECT_NO_THROW(operation(name).check({3, width, 2}, gpu, at::kFloat)) << name;
  }
}

// The check is the one that every process makes before it trusts a kernel.
TEST_F(Emulated, EachPlantedFaultFailsItsKernelsCheck) {
  emulator::tallies().clear();
  for (const auto& each : kernels::operations()) {
    each.check(gpu, each.first_dtype());
    if (each.dtypes == kernels::Dtypes::kOfState) each.check(gpu, at::kBFloat16);
  }
  std::set<std::string> without_a_fault;
  for (const auto& [symbol, tally] : emulator::tallies()) without_a_fault.insert(symbol);

  for (const auto& fault : emulator::planted_faults()) {
    emulator::settings().planted = fault.name;
    const auto dtype =
        std::string_view(fault.symbol).ends_with("Bf16") ? at::kBFloat16 : at::kFloat;
    EXPECT_THROW(operation(fault.operation).check(gpu, dtype), Error) << fault.name;
    take_violations();
    EXPECT_TRUE(emulator::tallies().contains(fault.symbol));
    without_a_fault.erase(fault.symbol);
  }
  EXPECT_THAT(without_a_fault, testing::IsEmpty());
}

TEST_F(Emulated, ATargetInThePaddingOrBelowZeroStopsTheKernel) {
  const auto logits = at::zeros({1, 16}).narrow(1, 0, 13);
  for (const int stray : {13, -1}) {
    const auto run = [&] {
      kernels::cuda_table().cross_entropy(logits, at::full({1}, stray, at::kLong), -100, {},
                                          at::empty({1}), {});
    };
    EXPECT_TRUE(refuses(run, {"cudaLaunchKernel"}));
    EXPECT_THAT(take_violations(), testing::Contains(testing::HasSubstr("a target is neither")));
  }
}

TEST_F(Emulated, KernelsMoveTheBytesThatTheyState) {
  constexpr std::int64_t kRows = 300, kWidth = 768;
  for (const auto& each : kernels::operations()) {
    const auto trial = each.trial({kRows, kWidth}, gpu, each.first_dtype());
    emulator::tallies().clear();
    trial(kernels::cuda_table());
    double bytes = 0;
    for (const auto& [symbol, tally] : emulator::tallies())
      bytes += static_cast<double>(tally.bytes);
    // Beside the rotary tables, which a batch shares, only gains and partial sums are left out. The
    // backward of qk-norm does not read the value.
    const std::map<std::string, double> shares = {
        {"rotary", 2.0 / 6}, {"qk_norm", 2.0 / 6}, {"qk_norm_backward", 1.0 / 6}};
    const double tables = shares.contains(each.name) ? shares.at(each.name) : 0;
    EXPECT_NEAR(bytes / static_cast<double>(kRows * kWidth * c10::elementSize(each.first_dtype())),
                each.tensors_moved + tables, 0.1)
        << each.name;
  }
}

}  // namespace
}  // namespace tandem::test
