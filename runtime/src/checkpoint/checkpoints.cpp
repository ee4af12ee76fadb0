#include "tandem/checkpoints.h"

#include <ATen/ATen.h>

#include <array>
#include <atomic>
#include <csignal>
#include <exception>
#include <sstream>
#include <utility>

#include "checkpoint/entries.h"
#include "checkpoint/folder_lock.h"
#include "checkpoint/staging.h"
#include "engine/engine_state.h"
#include "output_file.h"
#include "tandem/log.h"

namespace tandem {
namespace detail {
namespace {

namespace fs = std::filesystem;

// No user's name has a slash.
constexpr const char* kRandom = "tandem/random";
// What the generators' states, the loss scale and short strings take of a snapshot.
constexpr std::int64_t kSmallEntries = 1 << 16;

std::atomic<bool> signalled = false;

// It is never taken back: a second signal must not kill a job that is on its way out.
void handle_stop_signal() {
  struct sigaction action = {};
  action.sa_handler = [](int) { signalled = true; };
  action.sa_flags = SA_RESTART;
  sigaction(SIGUSR1, &action, nullptr);
}

void check(const fs::path& folder, const CheckpointOptions& options) {
  if (folder.empty()) throw Error("the folder's path is empty");
  if (options.keep < 0) throw Error("keep is ", options.keep, "; use 1 or more, or 0 for all");
  for (const auto& [name, content] : options.files) check_file_name(name);
  Manifest{.settings = options.settings}.text();  // refuses now what a save would
}

}  // namespace

class CheckpointsState {
 public:
  CheckpointsState(std::shared_ptr<WorldState> world, const fs::path& folder,
                   CheckpointOptions options)
      : world_(std::move(world)),
        folder_(folder.empty() ? folder : fs::absolute(folder)),
        settings_(options.settings),
        pins_ahead_(options.pin_ahead && world_->device_kind() == DeviceKind::kCuda) {
    if (options.stop_on_signal) handle_stop_signal();
    on_disk("Checkpoints", [&] {
      check(folder, options);
      if (world_->rank() != 0) return;
      make_folder(folder_.path());
      lock_ = std::make_unique<FolderLock>(folder_.path());
      folder_.sweep();
    });
    const auto token = world_->host().broadcast("Checkpoints", lock_ ? lock_->token() : "");
    on_disk("Checkpoints", [&] { FolderLock::check_shared(folder_.path(), token); });
    must_resume_ = !listed_by_first_rank([&] { return own_checkpoints(); }).empty();
    writer_ =
        std::make_unique<Writer>(*world_, folder_, token, options.keep, std::move(options.files));
    entries_.emplace(kRandom, random_entry(kRandom, *world_));
  }

  ~CheckpointsState() {
    if (std::uncaught_exceptions() > exceptions_at_start_ || world_->host().diverged()) {
      // Pinning may be waiting for the device, and that for a rank that has failed.
      staging_->stop();
      if (pins_ahead_) world_->retire(staging_);
      return;
    }
    try {
      writer_->wait();
      writer_->close();
    } catch (const std::exception& error) {
      abort_job(error.what());
    }
  }
  CheckpointsState(const CheckpointsState&) = delete;
  CheckpointsState& operator=(const CheckpointsState&) = delete;

  NamedEngines& engines() { return engines_; }
  void wait() { writer_->wait(); }

  void add(const std::string& name, Entry entry) {
    if (name.empty() || name.find('/') != std::string::npos)
      throw Error("[Checkpoints] cannot track '", name, "'; use a name without a slash");
    const auto [added, is_new] = entries_.emplace(name, std::move(entry));
    if (!is_new) throw Error("[Checkpoints] '", name, "' is tracked already; use another name");
    expected_bytes_ += added->second.bytes;
    if (expects_saves_) expect_saves();
  }

  /// For the calls that a job does not make if it only loads weights.
  void expect_saves() {
    expects_saves_ = true;
    if (pins_ahead_) staging_->pin_ahead(expected_bytes_);
  }

  void save(std::int64_t step) {
    for (const auto& [name, engine] : engines_) engine->settle("Checkpoints::save");
    wait();
    if (must_resume_) {
      throw Error(
          "[Checkpoints] '", folder_.path().string(),
          "' holds checkpoints of an earlier run; call resume first, or use another folder");
    }
    if (step < newest_)
      throw Error("[Checkpoints] cannot save step ", step, "; use ", newest_, " or more");

    Manifest manifest{.step = step, .ranks = world_->size(), .settings = settings_};
    for (const auto& [name, entry] : entries_) manifest.entries[name] = entry.kind;
    Snapshot snapshot(*world_, std::move(manifest));
    world_->host().all_or_none("Checkpoints::save", [&] {
      for (const auto& [name, entry] : entries_) entry.save(snapshot);
    });
    world_->host().require_same("Checkpoints::save", snapshot.describe());
    Part part;
    world_->host().all_or_none("Checkpoints::save",
                               [&] { part = std::move(snapshot).take(staging_); });
    writer_->start(std::move(part));
    newest_ = step;
  }

