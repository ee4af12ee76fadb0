#include "tandem/checkpoints.h"

#include <ATen/ATen.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <exception>
#include <set>
#include <utility>

#include "checkpoint/base.h"
#include "checkpoint/engine_record.h"
#include "checkpoint/entries.h"
#include "checkpoint/finder.h"
#include "checkpoint/folder_lock.h"
#include "checkpoint/retention.h"
#include "checkpoint/staging.h"
#include "device/host_memory.h"
#include "engine/state_dict.h"
#include "io/output_file.h"

namespace tandem {
namespace detail {
namespace {

namespace fs = std::filesystem;

// It cannot clash, since tracked names have no slash.
constexpr const char* kRandom = "tandem/random";
// The bytes that the generators' states, the loss scale and short strings take in a snapshot.
constexpr std::int64_t kSmallEntries = 1 << 16;

std::atomic<bool> stop_signalled = false;

// The handler is never removed: a second signal must not kill a job that is already stopping.
void handle_stop_signal() {
  struct sigaction action = {};
  action.sa_handler = [](int) { stop_signalled = true; };
  action.sa_flags = SA_RESTART;
  sigaction(SIGUSR1, &action, nullptr);
}

void check_options(const fs::path& folder, const CheckpointOptions& options) {
  if (folder.empty()) throw Error("the folder's path is empty");
  if (const int keep = options.keep.value_or(0); keep < 0)
    throw Error("keep is ", keep, "; use 1 or more, or 0 for all");
  for (const auto& [name, content] : options.files) check_file_name(name);
  Manifest{.settings = options.settings}.text();  // throws now if a save would
}

// The one of `prefixes` that `name` is, or starts with before a dot; null if there is none.
const std::string* find_prefix(const std::vector<std::string>& prefixes, const std::string& name) {
  const auto found = std::ranges::find_if(prefixes, [&](const std::string& prefix) {
    return name == prefix || name.starts_with(prefix + ".");
  });
  return found != prefixes.end() ? &*found : nullptr;
}

}  // namespace

class CheckpointsState {
 public:
  CheckpointsState(std::shared_ptr<WorldState> world, const fs::path& folder,
                   CheckpointOptions options)
      : world_(std::move(world)),
        folder_(folder.empty() ? folder : fs::absolute(folder)),
        finder_(*world_),
        retention_(folder_, options.keep),
        settings_(options.settings),
        pins_ahead_(options.pin_ahead && world_->device_kind() == DeviceKind::kCuda) {
    if (options.stop_on_signal) handle_stop_signal();
    finder_.on_disk("Checkpoints", [&] {
      check_options(folder, options);
      if (world_->rank() != 0) return;
      check_outside_checkpoints(folder_.path());
      make_folder(folder_.path());
      lock_ = std::make_unique<FolderLock>(folder_.path());
      folder_.sweep();
    });
    const auto token = world_->host().broadcast("Checkpoints", lock_ ? lock_->token() : "");
    finder_.on_disk("Checkpoints", [&] { FolderLock::check_shared(folder_.path(), token); });
    must_resume_ = !own_checkpoints().empty();
    writer_ = std::make_unique<Writer>(
        *world_, folder_, token, [this] { retention_.prune(); }, std::move(options.files));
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
  void wait() try {
    writer_->wait();
    best_before_save_ = best_;
  } catch (...) {
    best_ = best_before_save_;  // a checkpoint that was not saved cannot be the best
    throw;
  }

  void add(const std::string& name, Entry entry) {
    if (name.empty() || name.find('/') != std::string::npos)
      throw Error("[Checkpoints] cannot track '", name, "'; use a name without a slash");
    const auto [added, is_new] = entries_.emplace(name, std::move(entry));
    if (!is_new) throw Error("[Checkpoints] '", name, "' is tracked already; use another name");
    expected_bytes_ += added->second.bytes;
    if (expects_saves_) expect_saves();
  }

  /// Follows the calls that a job does not make if it only loads weights.
  void expect_saves() {
    expects_saves_ = true;
    if (pins_ahead_) staging_->pin_ahead(expected_bytes_);
  }

  void save(std::int64_t step, bool is_best) {
    for (const auto& [name, engine] : engines_) engine.check_between_steps("Checkpoints::save");
    wait();
    if (must_resume_) {
      throw Error(
          "[Checkpoints] '", folder_.path().string(),
          "' holds checkpoints of an earlier run; call resume first, or use another folder");
    }
    if (step < newest_)
      throw Error("[Checkpoints] cannot save step ", step, "; use ", newest_, " or more");

    Manifest manifest{
        .step = step, .ranks = world_->size(), .settings = settings_, .keep = retention_.keep()};
    for (const auto& [name, engine] : engines_)
      manifest.engines[name] = record_engine(engine).texts();
    manifest.best = is_best ? std::optional(step) : best_;
    manifest.bases = describe_bases("Checkpoints::save");
    if (!manifest.bases.empty()) manifest.version = Manifest::kVersionWithBases;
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
    if (is_best) best_ = step;
    newest_ = step;
  }

  std::optional<std::int64_t> resume(ResumeOptions options) {
    for (const auto& [name, engine] : engines_) engine.check_between_steps("resume");
    wait();
    if (options.best && !options.weights_only)
      throw Error(
          "[resume] best needs weights_only, since a run goes on from its newest checkpoint");
    rolled_back_ = false;
    auto paths = own_checkpoints();
    const bool is_own = !paths.empty();
    if (!is_own && !options.from.empty())
      paths = finder_.list([&] { return find_checkpoints(fs::absolute(options.from)); });
    if (paths.empty() && options.best)
      throw Error("[resume] '", folder_.path().string(), "' has no checkpoint, so no best one");
    if (paths.empty()) return std::nullopt;
    // A run that began with another's weights is, once it has saved, resumed like any other.
    if (is_own && !options.from.empty() && !options.best) options.weights_only = false;
    const bool is_new_run = !is_own && options.weights_only;

    auto found = finder_.choose(paths, options.rollback);
    if (options.best) take_best(found);
    const auto& manifest = found.stored->manifest();
    const auto bases = describe_bases("resume");
    Restore restore(*world_, *found.stored, options);
    finder_.on_disk("resume", [&] {
      if (!is_new_run) compare_settings(restore);
      plan(restore, found.stored->path().string(), options.optional, bases);
      if (is_new_run) return;
      for (const auto& [name, engine] : engines_) {
        if (manifest.entries.contains(name)) plan_engine_record(restore, name, engine);
      }
    });
    finder_.on_first_rank("resume", [&] {
      resumed_files_ = found.stored->attached_files();
      if (is_own) retention_.inherit(paths);
      found.skip_damaged(is_own && !options.best);
    });
    restore.apply();
    rolled_back_ = !found.unhealthy.empty();
    const bool moves = is_own && !options.weights_only;
    finder_.on_first_rank("resume", [&] { found.skip_unhealthy(moves); });
    // While the later checkpoints keep their names, a new one would be pruned as older than them.
    must_resume_ = is_own && (options.best || (rolled_back_ && !moves));
    newest_ = is_own ? manifest.step : 0;
    best_before_save_ = best_ = is_own ? manifest.best : std::nullopt;
    return is_new_run ? 0 : manifest.step;
  }
  bool rolled_back() const { return rolled_back_; }
  std::optional<std::int64_t> best_step() const { return best_; }
  const Texts& resumed_files() const { return resumed_files_; }

  bool stop_requested() {
    expect_saves();
    std::array<std::uint8_t, 2> flags = {stop_signalled.exchange(false), writer_->has_failed()};
    world_->host().merge_flags("Checkpoints::stop_requested", flags);
    if (flags[1] != 0) {
      if (flags[0] != 0) stop_signalled = true;  // keeps the request for a trainer that goes on
      wait();
    }
    return flags[0] != 0;
  }

 private:
  Paths own_checkpoints() {
    return finder_.list([&] { return paths_of(folder_.list()); });
  }

  using Bases = std::map<std::string, Manifest::Base>;

  Bases describe_bases(const char* call) const {
    Bases bases;
    for (const auto& [name, engine] : engines_) {
      if (auto base = describe_base(engine, call); !base.empty()) bases[name] = std::move(base);
    }
    return bases;
  }

  void take_best(FoundCheckpoint& found) {
    const auto best = finder_.list([&] { return Paths{find_best(*found.stored)}; }).front();
    finder_.on_disk("resume", [&] {
      if (best == found.stored->path()) return;
      found.stored = std::make_unique<StoredCheckpoint>(best);
      found.stored->verify(world_->rank(), world_->size());
    });
  }

  void compare_settings(Restore& restore) const {
    auto saved = restore.manifest().settings;
    for (const auto& [name, now] : settings_) restore.compare(name, saved[name], now);
  }

  void plan(Restore& restore, const std::string& path, const std::vector<std::string>& optional,
            Bases bases) {
    const auto& manifest = restore.manifest();
    std::vector<const Entry*> wanted;
    for (const auto& [name, entry] : entries_) {
      const bool is_optional = find_prefix(optional, name) != nullptr;
      if (restore.weights_only() && entry.kind != kEngineKind && !is_optional) continue;
      const auto saved = manifest.entries.find(name);
      if (is_optional && saved == manifest.entries.end()) continue;
      if (saved == manifest.entries.end() || saved->second != entry.kind) {
        throw Error("'", path, "' has no ", entry.kind, " '", name, "'",
                    restore.weights_only() ? "" : "; to load the weights alone, set weights_only");
      }
      wanted.push_back(&entry);
    }
    std::set<const std::string*> dropped;
    for (const auto& [name, kind] : manifest.entries) {
      if (restore.weights_only() || entries_.contains(name)) continue;
      if (const auto* prefix = find_prefix(optional, name)) {
        if (dropped.insert(prefix).second)
          restore.note_local_change(
              concat("it holds '", *prefix, "', which this job does not track and would lose"));
        continue;
      }
      throw Error(
          "'", path, "' has ", kind, " '", name,
          "', which is not tracked; track it, or set weights_only to load the weights alone");
    }
    for (const auto* entry : wanted) entry->compare(restore);
    for (const auto& [name, base] : bases) compare_adapters(restore, name, base);
    restore.check_changes();
    for (const auto& [name, engine] : engines_) {
      if (manifest.entries.contains(name)) check_base(restore, name, bases[name]);
    }
    for (const auto* entry : wanted) entry->restore(restore);
  }

  std::shared_ptr<WorldState> world_;
  CheckpointFolder folder_;
  Finder finder_;
  Retention retention_;
  Texts settings_;
  bool pins_ahead_;
  int exceptions_at_start_ = std::uncaught_exceptions();
  std::unique_ptr<FolderLock> lock_;
  std::map<std::string, Entry> entries_;
  NamedEngines engines_;
  bool must_resume_ = false;
  bool rolled_back_ = false;
  Texts resumed_files_;
  std::int64_t newest_ = 0;
  std::optional<std::int64_t> best_;
  /// What that was before the save under way.
  std::optional<std::int64_t> best_before_save_;
  bool expects_saves_ = false;
  std::int64_t expected_bytes_ = kSmallEntries;
  std::shared_ptr<Staging> staging_ =
      std::make_shared<Staging>(*world_, HostMemory::of(*world_).system_root());
  std::unique_ptr<Writer> writer_;
};

}  // namespace detail

Checkpoints::Checkpoints(World& world, const std::filesystem::path& folder,
                         CheckpointOptions options)
    : state_(
          std::make_unique<detail::CheckpointsState>(world.state(), folder, std::move(options))) {}

Checkpoints::~Checkpoints() = default;

void Checkpoints::track(const std::string& name, Engine& engine) {
  const detail::StateDict view(engine);
  view.check_idle("Checkpoints::track");
  state_->add(name, detail::engine_entry(name, view));
  state_->engines().emplace_back(name, view);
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
  if (!tensor.defined() || tensor.layout() != at::kStrided ||
      detail::is_sharded_parameter(tensor)) {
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

bool Checkpoints::rolled_back() const { return state_->rolled_back(); }

const std::map<std::string, std::string>& Checkpoints::resumed_files() const {
  return state_->resumed_files();
}
void Checkpoints::save(std::int64_t step) { state_->save(step, false); }
void Checkpoints::save_best(std::int64_t step) { state_->save(step, true); }
std::optional<std::int64_t> Checkpoints::best_step() const { return state_->best_step(); }
void Checkpoints::wait() { state_->wait(); }
bool Checkpoints::stop_requested() { return state_->stop_requested(); }

}  // namespace tandem
