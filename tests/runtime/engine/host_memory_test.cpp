// Finding too little host memory before the system does. A folder stands for /proc and /sys.
#include "device/host_memory.h"

#include <limits>

#include "device/available_memory.h"
#include "io/text.h"
#include "support/folder.h"
#include "support/short_run.h"

namespace tandem::test {
namespace {

using detail::available_memory;

void write_meminfo(const Folder& root, std::int64_t kibibytes) {
  root.write("proc/meminfo", detail::concat("MemTotal:  99999999 kB\nMemFree:  1 kB\n",
                                            "MemAvailable:    ", kibibytes, " kB\n"));
}

TEST(AvailableMemory, IsWhatTheSystemSaysAndWithoutThatUnlimited) {
  const Folder root;
  EXPECT_EQ(available_memory(root.path()).bytes, std::numeric_limits<std::int64_t>::max());
  write_meminfo(root, 1000);
  EXPECT_EQ(available_memory(root.path()).bytes, 1024000);
  EXPECT_EQ(available_memory(root.path()).limit, "MemAvailable");
  EXPECT_NE(available_memory("/").limit, "");
}

TEST(AvailableMemory, IsLimitedByAnyCgroupAboveAndCountsCachedFilesAsFree) {
  const Folder root;
  write_meminfo(root, 1000);
  root.write("proc/self/cgroup", "0::/jobs/job:7/task\n");
  root.write("sys/fs/cgroup/jobs/job:7/task/memory.max", "max\n");
  root.write("sys/fs/cgroup/jobs/memory.max", "5000000\n");
  EXPECT_EQ(available_memory(root.path()).bytes, 1024000);

  const auto limit = root.write("sys/fs/cgroup/jobs/job:7/memory.max", "9000\n");
  root.write("sys/fs/cgroup/jobs/job:7/memory.current", "8000\n");
  root.write("sys/fs/cgroup/jobs/job:7/memory.stat",
             "anon 4000\nfile 4000\nshmem 1000\ninactive_file 2500\nactive_file 500\n");
  EXPECT_EQ(available_memory(root.path()).bytes, 4000);
  EXPECT_EQ(available_memory(root.path()).limit, limit.string());
  root.write("sys/fs/cgroup/jobs/job:7/memory.current", "20000\n");
  EXPECT_EQ(available_memory(root.path()).bytes, 0);
}

TEST(AvailableMemory, ReadsVersion1InAContainerThatSeesItsCgroupAsTheTopmost) {
  const Folder root;
  root.write("proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:/docker/abc\nnonsense\n");
  root.write("sys/fs/cgroup/memory/other/memory.limit_in_bytes", "1\n");
  root.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "9000\n");
  root.write("sys/fs/cgroup/memory/memory.usage_in_bytes", "8000\n");
  root.write("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 2000\n");
  EXPECT_EQ(available_memory(root.path()).bytes, 3000);
}

class HostMemoryLimit : public testing::Test {
 protected:
  void TearDown() override { host.measure(); }

  void give_each_rank(std::int64_t kibibytes) {
    write_meminfo(root, kibibytes * world().state()->placement().local_size);
    host.measure(root.path());
  }

  Folder root;
  detail::HostMemory& host = detail::HostMemory::of(*world().state());
};

TEST_F(HostMemoryLimit, EachRankOfAHostGetsAnEqualPart) {
  const Engine engine(world(), {.offload = Offload::kOptimizer});
  give_each_rank(1024);
  auto first = host.allocate(3 << 16, at::kFloat, "the first");
  EXPECT_EQ(first.count_nonzero().item<std::int64_t>(), 0);
  EXPECT_TRUE(detail::is_offloaded(first.narrow(0, 5, 5)));
  EXPECT_FALSE(detail::is_offloaded(first.clone()));
  EXPECT_TRUE(refuses([&] { host.allocate(1 << 18, at::kBFloat16, "the second"); },
                      {"too little host memory", "0.5 MiB more for the second", "may have 1.0 MiB",
                       "MemAvailable", "--state-dtype bf16"}));
  first.reset();
  EXPECT_NO_THROW(host.allocate(1 << 18, at::kFloat, "the second"));
}

TEST_F(HostMemoryLimit, TheErrorAdvisesOnlyWhatWouldHelp) {
  const Engine engine(world(), {.compute_dtype = at::kBFloat16,
                                .offload = Offload::kOptimizer,
                                .state_dtype = at::kBFloat16});
  give_each_rank(1);
  const bool is_cpu = world().device_kind() == DeviceKind::kCpu;
  EXPECT_TRUE(refuses([&] { host.require(1 << 20, "it"); },
                      {is_cpu ? "more hosts. On CPU ranks offloading gains nothing"
                              : "more hosts, or do not offload"}));
}

TEST_F(HostMemoryLimit, WhatOthersHaveTakenSinceCountsToo) {
  give_each_rank(4096);
  write_meminfo(root, 1024);
  EXPECT_TRUE(refuses([&] { host.require(2 << 20, "it"); }, {"MemAvailable leaves 1.0 MiB"}));
}

TEST_F(HostMemoryLimit, MasterWeightsOrStateThatDoNotFitAreAnErrorBeforeAnyForward) {
  const auto mebibyte_layer = [] {
    auto layer = dense_layer();
    layer->add("large", {world().size(), 1 << 18});
    return layer;
  };
  Engine engine(world(), {.offload = Offload::kOptimizer});
  Net net(&engine, false, at::kFloat);
  give_each_rank(2500);
  net.push(mebibyte_layer());
  engine.attach(net);
  const auto before = host.allocated();
  const auto slices = engine.parameters();
  EXPECT_TRUE(refuses([&] { one_adamw(slices); }, {"2.0 MiB more for optimizer state"}));
  EXPECT_TRUE(refuses([&] { one_own_adam(slices); }, {"2.0 MiB more for optimizer state"}));
  EXPECT_EQ(host.allocated(), before);
  const SGD fits(slices, {.momentum = 0.9});
  EXPECT_TRUE(refuses([&] { SGD(slices, {.momentum = 0.9}); }, {"1.0 MiB more"}));

  Engine second(world(), {.offload = Offload::kOptimizer});
  give_each_rank(512);
  EXPECT_TRUE(refuses([&] { second.shard(mebibyte_layer()); }, {"more for master weights"}));
}

}  // namespace
}  // namespace tandem::test
