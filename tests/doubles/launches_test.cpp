// What the emulated GPU shows of launches: their number, their order, and their reach.
#include <sys/mman.h>

#include "doubles/emulator/emulator.h"
#include "kernels/choice.h"
#include "kernels/cuda/gpu.h"
#include "kernels/table.h"
#include "support/libtorch_calls.h"
#include "support/twins.h"
#include "tandem/collectives.h"
#include "tandem/models.h"
#include "tandem/nn.h"
#include "tandem/train/setup.h"
#include "world_state.h"

namespace tandem::test {
namespace {

namespace kernels = detail::kernels;

using Counts = std::map<std::string, int>;

// In fp32, since the CPU needs more calls than a GPU for products in half precision.
Counts launches_of_a_step(std::int64_t layers) {
  Engine engine(world(), {.max_grad_norm = 1});
  auto model = models::build_decoder(engine, {64, 64, 128, layers, 4, 4, 16});
  auto optimizer = train::make_optimizer(engine, 0.1);
  const auto tokens = torch::randint(64, {2, 8});
  const auto weights = torch::ones({2});
  const auto step = [&] {
    models::accumulate(engine, model, {{tokens, tokens, weights}});
    engine.step(optimizer);
  };
  step();
  emulator::tallies().clear();
  auto counts = libtorch_calls(step);
  for (const auto& [symbol, tally] : emulator::tallies())
    counts[symbol] = static_cast<int>(tally.launches);
  int total = 0;
  for (const auto& [name, count] : counts) total += count;
  testing::Test::RecordProperty(detail::concat("launches_with_", layers, "_blocks"), total);
  return counts;
}

TEST(Launches, ABlockAddsOnlyProductsAttentionAndOurKernels) {
  auto more = launches_of_a_step(16);
  EXPECT_THAT(more["tandem_adamw_Fp32"], testing::AnyOf(1, 2)) << "one for each group on this rank";
  EXPECT_EQ(more["tandem_squares_Fp32"], 1);
  for (const auto& [name, count] : launches_of_a_step(15)) more[name] -= count;
  std::erase_if(more, [](const auto& each) { return each.second == 0; });
  EXPECT_EQ(more, (Counts{{"aten::_scaled_dot_product_flash_attention_for_cpu_backward", 1},
                          {"aten::add_", 1},
                          {"aten::mm", 12},
                          {"aten::scaled_dot_product_attention", 1},
                          {"tandem_column_sums_Fp32", 2},
                          {"tandem_norm_Fp32", 2},
                          {"tandem_norm_backward_Fp32", 2},
                          {"tandem_rotary_Fp32", 2},
                          {"tandem_swiglu_Fp32", 1},
                          {"tandem_swiglu_backward_Fp32", 1}}));
}

TEST(Launches, NormsOfHeadsAddNoneButTheSumsOfTheirGainsGradients) {
  const auto x = torch::ones({1, 3, 6 * 64}, device(world())).requires_grad_();
  const auto table = torch::ones({3, 64});
  for (const std::int64_t heads : {1, 4}) {
    for (const bool trains : {false, true}) {
      const nn::HeadOptions options{.query_gain = torch::ones({heads * 64}).requires_grad_(trains),
                                    .key_gain = torch::ones({64}).requires_grad_(trains)};
      kernels::table_for(x);
      emulator::tallies().clear();
      torch::cat(nn::rotary_heads(x, table, table, 1, options), 1).sum().backward();
      Counts counts;
      for (const auto& [symbol, tally] : emulator::tallies())
        counts[symbol] = static_cast<int>(tally.launches);
      Counts expected = {{"tandem_qk_norm_Fp32", 1}, {"tandem_qk_norm_backward_Fp32", 1}};
      if (trains) expected["tandem_column_sums_Fp32"] = 2;
      EXPECT_EQ(counts, expected);
    }
  }
}

TEST(Launches, AnOddVocabularyGivesProductsOfMultiplesOfEight) {
  static std::vector<std::int64_t> extents;
  const auto note = [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
    const std::string_view name = call.name();
    if (name != "aten::mm" && name != "aten::addmm" && name != "aten::addmm_") return nullptr;
    for (const auto& input : call.inputs()) {
      if (!input.isTensor()) continue;
      const auto& matrix = input.toTensor();
      extents.insert(extents.end(), {matrix.size(0), matrix.size(1), matrix.storage_offset(),
                                     matrix.stride(0) * matrix.stride(1)});
    }
    return nullptr;
  };
  const auto options = torch::dtype(torch::kBFloat16).device(device(world()));
  const auto hidden = torch::ones({32, 16}, options).requires_grad_();
  const auto head = torch::ones({257, 16}, options).requires_grad_();
  const auto handle =
      at::addThreadLocalCallback(at::RecordFunctionCallback(note).needsInputs(true));
  nn::linear_cross_entropy(hidden, {head}, torch::full({32}, 256)).sum().backward();
  at::removeCallback(handle);
  EXPECT_THAT(extents, testing::Contains(256));
  for (const auto extent : extents) EXPECT_EQ(extent % 8, 0) << extent;
  EXPECT_EQ(head.grad().sizes(), head.sizes());
}

TEST(Launches, DeclareWhatTheyReadAndWrite) {
  auto& backend = world().state()->backend();
  const auto x = torch::ones({4, 8}, device(world()));
  const auto pinned = backend.allocate_pinned(x.nbytes());
  const auto table = kernels::table_for(x);
  const auto copied = backend.make_event();
  const auto races_with_a_copy = [&](void* to, const void* from,
                                     const std::function<void()>& launch) {
    copied->record({});
    copied->block(backend.copy_stream());
    backend.copy(to, from, x.nbytes(), backend.copy_stream());
    launch();
    copied->record(backend.copy_stream());
    copied->synchronize();
    return testing::PrintToString(take_violations());
  };
  const auto only_reads = [&] { table.swiglu(x, {}); };
  const auto writes = [&] {
    table.norm({torch::ones({4, 8}), torch::ones({8}), 1}, x.clone(), x, {});
  };
  EXPECT_EQ(races_with_a_copy(pinned.get(), x.data_ptr(), only_reads), "{}");
  EXPECT_THAT(races_with_a_copy(pinned.get(), x.data_ptr(), writes),
              testing::HasSubstr("write races with a copy's source"));
  EXPECT_THAT(races_with_a_copy(x.data_ptr(), pinned.get(), only_reads),
              testing::HasSubstr("read races with a copy's destination"));
}

// An upload would queue behind offloading's copies, and a table for each chunk would pile up.
TEST(Launches, AnUpdateOfAFewSlicesUploadsNothing) {
  const auto table = kernels::table_for(device(world()), at::kFloat);
  const auto memory = torch::ones({2, 200}), one = torch::ones({}), zero = torch::zeros({});
  const auto uploads = [&](std::int64_t first, std::int64_t count) {
    const auto slices = [&](int row) { return memory[row].narrow(0, first, count).split(1); };
    const kernels::UpdateOperands on{
        .weights = slices(0), .gradients = slices(1), .divisor = one, .skip = zero};
    static int allocations = 0;
    allocations = 0;
    const auto handle = at::addThreadLocalCallback(at::RecordFunctionCallback(
        [](const at::RecordFunction& call) -> std::unique_ptr<at::ObserverContext> {
          allocations += std::string_view(call.name()) == "aten::empty" ? 1 : 0;
          return nullptr;
        }));
    table.sgd(on, {.lr = 1});
    at::removeCallback(handle);
    return allocations;
  };
  kernels::free_slice_tables();
  EXPECT_EQ(uploads(0, detail::cuda::kFewSlices), 0);
  EXPECT_EQ(uploads(100, detail::cuda::kFewSlices + 1), 1);
  EXPECT_EQ(uploads(100, detail::cuda::kFewSlices + 1), 0);
  EXPECT_EQ(memory[0].sum().item<float>(), 200 - (3 * detail::cuda::kFewSlices) - 2);
}

// Only the last blocks run, and only the pages that they touch exist.
class HugeTensors : public testing::Test {
 protected:
  static constexpr std::int64_t kWidth = 1024, kRows = (1 << 21) + 2;

