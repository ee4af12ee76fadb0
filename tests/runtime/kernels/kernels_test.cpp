// The GPU's kernels, on a GPU or from their sources on the doubles.
#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>

#include "kernels/choice.h"
#include "runtime/kernels/random_problems.h"
#include "tandem/engine.h"

namespace tandem::test {
namespace {

namespace kernels = detail::kernels;

class Kernels : public testing::Test {
 protected:
  void SetUp() override {
    if (world().device_kind() != DeviceKind::kCuda) GTEST_SKIP() << "needs a GPU or the doubles";
  }
  static at::TensorOptions on_gpu(at::ScalarType dtype = at::kFloat) {
    return at::dtype(dtype).device(device(world()));
  }
};

TEST_F(Kernels, AreOursAndAllPassTheirCheck) {
  const Engine engine(world(), {.compute_dtype = at::kHalf});
  EXPECT_TRUE(engine.kernels().starts_with("Tandem's kernels")) << engine.kernels();
  for (const auto& [name, cause] : kernels::faults()) ADD_FAILURE() << name << ": " << cause;
  EXPECT_EQ(kernels::table_for(at::ones({}, on_gpu())).adamw, kernels::cuda_table().adamw);
}

TEST_F(Kernels, MatchLibtorchOnRandomProblems) {
  check_random_problems(world().rank(), uses_doubles() ? 4 : 100);
}

TEST_F(Kernels, GiveTheSameBitsAtEveryRun) {
  for (const auto& operation : kernels::operations()) {
    if (!operation.runs_on(device(world()))) continue;
    const auto run = [&] {
      return operation.trial({uses_doubles() ? 20 : 5000, 1024}, device(world()),
                             operation.first_dtype())(kernels::cuda_table());
    };
    const auto bytes = [](const at::Tensor& x) { return x.reshape(-1).view(at::kByte); };
    const auto first = run(), second = run();
    for (std::size_t i = 0; i < first.size(); ++i)
      EXPECT_TRUE(!first[i].defined() || bytes(first[i]).equal(bytes(second[i]))) << operation.name;
  }
}

TEST_F(Kernels, TheirChecksDrawNoRandomNumbers) {
  const auto before = at::detail::getDefaultCPUGenerator().get_state();
  for (const auto& operation : kernels::operations()) {
    if (operation.runs_on(device(world())))
      operation.check({2, 9}, device(world()), operation.first_dtype());
  }
  EXPECT_TRUE(before.equal(at::detail::getDefaultCPUGenerator().get_state()));
}

TEST_F(Kernels, CrossEntropyTakesClassesThatAreRuledOut) {
  const auto logits = at::full({1, 300}, -INFINITY, on_gpu());
  logits.slice(1, 290, 294).fill_(-1000);
  const auto loss = at::empty({1}, on_gpu());
  kernels::cuda_table().cross_entropy(logits, at::full({1}, 291, on_gpu(at::kLong)), -100,
                                      at::ones({1}, on_gpu()), loss, {});
  EXPECT_NEAR(loss.item<double>(), std::log(4), 1e-6);
  EXPECT_NEAR(logits[0][291].item<double>(), -0.75, 1e-6);
  EXPECT_NEAR(logits.abs().sum().item<double>(), 1.5, 1e-6);
}

TEST_F(Kernels, TheNormSumsMoreChunksThanABlockHasThreads) {
  const auto values = at::arange(1500, on_gpu());
  EXPECT_EQ(kernels::cuda_table().squared_norm(values.split(1)).item<double>(),
            1499.0 * 1500 * 2999 / 6);
}

// In fp32, 1 - 0.99999 is off by a thousandth.
TEST_F(Kernels, AdamWsFirstStepIsTheRateWhateverTheBetas) {
  for (const double beta : {0.0, 0.99999}) {
    const auto zeros = [] { return kernels::Tensors{at::zeros({5}, on_gpu())}; };
    const kernels::UpdateOperands on{.weights = zeros(),
                                     .gradients = {at::full({5}, 3, on_gpu())},
                                     .state = {zeros(), zeros()},
                                     .steps = {at::zeros({}, on_gpu())},
                                     .divisor = at::ones({}, on_gpu()),
                                     .skip = at::zeros({}, on_gpu())};
    kernels::cuda_table().adamw(on, {.lr = 1, .beta1 = beta, .beta2 = beta});
    EXPECT_NEAR(on.weights[0][4].item<double>(), -1, 1e-6) << beta;
  }
}

}  // namespace
}  // namespace tandem::test
