// Stacked experts in files and checkpoints, at every expert size that the ranks allow.
#include <torch/utils.h>

#include <fstream>
#include <map>

#include "checkpoint/export.h"
#include "checkpoint/tensors.h"
#include "optim/state_codec.h"
#include "support/errors.h"
#include "support/net.h"
#include "support/shared_folder.h"
#include "tandem/checkpoints.h"
#include "tandem/collectives.h"
#include "tandem/expert_weights.h"
#include "tandem/freeze.h"
#include "tandem/optim.h"

namespace tandem::test::stacked_experts {
namespace {

using Stored = std::map<std::string, Tensor>;

constexpr std::int64_t kExperts = 12;
constexpr std::int64_t kRows = 66;
constexpr std::int64_t kColumns = 127;
constexpr const char* kStack = "layer0.stack";

std::string name_of(std::int64_t half) {
  return detail::concat("expert.", half / 2, half % 2 == 0 ? ".upper" : ".lower");
}

std::vector<WeightPart> halves(const std::string& name, at::IntArrayRef shape) {
  std::vector<WeightPart> parts;
  for (std::int64_t half = 0; name == kStack && half < 2 * shape[0]; ++half)
    parts.push_back({name_of(half), {shape[1] / 2, shape[2]}});
  return parts;
}

std::vector<EngineOptions> layouts(at::ScalarType dtype = at::kFloat) {
  std::vector<EngineOptions> all;
  const int ranks = world().size();
  for (int size = 1; size <= ranks; ++size) {
    if (ranks % size == 0) all.push_back({.compute_dtype = dtype, .expert_size = size});
  }
  if (ranks == 4) all.push_back({.compute_dtype = dtype, .shard_size = 2, .expert_size = 2});
  return all;
}

Stored read_all(const std::filesystem::path& path) {
  Stored tensors;
  for (const auto& [name, stored] : detail::open_safetensors(path))
    detail::fill(tensors[name] = torch::empty(stored.shape, detail::dtype_of(stored)), stored);
  world().barrier();
  return tensors;
}

testing::AssertionResult are_same(const Stored& actual, const Stored& expected) {
  for (const auto& [name, tensor] : expected) {
    if (!actual.contains(name) || !actual.at(name).equal(tensor.to(actual.at(name).dtype())))
      return testing::AssertionFailure() << "'" << name << "' is missing or differs";
  }
  return actual.size() == expected.size() ? testing::AssertionSuccess()
                                          : testing::AssertionFailure() << "there are more tensors";
}

/// One unit, with a stack of experts and a gain.
struct StackNet {
  explicit StackNet(const EngineOptions& options, bool is_frozen = false)
      : engine(world(), options), net(&engine, false, engine.compute_dtype()) {
    torch::manual_seed(1);
    const auto layer = make_layer([](LayerImpl& self, const Tensors& x) {
      return Tensors{x[0] * self["gain"] * self["stack"].square().mean()};
    });
    layer->add("gain", {kWidth});
    mark_experts(layer->add("stack", {kExperts, kRows, kColumns}));
    if (is_frozen) freeze((*layer)["stack"]);
    net.push(layer);
    engine.attach(net);
    optimizer = std::make_unique<AdamW>(engine.parameters(), AdamWOptions{.lr = 0.01});
  }

  void train() {
    engine.backward(score(net.through(net.input())));
    engine.step(*optimizer);
  }
  std::unique_ptr<Checkpoints> track(const std::filesystem::path& path) {
    auto checkpoints = std::make_unique<Checkpoints>(world(), path);
    checkpoints->track("model", engine);
    checkpoints->track("optimizer", *optimizer);
    return checkpoints;
  }
  NamedParameter stack() const {
    const auto all = engine.named_parameters();
    return *std::ranges::find(all, kStack, &NamedParameter::name);
  }
  Tensor moment() const {
    const auto& state = optimizer->state().at(stack().slice.unsafeGetTensorImpl());
    const auto codec = detail::state_codec(*optimizer);
    return codec ? codec->read(*state).tensors.front() : Tensor();
  }
  /// Whether `slice` is this rank's range of `whole`.
  bool holds(const Tensor& slice, const Tensor& whole) const {
    return slice.cpu().equal(whole.flatten().slice(0, stack().begin, stack().end));
  }

