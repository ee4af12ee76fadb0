#include "checkpoint/export.h"

#include <cerrno>
#include <cmath>
#include <limits>

#include "support/disk_faults.h"
#include "support/errors.h"
#include "support/shared_folder.h"
#include "support/trainer.h"

namespace tandem::test {
namespace {

using testing::ElementsAre;

class Export : public testing::Test {
 protected:
  Export() { trainer.train_to(2); }
  std::string content(const std::string& name) const {
    return detail::InputFile(folder.path() / name).head(1 << 20);
  }

  SharedFolder folder;
  std::filesystem::path out = folder.path() / "out";
  Trainer trainer{folder.path() / "checkpoints"};
};

TEST_F(Export, ComesBackThroughImportInEachDtypeAndStaysTied) {
  const std::pair<at::ScalarType, std::int64_t> cases[] = {
      {torch::kFloat, 2000}, {torch::kBFloat16, 1 << 30}, {torch::kHalf, 1}};
  for (const auto& [dtype, file_bytes] : cases) {
    export_weights(trainer.engine, out, {.dtype = dtype, .file_bytes = file_bytes});
    const auto stored = detail::open_safetensors(out);
    EXPECT_FALSE(stored.contains("tied"));
    EXPECT_THAT(stored.at("layer1.empty").shape, ElementsAre(0, 3));
    EXPECT_EQ(stored.at("layer1.norm.running_mean").dtype, "F32");
    EXPECT_EQ(folder.names("out").size() == 2, dtype == torch::kBFloat16);

    const SharedFolder other;
    Trainer later(other.path(), {.seed = 1});
    import_weights(later.engine, out);
    Tensors rounded;
    for (const auto& slice : trainer.engine.parameters())
      rounded.push_back(slice.to(dtype).to(torch::kFloat));
    EXPECT_TRUE(identical(later.engine.parameters(), rounded));
    EXPECT_TRUE((*later.net)["tied"].equal((*later.net)["head"]));
    EXPECT_EQ((*later.net)["layer1.norm.num_batches_tracked"].item<int>(), 12 / world().size());
  }
}

TEST_F(Export, OfACheckpointIsTheSameFile) {
  trainer.checkpoints.save(2);
  trainer.checkpoints.wait();
  export_weights(trainer.engine, out);
  folder.change([](const Folder& own) {
    detail::StoredCheckpoint stored(own.path() / "checkpoints" / "step-00000002");
    detail::export_checkpoint(stored, "model", own.path() / "other", {});
  });
  EXPECT_EQ(content("out/model.safetensors"), content("other/model.safetensors"));
}

TEST_F(Export, ThatFailsLeavesTheEarlierOne) {
  export_weights(trainer.engine, out);
  const auto earlier = content("out/model.safetensors");
  trainer.train_to(3);
  {
    const DiskHook hook([](const std::string&, const std::string& path) {
      return path.ends_with("note") ? ENOSPC : 0;
    });
    EXPECT_TRUE(refuses([&] { export_weights(trainer.engine, out, {.files = {{"note", "x"}}}); },
                        {"No space left"}));
  }
  trainer.engine.edit(*trainer.net, [](const std::string&, Tensor& tensor) { tensor.fill_(1e6); });
  EXPECT_TRUE(refuses([&] { export_weights(trainer.engine, out, {.dtype = torch::kHalf}); },
                      {"too large for fp16"}));
  EXPECT_TRUE(refuses([&] { export_weights(trainer.engine, out, {.files = {{"../x", ""}}}); },
                      {"'../x' is not a plain file name"}));
  world().barrier();
  EXPECT_THAT(folder.names("out"), ElementsAre(".tandem-export", "model.safetensors"));
  EXPECT_EQ(content("out/model.safetensors"), earlier);
}

TEST_F(Export, RefusesWeightsThatAreNotFiniteAlsoAfterTheCast) {
  export_weights(trainer.engine, out);
  const auto earlier = content("out/model.safetensors");
  const auto set_last = [&](float value) {
    trainer.engine.edit(*trainer.net, [&](const std::string& name, Tensor& tensor) {
      if (name == "layer4.gain") tensor.view(-1)[-1] = value;
    });
  };
  for (const float value : {NAN, INFINITY, -INFINITY}) {
    set_last(value);
    EXPECT_TRUE(refuses([&] { check_weights(trainer.engine); }, {"'layer4.gain'", "not finite"}));
    EXPECT_TRUE(refuses([&] { export_weights(trainer.engine, out, {.dtype = torch::kHalf}); },
                        {"'layer4.gain'", "not finite"}));
  }
  set_last(std::numeric_limits<float>::max());
  EXPECT_TRUE(refuses([&] { export_weights(trainer.engine, out, {.dtype = torch::kBFloat16}); },
                      {"too large for bf16"}));
  const auto buffer = (*trainer.net)["layer1.norm.running_mean"];
  buffer[0] = NAN;
  EXPECT_TRUE(refuses([&] { export_weights(trainer.engine, out); }, {"running_mean", "finite"}));
  world().barrier();
  EXPECT_THAT(folder.names("out"), ElementsAre(".tandem-export", "model.safetensors"));
  EXPECT_EQ(content("out/model.safetensors"), earlier);
  buffer[0] = -INFINITY;  // as in a mask
  EXPECT_NO_THROW(check_weights(trainer.engine));
  EXPECT_NO_THROW(export_weights(trainer.engine, out));
}

TEST_F(Export, RefusesAModelThatSkippedEveryStepAlsoAfterAResume) {
  const SharedFolder other;
  {
    Trainer idle(other.path());
    EXPECT_NO_THROW(export_weights(idle.engine, out)) << "before any step";
    EXPECT_TRUE(idle.engine.step(*idle.optimizer).skipped());
    EXPECT_TRUE(refuses([&] { export_weights(idle.engine, out); }, {"every step was skipped"}));
    idle.checkpoints.save(1);
  }
  Trainer later(other.path());
  later.checkpoints.resume();
  EXPECT_TRUE(refuses([&] { check_weights(later.engine); }, {"every step was skipped"}));
  later.train_to(1);
  later.engine.step(*later.optimizer);
  EXPECT_NO_THROW(export_weights(later.engine, out));
}

TEST_F(Export, ReplacesAllOfAnEarlierOneAndNothingElse) {
  export_weights(trainer.engine, out, {.files = {{"template", "x"}}});
  folder.change([&](const Folder& own) {
    std::filesystem::copy(out / "model.safetensors", out / "model-best.safetensors");
    own.write("out/notes", "mine");
  });
  export_weights(trainer.engine, out);
  EXPECT_THAT(folder.names("out"), ElementsAre(".tandem-export", "model-best.safetensors",
                                               "model.safetensors", "notes"));
  EXPECT_TRUE(refuses([&] { prepare_export(world(), out, {.files = {{"notes", ""}}}); },
                      {"notes", "would be lost"}));
}

TEST_F(Export, NeverOverwritesOtherWeights) {
  export_weights(trainer.engine, out);
  folder.change(
      [](const Folder& own) { own.write("out/model.safetensors", safetensors("{}", "")); });
  EXPECT_TRUE(
      refuses([&] { prepare_export(world(), out); }, {"model.safetensors", "would be lost"}));
  EXPECT_TRUE(refuses([&] { export_weights(trainer.engine, out); }, {"would be lost"}));
  EXPECT_EQ(content("out/model.safetensors"), safetensors("{}", ""));
}

}  // namespace
}  // namespace tandem::test
