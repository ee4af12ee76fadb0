// The doubles must report a missing wait, or their silence would mean nothing.
#include "doubles/device_model.h"
#include "support/numbers.h"
#include "support/twins.h"
#include "tandem/data_loader.h"
#include "world_state.h"

namespace tandem::test {
namespace {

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
