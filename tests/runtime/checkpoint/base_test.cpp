// Checkpoints and exports of a model whose base is frozen.
#include <torch/utils.h>

#include <fstream>

#include "checkpoint/export.h"
#include "checkpoint/tensors.h"
#include "support/errors.h"
#include "support/shared_folder.h"
#include "support/twins.h"
#include "tandem/checkpoints.h"
#include "tandem/freeze.h"
#include "tandem/optim.h"

namespace tandem::test {
namespace {

std::map<std::string, Tensor> tensors_at(const std::filesystem::path& path) {
  std::map<std::string, Tensor> tensors;
  for (const auto& [name, stored] : detail::open_safetensors(path))
    detail::fill(tensors[name] = torch::empty(stored.shape), stored);
  world().barrier();
  return tensors;
}

/// A tied head and two layers. With `adapts` those are frozen and have adapters, and the head is
/// frozen if `freezes_head`.
struct TunedNet {
  struct Options {
    int seed = 0;
    EngineOptions engine;
    bool adapts = true;
    bool freezes_head = true;
  };

  explicit TunedNet(const Options& options)
      : engine(world(), options.engine), net(&engine, false, options.engine.compute_dtype) {
    torch::manual_seed(options.seed);
    net.register_parameter("tied", net.add("head", {kWidth, kWidth}));
    if (options.adapts && options.freezes_head) freeze(net);
    for (int i = 0; i < 2; ++i) net.push(options.adapts ? adapted_layer() : dense_layer());
    engine.attach(net);
    optimizer = std::make_unique<AdamW>(engine.parameters(), AdamWOptions{.lr = 0.01});
  }

  Tensor output() {
    torch::manual_seed(3);
    return net.through(net.input()).mm(net["head"]);
  }
  void train() {
    engine.backward(score(output()));
    engine.step(*optimizer);
  }
  Checkpoints& track(const std::filesystem::path& path) {
    checkpoints = std::make_unique<Checkpoints>(world(), path);
    checkpoints->track("model", engine);
    checkpoints->track("optimizer", *optimizer);
    return *checkpoints;
  }

  Engine engine;
  Net net;
  std::unique_ptr<AdamW> optimizer;
  std::unique_ptr<Checkpoints> checkpoints;
};

class FrozenBase : public testing::Test {
 protected:
  FrozenBase() { write_base(base, 1); }

  static void write_base(const std::filesystem::path& path, int seed) {
    TunedNet pretrained({.seed = seed, .adapts = false});
    export_weights(pretrained.engine, path);
  }
  /// Trains on the base in bf16, saves step 1, and exports to `merged`. Returns the next output.
  Tensor tune() {
    TunedNet tuned({.engine = {.compute_dtype = torch::kBFloat16}});
    import_weights(tuned.engine, base);
    tuned.train();
    tuned.track(run).save(1);
    export_weights(tuned.engine, merged);
    tuned.train();
    return tuned.output().detach();
  }
  void export_stored(const std::filesystem::path& to, const std::filesystem::path& from = {}) {
    world().state()->host().all_or_none("export_stored", [&] {
      if (world().rank() != 0) return;
      detail::StoredCheckpoint stored(run / "step-00000001");
      detail::export_checkpoint(stored, "model", to, {}, from);
    });
  }

