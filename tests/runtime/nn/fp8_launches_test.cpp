// What the emulated GPU shows of a decoder block in FP8.
#include <map>
#include <string>

#include "doubles/emulator/emulator.h"
#include "support/libtorch_calls.h"
#include "support/twins.h"
#include "tandem/models.h"
#include "tandem/optim.h"

namespace tandem::test {
namespace {

using LaunchCounts = std::map<std::string, int>;

/// What one more block adds to a micro-batch that is not its step's first.
LaunchCounts launches_of_a_block(bool fp8, bool recomputes, models::QkNorm qk_norm) {
  LaunchCounts difference;
  for (const auto& [layers, sign] : {std::pair(2, 1), std::pair(1, -1)}) {
    Engine engine(world(), {.compute_dtype = torch::kBFloat16, .fp8 = fp8, .fp8_min_width = 0});
    models::DecoderConfig config{64, 32, 48, layers, 2, 1, 16};
    config.qk_norm = qk_norm;
    auto model = models::build_decoder(engine, config, {.recompute = recomputes ? layers : 0});
    const auto tokens = torch::randint(64, {1, 5});
    const auto run = [&] {
      models::accumulate(engine, model, {{tokens, tokens, torch::ones({1})}});
    };
    run();
    emulator::tallies().clear();
    for (const auto& [name, count] : libtorch_calls(run)) difference[name] += sign * count;
    for (const auto& [symbol, tally] : emulator::tallies())
      difference[symbol] += sign * static_cast<int>(tally.launches);
  }
  return difference;
}

TEST(Fp8Launches, ABlockTakesOneAmaxPassAndCastsEachGradientOnce) {
  for (const auto qk_norm : {models::QkNorm::kNone, models::QkNorm::kHead}) {
    auto counts = launches_of_a_block(true, false, qk_norm);
    EXPECT_EQ(counts["tandem_raise_amaxes_Bf16"], 1) << "for attention's result";
    EXPECT_EQ(counts["aten::_scaled_mm"], 12);
    EXPECT_EQ(counts["aten::mm"], 0);
    EXPECT_EQ(counts["tandem_to_fp8_Bf16"], 12)
        << "each input in each direction, and each gradient";
    EXPECT_EQ(counts["tandem_transpose_fp8_Bf16"], 4);
    EXPECT_EQ(counts["tandem_slices_to_fp8_Bf16"], 0);
  }
}

TEST(Fp8Launches, ARecomputedBlockFindsTheAmaxOfItsResultsGradientItself) {
  EXPECT_EQ(launches_of_a_block(true, true, models::QkNorm::kNone)["tandem_raise_amaxes_Bf16"], 3);
}

TEST(Fp8Launches, ABlockInBf16MakesNoAmax) {
  auto counts = launches_of_a_block(false, false, models::QkNorm::kNone);
  EXPECT_EQ(counts["tandem_norm_Bf16"], 2);
  EXPECT_EQ(counts["tandem_raise_amaxes_Bf16"], 0);
  EXPECT_EQ(counts["aten::zeros"], 0);
}

}  // namespace
}  // namespace tandem::test
