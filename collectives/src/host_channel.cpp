#include "host_channel.h"

#include <array>
#include <numeric>
#include <sstream>
#include <utility>

#include "failure.h"
#include "hash.h"
#include "tandem/error.h"

namespace tandem::detail {
namespace {

// Calls a nonblocking collective and waits for it.
template <typename Call, typename... Arguments>
void call_and_await(const char* name, Call call, Arguments... arguments) {
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(call(arguments..., &request), name);
  await({&request, 1});
}

}  // namespace

HostChannel::HostChannel(MPI_Comm parent, Journal& journal, Watchdog& watchdog)
    : mpi_(parent), journal_(journal), watchdog_(watchdog) {}

const std::string& HostChannel::begin(std::string_view operation) {
  if (mpi_.comm() == MPI_COMM_NULL) {
    throw Error("[", operation, "] the World has been destroyed; it must outlive what uses it");
  }
  const std::string& name = journal_.add(operation);
  const Watchdog::Wait wait(watchdog_, name);
  if (same_everywhere(journal_.hash())) {
    journal_.trim();
    return name;
  }
  diverged_ = true;
  const auto difference = journal_.compare(broadcast_text(journal_.serialize()));
  const auto message = first_nonempty(difference ? describe(*difference, rank(), 0) : "");
  if (!message.empty()) throw Error(message);
  throw Error("[World] the ranks went different ways long before '", name, "'");
}

void HostChannel::agree(std::string_view operation) { begin(operation); }

std::vector<std::string> HostChannel::all_gather(std::string_view operation,
                                                 const std::string& text) {
  const Watchdog::Wait wait(watchdog_, begin(operation));
  return gather_texts(text);
}

std::string HostChannel::broadcast(std::string_view operation, std::string text) {
  const Watchdog::Wait wait(watchdog_, begin(operation));
  return broadcast_text(std::move(text));
}

void HostChannel::merge_flags(std::string_view operation, std::span<std::uint8_t> flags) {
  const Watchdog::Wait wait(watchdog_, begin(operation));
  if (size() == 1 || flags.empty()) return;
  call_and_await("MPI_Iallreduce", MPI_Iallreduce, MPI_IN_PLACE, flags.data(),
                 static_cast<int>(flags.size()), MPI_UINT8_T, MPI_BOR, mpi_.comm());
}

void HostChannel::require_same(std::string_view operation, const std::vector<std::string>& lines) {
  const Watchdog::Wait wait(watchdog_, begin(operation));
  std::string text;
  for (const auto& line : lines) text.append(line).push_back('\0');
  if (same_everywhere(hash_bytes(text))) return;

  std::istringstream first_rank(broadcast_text(text));
  std::string difference;
  for (std::size_t i = 0; i <= lines.size() && difference.empty(); ++i) {
    std::string theirs;
    if (!std::getline(first_rank, theirs, '\0')) theirs = "nothing more";
    const std::string ours = i < lines.size() ? lines[i] : "nothing more";
    if (ours != theirs)
      difference = concat("rank 0 has ", theirs, ", but rank ", rank(), " has ", ours);
  }
  throw Error("[", operation, "] the ranks differ: ", first_nonempty(difference));
}

std::string HostChannel::first_failure(std::string_view operation,
                                       const std::function<void()>& work) {
  std::string cause;
  try {
    work();
  } catch (...) {
    cause = cause_of(std::current_exception());
    if (cause.empty()) cause = "an exception without a message";
  }
  const Watchdog::Wait wait(watchdog_, begin(operation));
  return first_nonempty(cause);
}

void HostChannel::all_or_none(std::string_view operation, const std::function<void()>& work) {
  const auto cause = first_failure(operation, work);
  if (!cause.empty())
    throw Error(cause.starts_with('[') ? cause : concat("[", operation, "] ", cause));
}

void HostChannel::wait_in(std::string_view operation, const std::function<void()>& wait) {
  const Watchdog::Wait waiting(watchdog_, begin(operation));
  wait();
}

std::unique_ptr<SideChannel> HostChannel::open_side_channel(std::string_view operation) {
  const Watchdog::Wait wait(watchdog_, begin(operation));
  return std::make_unique<SideChannel>(mpi_.comm());
}

bool HostChannel::same_everywhere(std::uint64_t value) {
  if (size() == 1) return true;
  std::array bits = {value, ~value};
  call_and_await("MPI_Iallreduce", MPI_Iallreduce, MPI_IN_PLACE, bits.data(), 2, MPI_UINT64_T,
                 MPI_BOR, mpi_.comm());
  return (bits[0] & bits[1]) == 0;
}

std::vector<std::string> HostChannel::gather_texts(const std::string& text) {
  const int length = static_cast<int>(text.size());
  std::vector<int> lengths(size());
  call_and_await("MPI_Iallgather", MPI_Iallgather, &length, 1, MPI_INT, lengths.data(), 1, MPI_INT,
                 mpi_.comm());
  std::vector<int> starts(size());
  std::exclusive_scan(lengths.begin(), lengths.end(), starts.begin(), 0);
  std::string joined(starts.back() + lengths.back(), '\0');
  call_and_await("MPI_Iallgatherv", MPI_Iallgatherv, text.data(), length, MPI_BYTE, joined.data(),
                 lengths.data(), starts.data(), MPI_BYTE, mpi_.comm());
  std::vector<std::string> texts(size());
  for (int i = 0; i < size(); ++i) texts[i] = joined.substr(starts[i], lengths[i]);
  return texts;
}

std::string HostChannel::broadcast_text(std::string text) {
  int length = static_cast<int>(text.size());
  call_and_await("MPI_Ibcast", MPI_Ibcast, &length, 1, MPI_INT, 0, mpi_.comm());
  text.resize(length);
  call_and_await("MPI_Ibcast", MPI_Ibcast, text.data(), length, MPI_BYTE, 0, mpi_.comm());
  return text;
}

std::string HostChannel::first_nonempty(const std::string& text) {
  for (auto& each : gather_texts(text)) {
    if (!each.empty()) return each;
  }
  return "";
}

}  // namespace tandem::detail
