#include "tandem/data_loader.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

#include "data/checks.h"
#include "data/fields.h"
#include "data/file_stamps.h"
#include "data/prefetcher.h"
#include "data/sampler.h"
#include "data/weighted_orders.h"
#include "device/group_agreement.h"
#include "io/divisors.h"
#include "tandem/log.h"

namespace tandem {
namespace detail {
namespace {

std::vector<std::string> describe_setup(const Dataset& dataset, const LoaderOptions& options,
                                        const Order& order) {
  std::vector<std::string> lines = {concat("a data set of ", dataset.size(), " samples"),
                                    concat("global_batch ", options.global_batch),
                                    concat("micro_batch ", options.micro_batch),
                                    concat("shuffle ", options.shuffle),
                                    concat("seed ", options.seed),
                                    concat("steps ", options.steps),
                                    concat("last_batch ", static_cast<int>(options.last_batch)),
                                    concat("pack ", options.pack),
                                    concat("keep_micro_batches ", options.keep_micro_batches),
                                    concat("context_size ", options.context_size)};
  for (const auto& field : dataset.fields()) lines.push_back(describe(field));
  lines.push_back(concat("the data '", dataset.fingerprint(), "'"));
  lines.push_back(concat("the order '", order.describe(), "'"));
  return lines;
}

// Checkpoints store these, so neither a name nor the spelling of a value may ever change.
std::map<std::string, std::string> describe_order(const Dataset& dataset,
                                                  const LoaderOptions& options,
                                                  const Order& order) {
  constexpr const char* kLastBatches[] = {"drop", "fill", "wrap"};
  const auto kind = order.describe();
  return {{"data set", concat(dataset.size(), " samples ", dataset.fingerprint())},
          {"global batch", concat(options.global_batch)},
          {"shuffle", concat(options.shuffle ? "on" : "off", kind.empty() ? "" : ", ", kind)},
          {"seed", concat(options.seed)},
          {"last batch", kLastBatches[static_cast<int>(options.last_batch)]}};
}

void check_can_pack(const Dataset& dataset) {
  const auto fields = dataset.fields();
  if (fields.empty()) throw Error("[DataLoader] there is no field to pack");
  for (const auto& field : fields) {
    if (field.padding && full_length(field) > 0 && full_length(field) == full_length(fields[0]))
      continue;
    throw Error("[DataLoader] ", describe(field),
                " cannot be packed; all fields need padding, and ",
                "one limit above 0 as their first dimension");
  }
  if (!dataset.sample_length(0))
    throw Error("[DataLoader] packing needs the samples' lengths; override Dataset::sample_length");
}

void check_options(const Dataset& dataset, const LoaderOptions& options, int world_size) {
  const auto batch = options.global_batch;
  const int context = options.context_size;
  if (context < 1 || world_size % context != 0) {
    throw Error("[DataLoader] context_size ", context, " does not divide the ", world_size,
                " ranks; use ", divisors_text(world_size));
  }
  const int ranks = world_size / context;
  check_range("[DataLoader] global_batch", batch, 1, 1 << 30);
  check_range("[DataLoader] micro_batch", options.micro_batch, 0, 1 << 30);
  check_range("[DataLoader] workers", options.workers, 0, 1024);
  check_range("[DataLoader] prefetch", options.prefetch, 1, 1024);
  check_range("[DataLoader] steps", options.steps, 0, std::int64_t{1} << 50);
  check_range("[DataLoader] max_bad_samples", options.max_bad_samples, 0,
              std::numeric_limits<std::int64_t>::max());
  if (const auto below = batch - (batch % ranks);
      below != batch && !options.uneven_shares && !options.pack) {
    throw Error("[DataLoader] global_batch ", batch, " is not a multiple of ", ranks,
                context == 1
                    ? " ranks"
                    : concat(": each sequence is split over ", context, " of the ", world_size,
                             " ranks, which leaves ", ranks, " groups to share the batch"),
                "; use ", below > 0 ? concat(below, " or ") : "", below + ranks);
  }
  if (options.float_dtype && !c10::isFloatingType(*options.float_dtype)) {
    throw Error("[DataLoader] float_dtype is ", *options.float_dtype,
                "; use a floating-point dtype");
  }
  if (dataset.size() <= 0) throw Error("[DataLoader] the data set is empty");
  if (options.last_batch == LastBatch::kDrop && dataset.size() < batch) {
    throw Error("[DataLoader] the data set has ", dataset.size(),
                " samples, fewer than global_batch ", batch,
                ", so all would be dropped; lower that, or set last_batch to kFill or kWrap");
  }
  check_fields(dataset.fields());
  if (options.pack) check_can_pack(dataset);
}

// A source of a mixture that does not know its lengths counts as full, unless rows depend on them.
std::function<std::int64_t(std::int64_t)> lengths_of(const Dataset& dataset, bool packs) {
  const auto fields = dataset.fields();
  if (fields.empty() || !dataset.sample_length(0)) return {};
  return [&dataset, packs, limit = full_length(fields[0])](std::int64_t index) {
    const auto length = dataset.sample_length(index);
    if (packs && (!length || *length < 0 || *length > limit)) {
      throw Error("[DataLoader] sample ", index, " has ", length ? concat(*length) : "nothing",
                  " as its sample_length; packing needs 0 to ", limit);
    }
    return length.value_or(limit);
  };
}

std::shared_ptr<const Order> make_order(const Dataset& dataset, const LoaderOptions& options) {
  auto order = order_or_plain(dataset.order(), dataset.size());
  const auto& weights = options.sample_weights;
  if (weights.empty()) return order;
  if (std::ssize(weights) != dataset.size()) {
    throw Error("[DataLoader] there are ", weights.size(), " sample_weights for ", dataset.size(),
                " samples");
  }
  if (!options.shuffle) throw Error("[DataLoader] sample_weights draw at random; turn shuffle on");
  if (order->repeats())
    throw Error(
        "[DataLoader] sample_weights would override the Mixture's weights; give only one of them");
  if (order->streams()) {
    throw Error(
        "[DataLoader] sample_weights would fetch remote or gzipped shards over and over; use plain "
        "local ones, or a Mixture of sources");
  }
  return make_drawn_order(to_shares("[DataLoader] sample_weights", weights));
}

Sampler make_sampler(WorldState& world, const Dataset* dataset, const LoaderOptions& options) {
  if (dataset == nullptr) throw Error("[DataLoader] the data set is null");
  auto order = make_order(*dataset, options);
  world.host().require_same("DataLoader", describe_setup(*dataset, options, *order));
  check_options(*dataset, options, world.size());
  const auto dropped = dataset->size() % options.global_batch;
  if (options.last_batch == LastBatch::kDrop && dropped > 0 && world.rank() == 0) {
    log::info(concat("[DataLoader] each epoch drops its last ", dropped, " of ", dataset->size(),
                     " samples"));
  }
  const int ranks = world.size() / options.context_size;
  const auto share = (options.global_batch + ranks - 1) / ranks;
  const auto micro_batch = options.micro_batch > 0 ? std::min(options.micro_batch, share) : share;
  std::shared_ptr<Packer> packer;
  if (options.pack) {
    packer =
        std::make_shared<Packer>(PackingRule{.ranks = ranks,
                                             .micro_batch = micro_batch,
                                             .limit = full_length(dataset->fields()[0]),
                                             .keeps_micro_batches = options.keep_micro_batches});
  }
  return {.size = dataset->size(),
          .global_batch = options.global_batch,
          .micro_batch = micro_batch,
          .shuffle = options.shuffle,
          .seed = options.seed,
          .last_batch = options.last_batch,
          .rank = world.rank() / options.context_size,
          .ranks = ranks,
          .order = std::move(order),
          .length_of = lengths_of(*dataset, options.pack),
          .packer = std::move(packer),
          .context_size = options.context_size};
}

std::optional<ProcessGroup> context_group(const std::shared_ptr<WorldState>& world, int size) {
  if (size == 1) return std::nullopt;
  return ProcessGroup(world, size, 1);
}

// Each member reads the whole rows by itself, and a sample may be bad or different on only one.
void check_members_read_the_same(const ProcessGroup& context, const Delivery& delivery,
                                 Sampler::Place place) {
  std::vector<std::string> errors;
  for (const auto& report : delivery.reports) {
    if (!report.error.empty()) errors.push_back(report.error);
  }
  const auto difference = difference_within_groups(
      context, "DataLoader: compare samples",
      concat("checksum ", delivery.checksum, " with ", errors.size(), " bad samples"));
  if (difference.empty()) return;
  for (const auto& error : errors) log::warning("[DataLoader] skipped " + error);
  throw Error(
      "[DataLoader] the ranks that split a sequence read different samples for micro-batch ",
      place.number, " of the step at position ", place.step, ": ", difference,
      "; give all ranks the same files, and take randomness from Sample::seed alone");
}

}  // namespace

/// The loader's position, and the state of the user's loop over it.
class LoaderState {
 public:
  LoaderState(std::shared_ptr<WorldState> world, std::shared_ptr<const Dataset> dataset,
              const LoaderOptions& options)
      : world_(std::move(world)),
        sampler_(make_sampler(*world_, dataset.get(), options)),
        context_(context_group(world_, options.context_size)),
        steps_per_loop_(options.steps),
        max_bad_samples_(options.max_bad_samples),
        order_(describe_order(*dataset, options, *sampler_.order)),
        dataset_(dataset),
        prefetcher_(*world_, std::move(dataset), sampler_, options, context_) {
    step_.loader_ = this;
    // Streamed data waits for the first batch: a run that resumes would fetch a window in vain.
    if (!sampler_.order->streams()) prefetcher_.seek({});
  }

