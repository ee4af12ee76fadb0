// usage: resnet-job MODEL IMAGES FEATURES
// Writes a pretrained ResNet's pooled features. Both files hold raw fp32, and the images are of the
// model's own size.
#include <torch/types.h>
#include <torch/utils.h>

#include <cstdint>
#include <fstream>
#include <string>

#include "io/file.h"
#include "tandem/engine.h"
#include "tandem/error.h"
#include "tandem/models/resnet.h"
#include "tandem/world.h"

int main(int argc, char** argv) {
  namespace models = tandem::models;
  return tandem::run(argc, argv, [&] {
    tandem::World world(argc, argv, {.device = tandem::DeviceKind::kCpu});
    const auto base = models::find_pretrained_resnet(argv[1]);
    if (!base) throw tandem::Error("a preset has no weights");
    auto config = base->config;
    config.classes =
        (config.width << (config.blocks.size() - 1)) * (config.has_bottlenecks ? 4 : 1);
    tandem::Engine engine(world);
    auto model = models::build_resnet(engine, config);
    engine.edit(*model, [&](const std::string& name, at::Tensor& weight) {
      if (name == "fc.weight") weight.copy_(at::eye(config.classes));
      if (name == "fc.bias") weight.zero_();
    });
    models::load_weights(engine, *base);

    auto bytes = tandem::detail::read_file(argv[2], 64);
    const std::int64_t side = base->preprocessing.crop;
    const auto images = at::from_blob(bytes.data(), {std::ssize(bytes) / 4}, at::kFloat);
    const at::NoGradGuard no_grad;
    model->eval();
    const auto features = model(images.view({-1, config.channels, side, side})).contiguous();
    if (world.rank() == 0) {
      std::ofstream(argv[3], std::ios::binary)
          .write(static_cast<const char*>(features.const_data_ptr()), features.numel() * 4);
    }
    return 0;
  });
}
