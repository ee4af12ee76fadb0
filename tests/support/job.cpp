#include "support/job.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <iostream>
#include <string_view>

#include "devices.h"

namespace tandem::test {
namespace {

constexpr int kSkipped = 77;  // as CTest is told

World* the_world = nullptr;
int cases_asked_for = 0;

class RankListener final : public testing::EmptyTestEventListener {
  void OnTestPartResult(const testing::TestPartResult& result) override {
    if (result.failed() && world().rank() != 0)
      std::cerr << "rank " << world().rank() << ": " << result << '\n';
  }
  void OnTestEnd(const testing::TestInfo& /*test*/) override {
    for (const auto& violation : take_violations()) ADD_FAILURE() << violation;
  }
};

// NCCL refuses two ranks on one GPU, unless it takes them for ranks of different hosts.
bool make_room_on_gpus(int rank, int ranks) {
  const int gpus = detail::find_gpus().count;
  if (gpus == 1 && ranks > 1) {
    setenv("NCCL_HOSTID", ("tandem-test-" + std::to_string(rank)).c_str(), 1);
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv("NCCL_IB_DISABLE", "1", 1);
  }
  return gpus == 1 || gpus >= ranks;
}

int run_tests(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  WorldOptions options{.device = uses_doubles() ? DeviceKind::kCuda : DeviceKind::kCpu,
                       .threads = 1,
                       .timeout = std::chrono::seconds(120)};
  for (int i = 1; i < argc; ++i) {
    const std::string_view flag = argv[i];
    if (flag == "--device=cuda") {
      options.device = DeviceKind::kCuda;
    } else if (flag.starts_with("--cases=")) {
      cases_asked_for = std::stoi(std::string(flag.substr(8)));
    } else {
      throw Error("unknown flag ", flag, "; use --device=cuda, --cases=N or GoogleTest's flags");
    }
  }
  int rank = 0;
  int ranks = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  if (options.device == DeviceKind::kCuda && !make_room_on_gpus(rank, ranks)) {
    if (rank == 0) std::cout << "skipped: no GPUs for " << ranks << " ranks\n" << std::flush;
    MPI_Barrier(MPI_COMM_WORLD);
    return kSkipped;
  }

  auto& listeners = testing::UnitTest::GetInstance()->listeners();
  if (rank != 0) delete listeners.Release(listeners.default_result_printer());
  listeners.Append(new RankListener);
  int status = 0;
  {
    World world(MPI_COMM_WORLD, options);
    the_world = &world;
    status = RUN_ALL_TESTS();
    the_world = nullptr;
  }
  for (const auto& violation : take_violations()) throw Error(violation);
  return status;
}

}  // namespace

World& world() { return *the_world; }

int case_count(int usual) { return cases_asked_for > 0 ? cases_asked_for : usual; }

}  // namespace tandem::test

int main(int argc, char** argv) {
  return tandem::run(argc, argv, [&] { return tandem::test::run_tests(argc, argv); });
}