  void begin_loop() {
    if (std::exchange(resumes_loop_, false)) return;
    steps_in_loop_ = 0;
    loop_epoch_ = position_ / sampler_.size;
  }

  Step* next_step() {
    const auto epoch = position_ / sampler_.size;
    if (steps_per_loop_ > 0 ? steps_in_loop_ >= steps_per_loop_ : epoch != loop_epoch_) {
      steps_in_loop_ = 0;
      return nullptr;
    }
    ++steps_in_loop_;
    step_.epoch_ = epoch;
    step_.size_ = sampler_.micro_batches(position_);
    place_ = {.step = position_};
    position_ = sampler_.next_step(position_);
    return &step_;
  }

  Batch* next_batch() {
    batch_ = {};
    if (place_.number >= step_.size_) return nullptr;
    const auto start = Clock::now();
    auto delivery = prefetcher_.take(place_);
    if (auto& timeline = world_->timeline(); timeline.is_on())
      timeline.add({"data-wait", "for a batch", timeline.lane_of_this_loader(),
                    [start] { return start; }, Timeline::now()});
    waited_ += Clock::now() - start;
    if (context_) check_members_read_the_same(*context_, delivery, place_);
    count_skipped(delivery.reports);
    batch_ = std::move(delivery.batch);
    ++place_.number;
    return &batch_;
  }

