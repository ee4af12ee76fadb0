// usage: run|bare WORK [CALL stop|hang]
// A job without libtorch, with a timeout of 3 s. At its first CALL of MPI, the last rank's whole
// process stops, or the calling thread hangs. The end-to-end tests check how the job ends.
#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>

#include "support/job.h"
#include "tandem/disk_call.h"
#include "tandem/log.h"
#include "world_state.h"

namespace {

using namespace std::chrono_literals;

std::string faulty_call;
bool stops = false;

bool is_last() {
  const char* rank = std::getenv("OMPI_COMM_WORLD_RANK");
  const char* ranks = std::getenv("OMPI_COMM_WORLD_SIZE");
  return rank == nullptr || ranks == nullptr || std::stoi(rank) + 1 == std::stoi(ranks);
}

void hang() { std::this_thread::sleep_for(1h); }

void inject_fault(const char* call) {
  if (faulty_call != call || !is_last()) return;
  if (stops) kill(getpid(), SIGSTOP);
  hang();
}

/// Makes a stream a pipe that is full and that nobody reads.
void fill_pipe(int descriptor) {
  int ends[2] = {};
  if (pipe2(ends, O_NONBLOCK) != 0) throw tandem::Error("there is no pipe");
  while (write(ends[1], "x", 1) == 1) {
  }
  fcntl(ends[1], F_SETFL, 0);
  dup2(ends[1], descriptor);
}

void work(tandem::World& world, const std::string& what) {
  if (what == "throw") throw tandem::Error("the first cause");
  if (what == "throw-alone" && is_last()) throw tandem::Error("the first cause");
  if (what == "hang" || what == "throw-alone") hang();
  if (what == "full-stderr") {
    fill_pipe(STDERR_FILENO);
    if (is_last()) tandem::log::error("this holds the log's lock");
  }
  if (what == "full-stdout") {
    fill_pipe(STDOUT_FILENO);
    if (is_last()) std::puts(std::string(1 << 20, 'x').c_str());
    if (!is_last()) std::thread([] { std::puts(std::string(1 << 20, 'x').c_str()); }).detach();
  }
  auto& state = *world.state();
  if (what == "late-disk") {  // the wait reaches the timeout before the disk call does
    state.host().wait_in("the end of a save", [] {
      std::this_thread::sleep_for(300ms);
      const std::filesystem::path file = "draft";
      const tandem::DiskCall call("rename", file);
      hang();
    });
  }
  float value = 1;
  state.collective("the sum").sum(&value, 1, {});
  state.backend().drain();
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming)
extern "C" {

int MPI_Init_thread(int* argc, char*** argv, int required, int* provided) {
  inject_fault("MPI_Init_thread");
  return PMPI_Init_thread(argc, argv, required, provided);
}

int MPI_Comm_dup(MPI_Comm comm, MPI_Comm* copy) {
  inject_fault("MPI_Comm_dup");
  return PMPI_Comm_dup(comm, copy);
}

int MPI_Iprobe(int source, int tag, MPI_Comm comm, int* flag, MPI_Status* status) {
  inject_fault("MPI_Iprobe");
  return PMPI_Iprobe(source, tag, comm, flag, status);
}

int MPI_Barrier(MPI_Comm comm) {
  inject_fault("MPI_Barrier");
  return PMPI_Barrier(comm);
}

int MPI_Abort(MPI_Comm comm, int code) {
  inject_fault("MPI_Abort");
  return PMPI_Abort(comm, code);
}

int MPI_Finalize() {
  inject_fault("MPI_Finalize");
  return PMPI_Finalize();
}
}
// NOLINTEND(readability-identifier-naming)

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape): bare means just that
  using tandem::DeviceKind;
  if (argc != 3 && argc != 5) return 2;
  if (argc == 5) {
    faulty_call = argv[3];
    stops = argv[4] == std::string("stop");
  }
  const tandem::WorldOptions options{
      .device = tandem::test::uses_doubles() ? DeviceKind::kCuda : DeviceKind::kCpu, .timeout = 3s};
  const auto body = [&] {
    {
      tandem::World world(argc, argv, options);
      work(world, argv[2]);
    }
    if (argv[2] == std::string("linger") && is_last()) std::this_thread::sleep_for(13s);
    return 0;
  };
  return argv[1] == std::string("run") ? tandem::run(argc, argv, options.timeout, body) : body();
}