  void SetUp() override {
    if (world().rank() != 0) GTEST_SKIP() << "one rank does";
    device(world());
    emulator::settings().only_last_blocks = true;
  }
  void TearDown() override { emulator::settings() = {}; }

  /// Zeros, but for random values in the last row.
  static Tensor huge(at::ScalarType dtype = at::kBFloat16) {
    const auto bytes = kRows * kWidth * c10::elementSize(dtype);
    void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    const auto all = torch::from_blob(
        data, {kRows, kWidth}, [bytes](void* start) { munmap(start, bytes); }, dtype);
    last(all).copy_(torch::rand({kWidth}) + 0.5);
    return all;
  }
  static Tensor last(const Tensor& all) { return all.slice(0, -1); }

  const kernels::Table& ours = kernels::cuda_table();
};

TEST_F(HugeTensors, TheLayersKernelsReachTheirEnd) {
  const auto x = huge(), other = huge(), gain = torch::randn({kWidth}).to(at::kBFloat16);
  const auto row = last(x).clone(), other_row = last(other).clone();
  EXPECT_TRUE(last(ours.norm({x, gain, 1}, other, huge(), {}))
                  .equal(ours.norm({row, gain, 1}, other_row, row.clone(), {})));
  EXPECT_TRUE(last(ours.swiglu(x, {})).equal(ours.swiglu(row, {})));
  const auto dy = huge().view({2 * kRows, kWidth / 2}).slice(0, kRows);
  EXPECT_TRUE(last(ours.swiglu_backward(x, dy, false, {}).dx)
                  .equal(ours.swiglu_backward(row, last(dy), false, {}).dx));

  const auto heads = [](const Tensor& all) { return all.view({1, -1, 1, kWidth}).transpose(1, 2); };
  const auto rotated = huge(), rotated_row = row.clone();
  ours.rotary(heads(x), other, other, false, heads(rotated), {});
  ours.rotary(heads(row), other_row, other_row, false, heads(rotated_row), {});
  EXPECT_TRUE(last(rotated).equal(rotated_row));

  // The table would give each block a share of all rows.
  namespace cuda = detail::cuda;
  const auto dx = huge(), parts = huge(at::kFloat), d_gain = torch::empty({kWidth});
  cuda::NormBackwardArguments a{x.data_ptr(),
                                gain.data_ptr(),
                                other.data_ptr(),
                                nullptr,
                                dx.data_ptr(),
                                parts.data_ptr<float>(),
                                kRows,
                                kWidth,
                                1,
                                false,
                                true};
  cuda::Gpu::at(0).launch({"norm", "norm_backward"}, cuda::Format::kBf16, {kRows, 1, 128}, &a, {});
  EXPECT_TRUE(
      last(dx).equal(ours.norm_backward({row, gain, 1}, other_row, {}, {d_gain}, false, {}).dx));
  EXPECT_TRUE(parts[-1].slice(0, -32).equal(d_gain.slice(0, -32)));

  const auto targets = torch::full({kRows}, 7), scales = torch::ones({kRows}),
             losses = torch::zeros({kRows});
  const auto loss = torch::empty({1});
  ours.cross_entropy(x, targets, -100, scales, losses, {});
  ours.cross_entropy(row, last(targets), -100, last(scales), loss, {});
  EXPECT_TRUE(last(x).equal(row) && last(losses).equal(loss));
}

TEST_F(HugeTensors, TheCastsReachTheirEnd) {
  const auto x = huge(), row = last(x).clone();
  const auto amax = kernels::new_amax(x);
  ours.raise_amax(x, amax);
  EXPECT_EQ(amax.item<float>(), row.max().item<float>());
  const auto end_of = [](const Tensor& all) { return last(all).view(at::kByte).slice(1, -128); };
  const auto expected = kernels::libtorch_table().to_fp8(row, amax, true, false).straight;
  const auto copies = ours.to_fp8(x, amax, true, true);
  EXPECT_TRUE(end_of(copies.straight).equal(end_of(expected)));
  EXPECT_TRUE(end_of(copies.transposed.t().slice(0, 0, kRows)).equal(end_of(expected)));
  const auto turned = ours.transpose_fp8(copies.straight);
  EXPECT_TRUE(end_of(turned.t().slice(0, 0, kRows)).equal(end_of(expected)));
  ours.slices_to_fp8({{x}, {copies.straight}, {0}, amax.view({1}), torch::empty({1})});
  EXPECT_TRUE(last(copies.straight).view(at::kByte).equal(expected.view(at::kByte)));

  const auto wide = huge(at::kFloat);
  ours.round_to_bf16(wide, x, true, {.key = 1});
  ours.round_to_bf16(last(wide), row, true, {.key = 1, .first = (kRows - 1) * kWidth});
  EXPECT_TRUE(last(x).equal(row));
}

TEST_F(HugeTensors, TheUpdatesKernelsReachTheirEnd) {
  const auto flat = [] { return kernels::Tensors{huge(at::kFloat).view(-1)}; };
  const kernels::UpdateOperands all{
      flat(), flat(), {flat(), flat()}, {torch::zeros({})}, torch::ones({}), torch::zeros({})};
  const auto end_of = [](const kernels::Tensors& slices) {
    return kernels::Tensors{slices[0].slice(0, -kWidth).clone()};
  };
  const kernels::UpdateOperands end{
      end_of(all.weights), end_of(all.gradients), {end_of(all.state[0]), end_of(all.state[1])},
      {torch::zeros({})},  all.divisor,           all.skip};
  for (const auto& operands : {all, end}) {
    ours.adamw(operands, {0.1, 0.9, 0.9, 0.1, 0.1});
    ours.sgd(operands, {0.1, 0.9, 0.1, false});
  }
  EXPECT_TRUE(identical(end_of(all.weights), end.weights));

  // The table would add the parts of the blocks that do not run.
  namespace cuda = detail::cuda;
  const cuda::Slice slice{.gradients = all.gradients[0].data_ptr<float>(), .count = kRows * kWidth};
  const auto parts = torch::zeros({(slice.count / cuda::kChunk) + 1});
  cuda::SquaresArguments a{{&slice, 1}, parts.data_ptr<float>()};
  cuda::Gpu::at(0).launch({"update", "squares"}, cuda::Format::kFp32,
                          {parts.numel(), 1, cuda::kUsualThreads}, &a, {});
  EXPECT_LE(relative_error(parts[-1], end.gradients[0].square().sum()), 1e-6);
}

}  // namespace
}  // namespace tandem::test
