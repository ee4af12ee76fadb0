#include "support/folder.h"
#include "support/twins.h"
#include "tandem/weights.h"

namespace tandem::test {
namespace {

using Named = std::map<std::string, Tensor>;

std::string file_of(const Named& tensors) {
  const std::map<at::ScalarType, std::string> types = {
      {torch::kFloat, "F32"}, {torch::kBFloat16, "BF16"}, {torch::kLong, "I64"}};
  std::string header;
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    header += detail::concat(header.empty() ? "{\"" : ",\"", name, R"(":{"dtype":")",
                             types.at(tensor.scalar_type()), R"(","shape":)", tensor.sizes(),
                             R"(,"data_offsets":[)", data.size(), ",",
                             data.size() + tensor.nbytes(), "]}");
    data.append(static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes());
  }
  return safetensors(header + "}", data);
}

class Import : public testing::Test {
 protected:
  Import() {
    torch::manual_seed(5);
    for (const auto& [name, master] : twins.masters)
      stored[name] = torch::randn(master.sizes()).to(torch::kBFloat16);
    stored["tied"] = stored.extract("head").mapped().to(torch::kFloat);
    stored["count"] = torch::tensor({41});
  }
  void load(const Named& tensors, const ImportOptions& options = {}) {
    import_weights(twins.engine, folder.write("model.safetensors", file_of(tensors)).parent_path(),
                   options);
  }

  Folder folder;
  Named stored;
  Twins twins{[](Net& net) {
    with_head(net);
    net.register_parameter("tied", net["head"]);
    net.register_buffer("count", torch::tensor({0}));
  }};
};

TEST_F(Import, LoadsByNameAndTheNextForwardSeesIt) {
  const auto output = [](Net& net) { return net.through(net.input()).mm(net["head"]); };
  twins.expect_same(output);  // leaves old weights in the buffers
  stored["extra"] = torch::ones({1});
  load(stored, {.ignore = [](const std::string& name) { return name == "extra"; }});
  for (auto& [name, master] : twins.masters) {
    (*twins.plain)[name].detach().copy_(master.copy_(stored.at(name == "head" ? "tied" : name)));
  }
  twins.expect_same([](Net& net) { return net.through(net.input(), {4, 0}); });
  twins.expect_same(output);
  EXPECT_EQ((*twins.sharded)["count"].item<int>(), 41);
}

TEST_F(Import, RenamesTensorsAndLeavesThoseThatAreToBeKept) {
  Named prefixed;
  for (const auto& [name, tensor] : stored) prefixed["text." + name] = tensor;
  prefixed["text.tied"] = torch::ones({3});  // a head of another shape
  const auto head = twins.slice("head").clone();
  ImportOptions options{
      .rename = [](const std::string& name) { return name.substr(name.find('.') + 1); },
      .keep = [](const std::string& name) { return name == "head" || name == "count"; }};
  load(prefixed, options);
  EXPECT_TRUE(twins.slice("head").equal(head));
  EXPECT_EQ((*twins.sharded)["count"].item<int>(), 0);
  twins.engine.edit(twins.sharded->layer(2), [&](const std::string& name, Tensor& whole) {
    EXPECT_TRUE(whole.cpu().equal(stored.at(name).to(torch::kFloat))) << name;
  });

  prefixed["image.count"] = stored["count"];
  EXPECT_TRUE(refuses([&] { load(prefixed, options); },
                      {"'image.count' and 'text.count'", "both be loaded as 'count'"}));
}

TEST_F(Import, NamesWhatDoesNotFitAndChangesNothing) {
  const auto with = [&](const std::string& name, const Tensor& tensor) {
    auto changed = stored;
    changed[name] = tensor;
    if (!tensor.defined()) changed.erase(name);
    return [this, changed] { load(changed); };
  };
  EXPECT_TRUE(refuses(with("layer4.gain", {}), {"no tensor 'layer4.gain'"}));
  EXPECT_TRUE(refuses(with("extra", torch::ones({1})), {"'extra' that the model lacks"}));
  EXPECT_TRUE(
      refuses(with("layer4.gain", torch::ones({1, kWidth})), {"'layer4.gain'", "[1, 17]", "[17]"}));
  EXPECT_TRUE(
      refuses(with("layer4.gain", torch::ones({kWidth}, torch::kLong)), {"'layer4.gain'", "I64"}));
  EXPECT_TRUE(refuses(with("head", stored["tied"] + 1), {"'head' and 'tied' are tied", "differ"}));
  twins.train(through_head);
}

}  // namespace
}  // namespace tandem::test
