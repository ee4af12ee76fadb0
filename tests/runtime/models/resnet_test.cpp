#include "tandem/models/resnet.h"

#include <ATen/record_function.h>
#include <gtest/gtest.h>

#include <memory>
#include <string_view>
#include <vector>

#include "support/job.h"
#include "tandem/engine.h"

namespace tandem::test {
namespace {

// For each activation or gradient that went into a convolution, whether it was channels_last.
std::vector<bool> convolution_layouts;

std::unique_ptr<at::ObserverContext> note_layouts(const at::RecordFunction& call) {
  const std::string_view name = call.name();
  const int activations = name == "aten::convolution_backward" ? 2
                          : name == "aten::convolution"        ? 1
                                                               : 0;
  for (int i = 0; i < activations; ++i) {
    const auto format = call.inputs()[i].toTensor().suggest_memory_format();
    convolution_layouts.push_back(format == at::MemoryFormat::ChannelsLast);
  }
  return nullptr;
}

TEST(ResNet, EveryConvolutionIsChannelsLastInForwardAndBackward) {
  for (const std::int64_t channels : {1, 3}) {
    auto config = models::find_resnet("resnet8", 32, channels, 5);
    config.is_for_small_images = channels == 1;
    Engine engine(world());
    auto model = models::build_resnet(engine, config, {.recompute = 1});
    convolution_layouts.clear();
    const auto callback =
        at::addThreadLocalCallback(at::RecordFunctionCallback(note_layouts).needsInputs(true));
    engine.backward(model(torch::randn({2, channels, 32, 32}, engine.device())).square().sum());
    at::removeCallback(callback);
    // Nine convolutions, of which two are recomputed.
    EXPECT_EQ(convolution_layouts, std::vector((9 * 3) + 2, true)) << channels << " channel(s)";
  }
}

TEST(ResNet, AFrozenBatchNormKeepsItsStatisticsIfTheyArePretrained) {
  for (const bool is_pretrained : {false, true}) {
    auto config = models::find_resnet("resnet8", 32, 3, 5);
    config.freezes_statistics = is_pretrained;
    Engine engine(world());
    auto model = models::build_resnet(engine, config, {.freeze = {"layer2"}});
    model->train();
    engine.backward(model(torch::randn({2, 3, 8, 8}, engine.device())).square().sum());
    for (const auto& buffer : model->named_buffers()) {
      if (!buffer.key().ends_with("running_mean")) continue;
      const bool stays = is_pretrained && buffer.key().starts_with("layer2.");
      EXPECT_EQ(buffer.value().eq(0).all().item<bool>(), stays) << buffer.key();
    }
  }
}

}  // namespace
}  // namespace tandem::test