  std::optional<StepTokens> step_tokens() const {
    if (!sampler_.length_of) return std::nullopt;
    const auto lengths = sampler_.lengths(place_.step);
    const auto real = std::accumulate(lengths.begin(), lengths.end(), std::int64_t{0});
    const double squares = std::inner_product(lengths.begin(), lengths.end(), lengths.begin(), 0.0);
    return StepTokens{.real = real,
                      .computed = sampler_.computed_tokens(place_.step, lengths),
                      .sample_length = real > 0 ? squares / static_cast<double>(real) : 0};
  }

  void seek(std::int64_t position) {
    if (position < 0) throw Error("[DataLoader] seek to ", position, "; a position is 0 or more");
    position_ = sampler_.step_start(position);
    resumes_loop_ = false;
    skipped_in_epoch_ = 0;
    prefetcher_.seek({.step = position_});
  }
  LoaderMark mark() const { return {position_, steps_in_loop_, loop_epoch_, order_}; }
  void resume(const LoaderMark& mark) {
    seek(mark.position);
    steps_in_loop_ = mark.steps_in_loop;
    loop_epoch_ = mark.loop_epoch;
    resumes_loop_ = steps_in_loop_ > 0;
  }
  const FileStamps& stamps() {
    if (stamps_) return *stamps_;
    return stamps_.emplace([this] {
      return world_->placement().local_rank == 0 ? dataset_->data_files() : std::vector<DataFile>();
    });
  }
  std::int64_t position() const { return position_; }
  Seconds waited() const { return waited_; }
  std::int64_t skipped() const { return skipped_; }