  Engine engine;
  Net net;
  std::unique_ptr<AdamW> optimizer;
};

class ExpertFiles : public testing::Test {
 protected:
  ExpertFiles() {
    torch::manual_seed(7);
    stacked = {{"layer0.gain", torch::randn({kWidth})},
               {kStack, torch::randn({kExperts, kRows, kColumns})}};
    separate = {{"layer0.gain", stacked["layer0.gain"]}};
    const auto matrices = stacked[kStack].view({2 * kExperts, kRows / 2, kColumns});
    for (std::int64_t half = 0; half < 2 * kExperts; ++half)
      separate[name_of(half)] = matrices[half];
  }

  /// In the order of their names, where expert 10 comes before expert 2.
  std::filesystem::path write(const std::string& name, const Stored& tensors) const {
    folder.change([&](const Folder& own) {
      std::vector<detail::TensorSpec> specs;
      std::string data;
      for (const auto& [key, tensor] : tensors) {
        specs.push_back(detail::spec_of(key, tensor.scalar_type(), tensor.sizes()));
        data.append(static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes());
      }
      own.write(name + "/model.safetensors", detail::safetensors_header(specs) + data);
    });
    return folder.path() / name;
  }
  Stored export_saved(const std::filesystem::path& run, const ExportOptions& options,
                      const std::filesystem::path& base = {}) const {
    folder.change([&](const Folder&) {
      detail::StoredCheckpoint stored(run / "step-00000001");
      detail::export_checkpoint(stored, "model", out, options, base, halves);
    });
    return read_all(out);
  }