  std::optional<std::int64_t> resume(ResumeOptions options) {
    for (const auto& [name, engine] : engines_) engine->settle("resume");
    wait();
    auto paths = listed_by_first_rank([&] { return own_checkpoints(); });
    const bool is_own = !paths.empty();
    if (!is_own && !options.from.empty())
      paths = listed_by_first_rank([&] { return find_checkpoints(fs::absolute(options.from)); });
    if (paths.empty()) return std::nullopt;
    // A run that began with another's weights is, once it has saved, resumed like any other.
    if (is_own && !options.from.empty()) options.weights_only = false;
    const bool is_new_run = !is_own && options.weights_only;

    std::vector<std::string> faults;
    const auto stored = first_whole(paths, faults);
    Restore restore(*world_, *stored, options);
    on_disk("resume", [&] {
      if (!is_new_run) compare_settings(restore);
      plan(restore, stored->path().string());
    });
    on_disk("resume", [&] {
      for (std::size_t i = 0; i < faults.size() && world_->rank() == 0; ++i) {
        // Left in the list, it would count as newer than what is saved next.
        const auto aside = is_own ? CheckpointFolder::set_aside(paths[i]) : paths[i];
        log::warning(concat("[resume] ", faults[i], ". Falling back to '", stored->path().string(),
                            "'; the damaged one is kept as '", aside.string(), "'"));
      }
    });
    restore.carry_out();
    must_resume_ = false;
    newest_ = is_own ? stored->manifest().step : 0;
    return is_new_run ? 0 : stored->manifest().step;
  }

  bool stop_requested() {
    expect_saves();
    std::array<std::uint8_t, 2> flags = {signalled.exchange(false), writer_->has_failed()};
    world_->host().merge_flags("Checkpoints::stop_requested", flags);
    if (flags[1] != 0) {
      if (flags[0] != 0) signalled = true;  // for a trainer that goes on
      wait();
    }
    return flags[0] != 0;
  }

 private:
  std::function<void()> excused(const std::function<void()>& work) {
    return [this, work] {
      const auto excuse = world_->excuse();
      work();
    };
  }
  void on_disk(const char* call, const std::function<void()>& work) {
    world_->host().all_or_none(call, excused(work));
  }

  std::vector<fs::path> own_checkpoints() const {
    std::vector<fs::path> paths;
    for (const auto& item : folder_.list()) paths.push_back(item.path);
    return paths;
  }

  // Hosts may see a folder's changes at different times.
  std::vector<fs::path> listed_by_first_rank(const std::function<std::vector<fs::path>()>& list) {
    std::string joined;
    on_disk("resume", [&] {
      if (world_->rank() != 0) return;
      for (const auto& path : list()) joined.append(path).push_back('\0');
    });
    std::istringstream names(world_->host().broadcast("resume", joined));
    std::vector<fs::path> paths;
    for (std::string name; std::getline(names, name, '\0');) paths.emplace_back(name);
    return paths;
  }

  /// Adds to `faults` what is wrong with each one before it.
  std::unique_ptr<StoredCheckpoint> first_whole(const std::vector<fs::path>& paths,
                                                std::vector<std::string>& faults) {
    for (const auto& path : paths) {
      std::unique_ptr<StoredCheckpoint> stored;
      std::uint8_t may_be_whole = 0;
      const auto open = [&] {
        try {
          stored = std::make_unique<StoredCheckpoint>(path);
          stored->verify(world_->rank(), world_->size());
        } catch (const std::exception& error) {
          may_be_whole = dynamic_cast<const CannotRead*>(&error) != nullptr ||
                         dynamic_cast<const Error*>(&error) == nullptr;
          throw;
        }
      };
      auto fault = world_->host().first_failure("resume", excused(open));
      if (fault.empty()) return stored;
      world_->host().merge_flags("resume", {&may_be_whole, 1});
      if (may_be_whole != 0) throw Error("[resume] ", fault);
      faults.push_back(std::move(fault));
    }
    std::string all;
    for (const auto& fault : faults) all += (all.empty() ? "" : "; ") + fault;
    throw Error("[resume] no checkpoint is whole: ", all, ". To start anew, use another folder");
  }