 private:
  void count_skipped(const std::vector<SampleReport>& reports) {
    if (std::exchange(counted_epoch_, step_.epoch_) != step_.epoch_) skipped_in_epoch_ = 0;
    for (const auto& report : reports) {
      const auto& sample_error = report.error;
      if (sample_error.empty()) continue;
      if (++skipped_in_epoch_ > max_bad_samples_) {
        throw Error("[DataLoader] epoch ", step_.epoch_, " has more bad samples than the ",
                    max_bad_samples_, " that max_bad_samples allows; the last is ", sample_error);
      }
      if (context_ && context_->rank() > 0) continue;
      ++skipped_;
      log::warning("[DataLoader] skipped " + sample_error);
    }
  }

  std::shared_ptr<WorldState> world_;
  Sampler sampler_;
  std::optional<ProcessGroup> context_;
  std::int64_t steps_per_loop_;
  std::int64_t max_bad_samples_;
  std::map<std::string, std::string> order_;
  std::shared_ptr<const Dataset> dataset_;
  std::optional<FileStamps> stamps_;
  Prefetcher prefetcher_;
  std::int64_t position_ = 0;
  std::int64_t steps_in_loop_ = 0;
  std::int64_t loop_epoch_ = 0;
  bool resumes_loop_ = false;
  Sampler::Place place_;
  Step step_;
  Batch batch_;
  Seconds waited_{};
  std::int64_t skipped_ = 0;
  std::int64_t counted_epoch_ = 0;
  std::int64_t skipped_in_epoch_ = 0;
};

}  // namespace detail

Batch* Step::advance() { return loader_->next_batch(); }
std::optional<StepTokens> Step::tokens() const { return loader_->step_tokens(); }

DataLoader::DataLoader(World& world, std::shared_ptr<const Dataset> dataset,
                       const LoaderOptions& options)
    : state_(std::make_unique<detail::LoaderState>(world.state(), std::move(dataset), options)) {}
DataLoader::DataLoader(DataLoader&&) noexcept = default;
DataLoader& DataLoader::operator=(DataLoader&&) noexcept = default;
DataLoader::~DataLoader() = default;

detail::Cursor<DataLoader, Step> DataLoader::begin() {
  state_->begin_loop();
  return detail::Cursor<DataLoader, Step>(*this);
}

Step* DataLoader::advance() { return state_->next_step(); }
std::int64_t DataLoader::position() const { return state_->position(); }
void DataLoader::seek(std::int64_t position) { state_->seek(position); }
double DataLoader::wait_seconds() const { return state_->waited().count(); }
std::int64_t DataLoader::skipped() const { return state_->skipped(); }
detail::LoaderMark DataLoader::mark() const { return state_->mark(); }
void DataLoader::resume(const detail::LoaderMark& mark) { state_->resume(mark); }
const detail::FileStamps& DataLoader::stamps() const { return state_->stamps(); }

}  // namespace tandem
