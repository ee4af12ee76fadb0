#include "checkpoint/writer.h"

#include <csignal>
#include <system_error>
#include <tuple>
#include <utility>

#include "failure.h"
#include "io/checksum.h"
#include "io/output_file.h"

namespace tandem::detail {
namespace {

constexpr std::size_t kWriteChunk = 4 << 20;
// A rank's report is its manifest, or this character and the cause of its failure.
constexpr char kFailed = '!';

// Past a limit on the size of files, a write then fails rather than ending the process.
void block_file_size_signal() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGXFSZ);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

}  // namespace

Writer::Writer(WorldState& world, CheckpointFolder folder, std::string token,
               std::function<void()> prune, Texts attached)
    : world_(world),
      folder_(std::move(folder)),
      token_(std::move(token)),
      prune_(std::move(prune)),
      attached_(std::move(attached)),
      channel_(world.host().open_side_channel("Checkpoints")) {}

Writer::~Writer() {
  if (!thread_.joinable()) return;
  channel_->cancel();
  thread_.join();
  std::ignore = channel_.release();
  world_.retire(part_.memory);  // the device may still be copying into it
}

void Writer::start(Part part) {
  auto hold = std::move(part.hold);
  part_ = std::move(part);
  draft_ = folder_.draft(concat(token_, "-", ++saves_));
  std::promise<void> written;
  const auto is_written = written.get_future();
  world_.host().wait_in("the start of a save", [&] {
    try {
      thread_ = std::thread(&Writer::run, this, std::move(hold), std::move(written));
      if (!part_.live) return;
      is_written.wait();
    } catch (const std::system_error&) {
      run({}, {});  // the memory may not even suffice for a thread's stack
    }
    part_.live = nullptr;
  });
}

void Writer::wait() {
  world_.host().wait_in("the end of a save", [this] {
    if (thread_.joinable()) thread_.join();
  });
  const auto step = std::exchange(part_, {}).manifest.step;
  if (failed_.exchange(false))
    throw Error("[Checkpoints] step ", step, " was not saved: ", failure_);
}

void Writer::close() {
  world_.host().wait_in("the end of its Checkpoints", [this] { channel_->close(); });
}

void Writer::run(std::shared_ptr<void> hold, std::promise<void> written) {
  block_file_size_signal();
  try {
    const auto report = write_part();
    hold.reset();  // the next step need not wait for the other ranks' disks
    written.set_value();
    failure_ =
        channel_->consult(report, [this](const auto& reports) { return commit_parts(reports); });
  } catch (...) {
    failure_ = cause_of(std::current_exception());
  }
  failed_ = !failure_.empty();
}

std::string Writer::write_part() try {
  world_.backend().enter_thread();
  // Polled, so that a device that is stuck cannot keep the job from stopping.
  while (!part_.copied->reached() && !channel_->cancelled())
    std::this_thread::sleep_for(std::chrono::milliseconds(1));

  const auto paused = world_.pause_timeout();
  auto& files = part_.manifest.files;
  make_folder(draft_);
  const auto own = Manifest::part_name(world_.rank());
  files[own] = write(own, [this](const ByteSink& sink) {
    sink(part_.header);
    for (const auto piece : part_.data) sink(piece);
    if (part_.live) part_.live(sink);
  });
  if (world_.rank() == 0 && !attached_.empty()) {
    const auto inner = draft_ / Manifest::kAttached;
    make_folder(inner.parent_path());
    for (const auto& attached : attached_) {
      const auto path = concat(Manifest::kAttached, attached.first);
      files[path] = write(path, [&](const ByteSink& sink) { sink(attached.second); });
    }
    sync_folder(inner);
  }
  return part_.manifest.text();
} catch (...) {
  return concat(kFailed, "rank ", world_.rank(), ": ", cause_of(std::current_exception()));
}

Manifest::File Writer::write(const std::string& name, const ByteSource& source) const {
  OutputFile file(draft_ / name);
  Checksum checksum;
  source([&](std::string_view piece) {
    for (std::size_t start = 0; start < piece.size(); start += kWriteChunk) {
      if (channel_->cancelled()) throw Error("it was cancelled");
      checksum.add(piece.substr(start, kWriteChunk));
      file.append(piece.substr(start, kWriteChunk));
    }
  });
  file.finish();
  return {file.size(), checksum.digits()};
}

std::string Writer::commit_parts(const std::vector<std::string>& reports) {
  const auto paused = world_.pause_timeout();
  try {
    Manifest manifest = part_.manifest;
    manifest.tensors.clear();
    for (const auto& report : reports) {
      if (report.starts_with(kFailed)) throw Error(report.substr(1));
      manifest.merge(Manifest::parse(report));
    }
    const auto text = manifest.text();
    Manifest::parse(text).check_complete();  // what could not be read again is not committed
    write_file(draft_ / Manifest::kName, text);
    folder_.commit(draft_, manifest.step);
  } catch (...) {
    folder_.sweep();
    return cause_of(std::current_exception());
  }
  prune_();
  return "";
}

}  // namespace tandem::detail