  SharedFolder folder;
  std::filesystem::path out = folder.path() / "out";
  Stored stacked;
  Stored separate;
};

TEST_F(ExpertFiles, ExpertsAreImportedByNumberAndNotInTheOrderOfTheirNames) {
  for (const auto& path : {write("separate", separate), write("stacked", stacked)}) {
    for (const auto& options : layouts()) {
      StackNet model(options);
      import_weights(model.engine, path, {.parts = halves});
      EXPECT_TRUE(model.holds(model.stack().slice, stacked[kStack])) << options.expert_size;
    }
  }
}

TEST_F(ExpertFiles, ARankReadsOnlyTheBytesThatItHolds) {
  const auto bytes_read = [] {
    std::string key;
    std::int64_t bytes = -1;
    std::ifstream("/proc/thread-self/io") >> key >> bytes;
    return bytes;
  };
  const auto path = write("separate", separate);
  if (bytes_read() <= 0) GTEST_SKIP() << "this kernel does not count what is read";
  for (const auto& options : layouts()) {
    StackNet model(options);
    const auto before = bytes_read();
    import_weights(model.engine, path, {.parts = halves});
    const auto beside_own = bytes_read() - before - (4 * model.stack().slice.numel());
    EXPECT_GE(beside_own, 0);
    EXPECT_LT(beside_own, 4 * kColumns * kRows / 2) << "that is another part";
  }
}

TEST_F(ExpertFiles, AMissingDoubledOrMisshapenExpertIsNamedOnEveryRank) {
  StackNet model(layouts().back());
  const auto before = model.stack().slice.clone();
  const auto with = [&](const std::string& name, const Tensor& tensor) {
    auto changed = separate;
    changed[name] = tensor;
    if (!tensor.defined()) changed.erase(name);
    return [&model, path = write("changed", changed)] {
      import_weights(model.engine, path, {.parts = halves});
    };
  };
  const auto matrix = separate[name_of(0)];
  EXPECT_TRUE(
      refuses(with("expert.10.lower", {}), {"'expert.10.lower' is missing", "23 of the 24"}));
  EXPECT_TRUE(refuses(with("expert.11.upper", matrix.t().contiguous()),
                      {"'expert.11.upper'", "[127, 33]", "[33, 127]"}));
  EXPECT_TRUE(refuses(with("expert.12.upper", matrix), {"'expert.12.upper' that the model lacks"}));
  EXPECT_TRUE(refuses(with(kStack, stacked[kStack]), {"'expert.0.upper'", "stored whole too"}));
  separate = {{"layer0.gain", stacked["layer0.gain"]}};
  EXPECT_TRUE(refuses(with(kStack, {}), {"no tensor 'layer0.stack', nor 'expert.0.upper'"}));
  EXPECT_TRUE(model.stack().slice.equal(before));
}

TEST_F(ExpertFiles, ExpertsThatAreKeptStayWhateverTheirPartsHold) {
  StackNet model(layouts().back());
  const auto before = model.stack().slice.clone();
  separate.erase(name_of(3));
  import_weights(model.engine, write("fewer", separate),
                 {.keep = [](const std::string& name) { return name == kStack; }, .parts = halves});
  EXPECT_TRUE(model.stack().slice.equal(before));
}

TEST_F(ExpertFiles, PartsMustHaveAllElementsAndNamesOfTheirOwn) {
  StackNet model(layouts().back());
  const auto after = [&](const std::function<void(std::vector<WeightPart>&)>& edit) {
    const auto parts = [edit](const std::string& name, at::IntArrayRef shape) {
      auto all = halves(name, shape);
      if (!all.empty()) edit(all);
      return all;
    };
    return [this, &model, parts] { export_weights(model.engine, out, {.parts = parts}); };
  };
  EXPECT_TRUE(refuses(after([](auto& all) { all.pop_back(); }), {"parts of 'layer0.stack'"}));
  EXPECT_TRUE(refuses(after([](auto& all) { all[5].name = "layer0.gain"; }),
                      {"two tensors the name 'layer0.gain'"}));
}

TEST_F(ExpertFiles, ExportsHaveTheExpertsInOrderWhicheverRanksHoldThem) {
  const auto path = write("stacked", stacked);
  int number = 0;
  for (const auto& options : layouts()) {
    StackNet model(options);
    import_weights(model.engine, path);
    const auto run = folder.path() / detail::concat("run ", ++number);
    model.track(run)->save(1);
    export_weights(model.engine, out);
    EXPECT_TRUE(are_same(read_all(out), stacked));
    EXPECT_TRUE(are_same(export_saved(run, {}), stacked));

    const ExportOptions in_parts{.dtype = at::kBFloat16, .file_bytes = 45'000, .parts = halves};
    export_weights(model.engine, out, in_parts);
    EXPECT_TRUE(folder.names("out").contains("model-00005-of-00005.safetensors"));
    EXPECT_TRUE(are_same(read_all(out), separate));
    EXPECT_TRUE(are_same(export_saved(run, in_parts), separate));
  }
}

TEST_F(ExpertFiles, CheckpointsMoveBetweenAllExpertSizes) {
  int number = 0;
  for (const auto& from : layouts()) {
    const auto run = folder.path() / detail::concat("run ", ++number);
    StackNet first(from);
    first.train();
    const auto own = first.stack();
    const auto places = torch::arange(kExperts * kRows * kColumns, torch::kFloat);
    const auto whole_of = [&](const Tensor& slice) {
      auto whole = torch::full_like(places, -1e9);
      whole.slice(0, own.begin, own.end).copy_(slice.detach());
      all_reduce(world(), whole, ReduceOp::kMax);
      return whole;
    };
    const auto weights = whole_of(own.slice);
    const auto moments = whole_of(first.moment());
    {
      const auto checkpoints = first.track(run);
      checkpoints->track("places", places.slice(0, own.begin, own.end), own);
      checkpoints->save_best(1);
    }
    const bool interleaves = from.expert_size == 2 && world().size() == 4 && from.shard_size == 0;
    EXPECT_EQ(detail::StoredCheckpoint(run / "step-00000001").manifest().version,
              interleaves ? 3 : 1);

    for (const auto& to : layouts()) {
      StackNet later(to);
      const auto checkpoints = later.track(run);
      const auto tracked = torch::zeros({later.stack().slice.numel()});
      checkpoints->track("places", tracked, later.stack());
      EXPECT_EQ(checkpoints->resume(), 1);
      EXPECT_TRUE(later.holds(later.stack().slice, weights));
      EXPECT_TRUE(later.holds(later.moment(), moments));
      EXPECT_TRUE(later.holds(tracked, places));
    }
  }
}

TEST_F(ExpertFiles, FrozenExpertsAreTheSameBaseInEitherLayoutAndAtAnySize) {
  // Only the last expert is rounded as it is read, and so only some ranks' elements are.
  stacked[kStack]
      .slice(0, 0, kExperts - 1)
      .copy_(stacked[kStack].slice(0, 0, kExperts - 1).to(at::kBFloat16));
  for (std::int64_t half = 0; half < 2 * (kExperts - 1); ++half)
    separate[name_of(half)] = separate[name_of(half)].to(at::kBFloat16);
  const auto base = write("separate", separate);
  const auto restacked = write("stacked", stacked);
  auto other = separate;
  std::swap(other[name_of(4)], other[name_of(20)]);
  const auto swapped = write("swapped", other);

  int number = 0;
  for (const auto& from : layouts(at::kBFloat16)) {
    const auto run = folder.path() / detail::concat("run ", ++number);
    StackNet first(from, true);
    import_weights(first.engine, base, {.parts = halves});
    first.track(run)->save(1);
    export_weights(first.engine, out);
    EXPECT_TRUE(are_same(read_all(out), stacked)) << "the export has lost precision";
    EXPECT_TRUE(are_same(export_saved(run, {}), stacked));
    EXPECT_TRUE(are_same(export_saved(run, {.parts = halves}, restacked), separate));
    folder.change([&](const Folder&) {
      detail::StoredCheckpoint stored(run / "step-00000001");
      EXPECT_TRUE(
          refuses([&] { detail::export_checkpoint(stored, "model", out, {}, swapped, halves); },
                  {"'expert.0.upper'", "is not the frozen weight"}));
      EXPECT_TRUE(refuses([&] { detail::export_checkpoint(stored, "model", out, {}); },
                          {"'layer0.stack' was read in parts", "--eval-only"}));
    });

    for (const auto& to : layouts()) {
      StackNet later(to, true);
      const auto checkpoints = later.track(run);
      import_weights(later.engine, swapped, {.parts = halves});
      EXPECT_TRUE(refuses([&] { checkpoints->resume(); }, {"another base model", kStack}));
      import_weights(later.engine, restacked, {.parts = halves});
      EXPECT_EQ(checkpoints->resume(), 1);
    }
  }
}

TEST_F(ExpertFiles, TwoFrozenParametersMayComeFromOneStoredTensor) {
  const auto base = write("base", {{"gain", stacked["layer0.gain"]}});
  Engine engine(world());
  Net net(&engine, false, engine.compute_dtype());
  net.add("trained", {kWidth});
  for (const auto* name : {"first", "second"}) freeze(net.add(name, {kWidth}));
  engine.attach(net);
  for (const auto* name : {"first", "second"}) {
    import_weights(engine, base,
                   {.rename = [&](const std::string&) { return name; },
                    .keep = [&](const std::string& other) { return other != name; }});
  }
  {
    Checkpoints checkpoints(world(), folder.path() / "run");
    checkpoints.track("model", engine);
    checkpoints.save(1);
  }
  auto exported = export_saved(folder.path() / "run", {});
  EXPECT_TRUE(exported["first"].equal(stacked["layer0.gain"]));
  EXPECT_TRUE(exported["second"].equal(stacked["layer0.gain"]));
}

}  // namespace
}  // namespace tandem::test::stacked_experts