  void compare_settings(Restore& restore) const {
    auto then = restore.manifest().settings;
    for (const auto& [name, now] : settings_) restore.compare(name, then[name], now);
  }

  void plan(Restore& restore, const std::string& path) {
    const auto& manifest = restore.manifest();
    std::vector<const Entry*> wanted;
    for (const auto& [name, entry] : entries_) {
      if (restore.weights_only() && entry.kind != kEngineKind) continue;
      const auto saved = manifest.entries.find(name);
      if (saved == manifest.entries.end() || saved->second != entry.kind) {
        throw Error("'", path, "' has no ", entry.kind, " '", name, "'",
                    restore.weights_only() ? "" : "; to load the weights alone, set weights_only");
      }
      wanted.push_back(&entry);
    }
    for (const auto& [name, kind] : manifest.entries) {
      if (restore.weights_only() || entries_.contains(name)) continue;
      throw Error(
          "'", path, "' has ", kind, " '", name,
          "', which is not tracked; track it, or set weights_only to load the weights alone");
    }
    for (const auto* entry : wanted) entry->compare(restore);
    restore.check_changes();
    for (const auto* entry : wanted) entry->restore(restore);
  }

  std::shared_ptr<WorldState> world_;
  CheckpointFolder folder_;
  Texts settings_;
  bool pins_ahead_;
  int exceptions_at_start_ = std::uncaught_exceptions();
  std::unique_ptr<FolderLock> lock_;
  std::map<std::string, Entry> entries_;
  NamedEngines engines_;
  bool must_resume_ = false;
  std::int64_t newest_ = 0;
  bool expects_saves_ = false;
  std::int64_t expected_bytes_ = kSmallEntries;
  std::shared_ptr<Staging> staging_ = std::make_shared<Staging>(world_->backend());
  std::unique_ptr<Writer> writer_;
};

}  // namespace detail

Checkpoints::Checkpoints(World& world, const std::filesystem::path& folder,
                         CheckpointOptions options)
    : state_(
          std::make_unique<detail::CheckpointsState>(world.state(), folder, std::move(options))) {}

Checkpoints::~Checkpoints() = default;

void Checkpoints::track(const std::string& name, Engine& engine) {
  engine.state().check_idle("Checkpoints::track");
  state_->add(name, detail::engine_entry(name, engine.state()));
  state_->engines().emplace_back(name, &engine.state());
}

void Checkpoints::track(const std::string& name, torch::optim::Optimizer& optimizer) {
  state_->add(name, detail::optimizer_entry(name, optimizer, state_->engines()));
  state_->expect_saves();
}

void Checkpoints::track(const std::string& name, torch::optim::LRScheduler& scheduler) {
  state_->add(name, detail::scheduler_entry(name, scheduler));
}

void Checkpoints::track(const std::string& name, DataLoader& loader) {
  state_->add(name, detail::loader_entry(name, loader));
}

void Checkpoints::track(const std::string& name, std::int64_t& value) {
  track(name, at::from_blob(&value, {}, at::kLong));
}

void Checkpoints::track(const std::string& name, double& value) {
  track(name, at::from_blob(&value, {}, at::kDouble));
}

void Checkpoints::track(const std::string& name, std::string& value) {
  state_->add(name, detail::text_entry(name, value));
}

void Checkpoints::track(const std::string& name, const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.layout() != at::kStrided || detail::Unit::owner_of(tensor)) {
    throw Error("[Checkpoints] '", name, "' is undefined, not dense, or an engine's parameter");
  }
  state_->add(name, detail::tensor_entry(name, tensor));
}

void Checkpoints::track(const std::string& name, const at::Tensor& slice,
                        const NamedParameter& parameter) {
  if (!slice.defined() || slice.numel() != parameter.end - parameter.begin) {
    throw Error("[Checkpoints] '", name, "' does not have the ", parameter.end - parameter.begin,
                " elements of the slice of '", parameter.name, "'");
  }
  state_->add(name, detail::slice_entry(name, slice, parameter, state_->engines()));
  state_->expect_saves();
}

std::optional<std::int64_t> Checkpoints::resume(const ResumeOptions& options) {
  return state_->resume(options);
}

void Checkpoints::save(std::int64_t step) { state_->save(step); }
void Checkpoints::wait() { state_->wait(); }
bool Checkpoints::stop_requested() { return state_->stop_requested(); }

}  // namespace tandem
