#include <gtest/gtest.h>

#include "cores.h"
#include "cpu/worker.h"
#include "devices.h"
#include "journal.h"
#include "support/errors.h"
#include "support/folder.h"

namespace tandem::test {
namespace {

using detail::choose_device;
using detail::cpu_quota;
using detail::Gpus;
using detail::has_nvidia_hardware;
using detail::Journal;
using detail::share_of_cores;
using detail::Worker;

TEST(Worker, AnErrorReachesWhoeverWaitsForThatTaskOrALaterOne) {
  Worker worker;
  std::vector<int> ran;
  worker.submit([&] { ran.push_back(1); });
  worker.submit([] { throw Error("the cause"); });
  worker.submit([&] { ran.push_back(3); });
  EXPECT_TRUE(refuses([&] { worker.wait(3); }, {"the cause"}));
  EXPECT_TRUE(refuses([&] { worker.wait(2); }, {"the cause"}));
  worker.wait(1);
  EXPECT_THAT(ran, testing::ElementsAre(1));
}

TEST(Journal, FindsTheFirstDifferenceWhereBothHaveEntries) {
  Journal ours;
  Journal theirs;
  for (int i = 0; i < 100; ++i) {
    ours.add(std::to_string(i));
    theirs.add(std::to_string(i));
  }
  ours.trim();
  EXPECT_EQ(ours.hash(), theirs.hash());
  theirs.add("a");
  theirs.add("b");
  EXPECT_FALSE(ours.compare(theirs.serialize())) << "being behind is no difference";
  ours.add("b");
  ours.add("a");
  EXPECT_NE(ours.hash(), theirs.hash());
  EXPECT_THAT(describe(ours.compare(theirs.serialize()).value_or(Journal::Difference{}), 2, 1),
              testing::HasSubstr("rank 1 came to 'a' where rank 2 came to 'b'"));
  EXPECT_EQ(ours.last(3), "99; b; a");
}

TEST(Cores, ARankGetsItsShareOfWhatItMayRunOn) {
  EXPECT_EQ(share_of_cores(std::vector(16, 2), {}, 2), 8) << "unbound";
  EXPECT_EQ(share_of_cores(std::vector(6, 3), {}, 3), 2) << "thirds add up";
  EXPECT_EQ(share_of_cores(std::vector(4, 1), {}, 8), 4) << "bound";
  EXPECT_EQ(share_of_cores(std::vector(2, 3), {}, 3), 1) << "more ranks than cores";
  EXPECT_EQ(share_of_cores(std::vector(64, 2), 4.0, 2), 2) << "in a container";
}

TEST(Cores, ReadsBothVersionsOfControlGroups) {
  const Folder root;
  EXPECT_EQ(cpu_quota(root.path()), std::nullopt);
  root.write("cpu/cpu.cfs_period_us", "100000\n");
  root.write("cpu/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(cpu_quota(root.path()), std::nullopt);
  root.write("cpu/cpu.cfs_quota_us", "250000\n");
  EXPECT_EQ(cpu_quota(root.path()), 2.5);
  root.write("cpu.max", "max 100000\n");
  EXPECT_EQ(cpu_quota(root.path()), std::nullopt);
  root.write("cpu.max", "400000 100000\n");
  EXPECT_EQ(cpu_quota(root.path()), 4);
}

TEST(Devices, AnUnusableGpuNeverFallsBackToTheCpu) {
  const Gpus none{.problem = "the driver is too old"};
  EXPECT_EQ(choose_device(DeviceKind::kAuto, {.count = 2}, true), DeviceKind::kCuda);
  EXPECT_EQ(choose_device(DeviceKind::kAuto, none, false), DeviceKind::kCpu);
  EXPECT_EQ(choose_device(DeviceKind::kCpu, none, true), DeviceKind::kCpu);
  EXPECT_TRUE(
      refuses([&] { choose_device(DeviceKind::kAuto, none, true); }, {"too old", "device cpu"}));
  EXPECT_TRUE(refuses([&] { choose_device(DeviceKind::kCuda, none, false); }, {"too old"}));
}

TEST(Devices, SeesHardwareThatHasNoDriverButNotThatOfAContainersHost) {
  const Folder root;
  root.write("dev/nvidiactl", "");
  root.write("sys/bus/pci/devices/0/vendor", "0x10de\n");
  root.write("sys/bus/pci/devices/0/class", "0x040300\n");
  EXPECT_FALSE(has_nvidia_hardware(root.path())) << "an audio function";
  root.write("sys/bus/pci/devices/0/class", "0x030200\n");
  EXPECT_TRUE(has_nvidia_hardware(root.path()));
  root.write(".dockerenv", "");
  EXPECT_FALSE(has_nvidia_hardware(root.path()));
  root.write("dev/nvidia3", "");
  EXPECT_TRUE(has_nvidia_hardware(root.path()));
}

}  // namespace
}  // namespace tandem::test
