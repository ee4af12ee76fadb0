// The doubles must report a missing wait, or their silence would mean nothing.
#include "doubles/device_model.h"
#include "support/numbers.h"
#include "support/twins.h"
#include "tandem/data_loader.h"
#include "world_state.h"

namespace tandem::test {
namespace {

using detail::Lane;
using detail::Operation;
using detail::Signal;
using testing::Contains;
using testing::HasSubstr;

class DoublesWithout : public testing::TestWithParam<Signal> {};
INSTANTIATE_TEST_SUITE_P(EachWait, DoublesWithout,
                         testing::Values(Signal::kReady, Signal::kFree, Signal::kFilled,
                                         Signal::kReduced));

TEST_P(DoublesWithout, ReportARace) {
  {
    Twins twins;
    twins.watch->before = [](const Operation& operation) {
      if (operation.kind == Operation::Kind::kWait && operation.signal == GetParam())
        doubles::forget_next_wait();
    };
    const auto loss = score(twins.sharded->through(twins.sharded->input()));
    twins.engine.backward(loss);
    EXPECT_EQ(loss.isnan().item<bool>(), GetParam() == Signal::kReady)
        << "late gathers show in the numbers too";
  }
  EXPECT_THAT(take_violations(), Contains(HasSubstr("races with")));
}

// A wait of the offloaded update.
struct OffloadWait {
  Signal signal;
  Lane lane;
};

class DoublesWithoutOffloads : public testing::TestWithParam<OffloadWait> {};
INSTANTIATE_TEST_SUITE_P(EachWait, DoublesWithoutOffloads,
                         testing::Values(OffloadWait{Signal::kUploaded, Lane::kCompute},
                                         OffloadWait{Signal::kUpdated, Lane::kUpload},
                                         OffloadWait{Signal::kUpdated, Lane::kDownload},
                                         OffloadWait{Signal::kDownloaded, Lane::kUpload}));

// Two steps, with `before` ahead of each operation of the second. Returns the violations.
std::vector<std::string> offload_with(
    const std::function<void(const Operation&, const Engine&)>& before) {
  Twins twins(five_layers, {.engine = {.offload = Offload::kOptimizer, .offload_chunk = 64}});
  twins.train(straight_through, 1);
  EXPECT_THAT(take_violations(), testing::IsEmpty());
  twins.accumulate();
  twins.watch->before = [&](const Operation& operation) { before(operation, twins.engine); };
  twins.engine.step(*twins.optimizer);
  // Uploads that nothing has waited for must not outlive their memory.
  auto& backend = world().state()->backend();
  const auto uploaded = backend.make_event();
  uploaded->record(backend.upload_stream());
  uploaded->synchronize();
  return take_violations();
}

TEST_P(DoublesWithoutOffloads, ReportARace) {
  const auto forget = [](const Operation& operation, const Engine& /*engine*/) {
    if (operation.kind == Operation::Kind::kWait && operation.signal == GetParam().signal &&
        operation.lane == GetParam().lane) {
      doubles::forget_next_wait();
    }
  };
  EXPECT_THAT(offload_with(forget), Contains(HasSubstr("races with")));
}

TEST(Doubles, ReportAHostThatUsesOffloadedWeightsBeforeItsWait) {
  const auto write_early = [](const Operation& operation, const Engine& engine) {
    if (operation.kind != Operation::Kind::kHostWait) return;
    for (const auto& slice : engine.parameters())
      host_writes(slice.const_data_ptr(), slice.nbytes(), "an edit");
  };
  EXPECT_THAT(offload_with(write_early), Contains(HasSubstr("an edit races with a copy's")));
}

TEST(Doubles, ReportACopyThatDoesNotWaitForTheLastUseOfItsBatch) {
  doubles::forget_waits_of(world().state()->backend().copy_stream().handle);
  DataLoader loader(world(), Numbers(120), {.global_batch = 6});
  for (auto& step : loader) {
    for (auto& batch : step) read_on_device(batch["id"]);
  }
  doubles::forget_waits_of(nullptr);
  EXPECT_THAT(take_violations(),
              Contains(HasSubstr("a copy's destination races with a use of a batch")));
}

TEST(Doubles, ReportAGroupThatIsFormedWhileACollectiveIsUnderWay) {
  auto& state = *world().state();
  float value = 1;
  state.collective("a test's sum").sum(&value, 1, {});
  state.backend().communicator().create_group({world().size() + 1, 1});
  state.backend().drain();
  EXPECT_THAT(take_violations(), Contains(HasSubstr("ncclCommSplit with work under way")));
}

TEST(Doubles, ReportAHostThatRefillsPinnedMemoryTooEarly) {
  auto& backend = world().state()->backend();
  const auto pinned = backend.allocate_pinned(8);
  std::int64_t target = 0;
  backend.copy(&target, pinned.get(), 8, backend.copy_stream());
  host_writes(pinned.get(), 8, "a refill");
  EXPECT_THAT(take_violations(), Contains(HasSubstr("a refill races with a copy's source")));
  const auto copied = backend.make_event();
  copied->record(backend.copy_stream());
  copied->synchronize();
  host_writes(pinned.get(), 8, "a refill");
  EXPECT_THAT(take_violations(), testing::IsEmpty());
}

}  // namespace
}  // namespace tandem::test