  SharedFolder folder;
  std::filesystem::path base = folder.path() / "base";
  std::filesystem::path other = folder.path() / "other";
  std::filesystem::path run = folder.path() / "run";
  std::filesystem::path merged = folder.path() / "merged";
};

TEST_F(FrozenBase, IsInNoCheckpointAndARunResumesExactlyOnIt) {
  const auto expected = tune();
  const auto manifest = detail::StoredCheckpoint(run / "step-00000001").manifest();
  EXPECT_EQ(manifest.version, 2);
  std::vector<std::string> weights;
  for (const auto& [name, tensor] : manifest.tensors) {
    if (name.starts_with("model/")) weights.push_back(name.substr(name.rfind('/') + 1));
  }
  EXPECT_THAT(weights, testing::ElementsAre("layer0.a", "layer0.b", "layer1.a", "layer1.b"));

  TunedNet later({.seed = 7, .engine = {.compute_dtype = torch::kBFloat16}});
  import_weights(later.engine, base);
  EXPECT_EQ(later.track(run).resume(), 1);
  later.train();
  EXPECT_TRUE(later.output().equal(expected));
}

TEST_F(FrozenBase, IsRecognisedInAnyDtypeShardingAndPlace) {
  tune();
  folder.change([&](const Folder&) { std::filesystem::rename(base, other); });
  for (const auto dtype : {torch::kFloat, torch::kHalf}) {
    TunedNet later({.engine = {.compute_dtype = dtype, .shard_size = 1}});
    import_weights(later.engine, other);
    later.engine.edit(later.net, [] {});
    EXPECT_EQ(later.track(run).resume(), 1);
  }
}

TEST_F(FrozenBase, ThatIsAnotherOrWasNotLoadedIsRefusedEvenIfChangesAreAllowed) {
  tune();
  write_base(other, 2);
  TunedNet later({});
  auto& checkpoints = later.track(run);
  const auto before = later.output().detach();
  const auto resume = [&] { checkpoints.resume({.allow_changes = true}); };
  EXPECT_TRUE(refuses(resume, {"another base", "'head'", base.string(), "import_weights before"}));
  EXPECT_TRUE(refuses([&] { checkpoints.resume({.weights_only = true}); }, {"another base"}));
  EXPECT_TRUE(later.output().equal(before));
  import_weights(later.engine, other);
  EXPECT_TRUE(refuses(resume, {"another base", base.string(), other.string()}));
  import_weights(later.engine, base);
  later.engine.edit(later.net, [&] { later.net["layer1.gain"][kWidth - 1].add_(1e-3); });
  EXPECT_TRUE(refuses(resume, {"another base", "'layer1.gain'"}));
}

TEST_F(FrozenBase, MustBeTheSameParametersAsInTheCheckpoint) {
  tune();
  {
    TunedNet later({.freezes_head = false});
    import_weights(later.engine, base);
    EXPECT_TRUE(refuses([&] { later.track(run).resume(); }, {"does not hold 'head'", "frozen"}));
    later.track(other).save(1);
  }
  TunedNet later({});
  import_weights(later.engine, base);
  EXPECT_TRUE(refuses([&] { later.track(other).resume(); }, {"'head' is frozen", "trained it"}));
}

TEST_F(FrozenBase, AnotherScaleOfAnAdapterIsAChangedSetting) {
  tune();
  folder.change([&](const Folder& own) {
    auto manifest = detail::StoredCheckpoint(run / "step-00000001").manifest();
    manifest.bases["model"].adapters["layer1.weight"].scale = 2;
    own.write("run/step-00000001/manifest.json", manifest.text());
  });
  TunedNet later({});
  import_weights(later.engine, base);
  EXPECT_TRUE(refuses([&] { later.track(run).resume(); }, {"scale", "was '2' and is now '0.5'"}));
}

TEST_F(FrozenBase, KeepsThePrecisionOfItsFilesInAMergedExport) {
  TunedNet tuned({.engine = {.compute_dtype = torch::kBFloat16}});
  import_weights(tuned.engine, base);
  tuned.train();
  tuned.engine.edit(tuned.net, [&] { tuned.net["layer0.gain"].fill_(0.25); });
  export_weights(tuned.engine, merged);
  export_weights(tuned.engine, other, {.merge_adapters = false});

  auto expected = tensors_at(base);
  expected["layer0.gain"].fill_(0.25);
  const auto parts = tensors_at(other);
  const auto result = tensors_at(merged);
  EXPECT_EQ(result.size(), expected.size());
  EXPECT_EQ(parts.size(), expected.size() + 4);
  for (const auto& [name, values] : expected) {
    EXPECT_TRUE(parts.at(name).equal(values)) << name;
    if (name.ends_with("weight")) {
      const auto layer = name.substr(0, name.find('.'));
      values.addmm_(parts.at(layer + ".b"), parts.at(layer + ".a"), 1, kAdapterScale);
    }
    EXPECT_LE(relative_error(result.at(name), values), 0x1p-22) << name;
  }
}

TEST_F(FrozenBase, MergedComputesWhatTheAdaptersDid) {
  TunedNet tuned({});
  tuned.train();
  export_weights(tuned.engine, merged);
  TunedNet whole({.seed = 5, .adapts = false});
  import_weights(whole.engine, merged);
  EXPECT_LE(relative_error(whole.output(), tuned.output()), 1e-5);
}

TEST_F(FrozenBase, IsMergedAcrossPiecesThatEndInsideRows) {
  Engine engine(world());
  Net net(&engine, false, torch::kFloat);
  const auto weight = net.add("weight", {1100, 1001});
  const auto a = net.add("a", {2, 1001});
  const auto b = net.add("b", {1100, 2});
  const auto expected = weight.addmm(b, a, 1, 3).detach();
  ASSERT_GT(weight.numel(), detail::kStagedElements);
  freeze(weight);
  declare_adapter(weight, a, b, 3);
  engine.attach(net);
  export_weights(engine, merged);
  EXPECT_TRUE(tensors_at(merged).at("weight").allclose(expected, 0, 1e-6));
}

TEST_F(FrozenBase, AdaptersAloneGoIntoAFileOfTheirOwnUnderOtherNames) {
  TunedNet tuned({});
  ExportOptions options{.file_bytes = 1, .merge_adapters = false, .file_name = "small.safetensors"};
  options.rename = [](const std::string& name) -> std::optional<std::string> {
    if (name.ends_with(".a") || name.ends_with(".b")) return "peft." + name;
    return std::nullopt;
  };
  export_weights(tuned.engine, other, options);
  export_weights(tuned.engine, other, options);
  EXPECT_THAT(folder.names("other"), testing::ElementsAre(".tandem-export", "small.safetensors"));

  TunedNet later({.seed = 9});
  import_weights(later.engine, other / options.file_name,
                 {.rename = [](const std::string& name) { return name.substr(5); },
                  .keep = [&](const std::string& name) { return !options.rename(name); }});
  EXPECT_TRUE(identical(later.engine.parameters(), tuned.engine.parameters()));

  folder.change([](const Folder& own) { own.write("merged/small.safetensors", "not ours"); });
  EXPECT_TRUE(refuses([&] { prepare_export(world(), merged, options); }, {"small.safetensors"}));
  options.rename = [](const std::string&) { return "same"; };
  EXPECT_TRUE(refuses([&] { export_weights(tuned.engine, other, options); }, {"both", "'same'"}));
}

TEST_F(FrozenBase, AFileWithOnlySomeAdaptersIsRefused) {
  TunedNet tuned({});
  export_weights(tuned.engine, other, {.merge_adapters = false});
  const auto ignore = [](const std::string& name) { return name == "layer1.b"; };
  EXPECT_TRUE(refuses([&] { import_weights(tuned.engine, other, {.ignore = ignore}); },
                      {"no tensor 'layer1.b'"}));
}

TEST_F(FrozenBase, IsFoundAndCheckedForTheExportOfACheckpoint) {
  tune();
  const auto out = folder.path() / "out";
  export_stored(out);
  const auto result = tensors_at(out);
  const auto expected = tensors_at(merged);
  EXPECT_EQ(result.size(), expected.size());
  for (const auto& [name, values] : expected) EXPECT_TRUE(result.at(name).equal(values)) << name;

  folder.change([&](const Folder&) { std::filesystem::rename(base, other); });
  EXPECT_TRUE(refuses([&] { export_stored(out); }, {base.string(), "--base"}));
  EXPECT_TRUE(refuses([&] { export_stored(out, merged); }, {"layer0.weight", "not the frozen"}));
  EXPECT_TRUE(refuses([&] { export_stored(other, other); }, {"holds the frozen weights"}));
  export_stored(out, other);
}

TEST_F(FrozenBase, ThatCameFromNoFileNeedsItsProgramForAnExport) {
  {
    TunedNet tuned({});
    tuned.track(run).save(1);
  }
  EXPECT_TRUE(refuses([&] { export_stored(merged); }, {"came from no file", "--eval-only"}));
  TunedNet later({});
  EXPECT_EQ(later.track(run).resume(), 1);
}

TEST_F(FrozenBase, IsNotReplacedByAnExportAndAChangeOfItsFileIsNoticed) {
  TunedNet tuned({.engine = {.compute_dtype = torch::kBFloat16}});
  import_weights(tuned.engine, base);
  EXPECT_TRUE(refuses([&] { export_weights(tuned.engine, base); }, {"holds the frozen weights"}));
  folder.change([&](const Folder&) {
    std::fstream file(base / "model.safetensors", std::ios::in | std::ios::out | std::ios::binary);
    file.seekp(-4, std::ios::end).write("\0\0\0\0", 4);
  });
  EXPECT_TRUE(refuses([&] { export_weights(tuned.engine, merged); }, {"not the frozen weight"}));
}

}  // namespace
}  // namespace tandem::test
