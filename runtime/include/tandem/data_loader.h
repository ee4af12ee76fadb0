#pragma once

#include <concepts>
#include <cstdint>
#include <functional>
#include <iterator>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "tandem/batch.h"
#include "tandem/dataset.h"
#include "tandem/last_batch.h"
#include "tandem/world.h"

namespace tandem {
namespace detail {

class FileStamps;
class LoaderState;

/// What a checkpoint keeps of a loader.
struct LoaderMark {
  std::int64_t position = 0;
  /// If a loop is under way, the steps that it has handed out and the epoch that it began in.
  std::int64_t steps_in_loop = 0;
  std::int64_t loop_epoch = 0;
  /// All that decides which samples a position stands for, by name.
  std::map<std::string, std::string> order;
};

/// Iterates over a source whose `advance` gives the next item, or null at the end.
template <typename Source, typename Item>
class Cursor {
 public:
  explicit Cursor(Source& source) : source_(&source), item_(source.advance()) {}
  Item& operator*() const { return *item_; }
  Item* operator->() const { return item_; }
  Cursor& operator++() {
    item_ = source_->advance();
    return *this;
  }
  bool operator==(std::default_sentinel_t /*end*/) const { return item_ == nullptr; }

 private:
  Source* source_;
  Item* item_;
};

}  // namespace detail

struct LoaderOptions {
  /// Samples in a step, over all ranks. A multiple of their number, unless `uneven_shares`.
  std::int64_t global_batch = 0;
  /// The most samples in one of a rank's batches; 0 for its whole share of the step.
  std::int64_t micro_batch = 0;
  bool shuffle = true;
  std::uint64_t seed = 0;
  /// Threads that read samples; with 0 the calling thread does.
  int workers = 2;
  /// Micro-batches that are read ahead.
  int prefetch = 4;
  /// Steps in one loop over the loader, through as many epochs as that takes; 0 ends a loop with
  /// the epoch.
  std::int64_t steps = 0;
  LastBatch last_batch = LastBatch::kDrop;
  /// Delivers floating-point fields in this dtype, such as `engine.compute_dtype()`.
  std::optional<at::ScalarType> float_dtype;
  /// Edits each micro-batch after it is stacked and padded, on a worker thread and on the CPU.
  std::function<void(Batch&)> collate;
  /// The bad samples that a rank may skip in an epoch; one more is an error. A good sample of
  /// weight 0 takes the place of each, so the ranks stay in step.
  std::int64_t max_bad_samples = 0;
  /// One for each sample. If given, every sample of an epoch is drawn anew, with these odds.
  std::vector<double> sample_weights;
  /// Allows any number of ranks, by filling their shares with samples of weight 0. The loss must
  /// then take `Batch::weights` into account.
  bool uneven_shares = false;
  /// Joins the samples of a micro-batch into one row, of shape [1, length, ...], and says in
  /// `Batch::documents` where they meet. A step has the same samples as without, shared out by
  /// `Dataset::sample_length` among any number of ranks. It takes as few micro-batches as hold them
  /// in rows of `micro_batch` times the fields' limit.
  ///
  /// Every field needs padding that the loss ignores. That stands in for bad samples, fills the row
  /// of a rank that has no sample, and rounds a row up by less than 1/32, so that sizes recur.
  bool pack = false;
  /// With `pack`, a step still has as many micro-batches as without.
  bool keep_micro_batches = false;
  /// Splits each sequence over this many consecutive ranks, which must divide their number. They
  /// take the same samples, and count as one rank in the other options. After `collate`, every
  /// field but a scalar is cut along the samples' first dimension, which must be one for all
  /// fields; see `Batch::split`. Targets must be shifted already.
  int context_size = 1;
  /// What fills the last parts of a field that has no padding of its own, by its name. Any other
  /// such field needs a length that `context_size` divides.
  std::map<std::string, double> split_padding = {{"tokens", 0}, {"targets", -100}};
};

/// The tokens of a step, over all ranks. A token is one index of the fields' first dimension.
struct StepTokens {
  /// Those of its samples.
  std::int64_t real = 0;
  /// With padding, and with samples that only fill a batch.
  std::int64_t computed = 0;
  /// The length of the sample that a real token is in, on average over those tokens.
  double sample_length = 0;

  /// The share of the computed tokens that are not real.
  double padding() const {
    return computed > 0 ? static_cast<double>(computed - real) / static_cast<double>(computed) : 0;
  }
};

/// This rank's micro-batches of one step, to loop over once. All ranks get equally many.
class Step {
 public:
  auto begin() { return detail::Cursor<Step, Batch>(*this); }
  static std::default_sentinel_t end() { return {}; }
  /// The epoch of its first sample, from 0.
  std::int64_t epoch() const { return epoch_; }
  /// The number of micro-batches.
  std::int64_t size() const { return size_; }
  /// Nothing unless the data set has `sample_length`. It reads no sample and does not communicate.
  std::optional<StepTokens> tokens() const;

 private:
  friend class detail::LoaderState;
  friend class detail::Cursor<Step, Batch>;
  Batch* advance();

  detail::LoaderState* loader_ = nullptr;
  std::int64_t epoch_ = 0;
  std::int64_t size_ = 0;
};

/// Reads a data set ahead of training, in an order that does not depend on ranks or threads.
///
/// All ranks construct it, with equal sizes and options. Its other calls are local, but that with a
/// `context_size` above 1 all ranks take each micro-batch, and check that their groups read the
/// same.
class DataLoader {
 public:
  DataLoader(World& world, std::shared_ptr<const Dataset> dataset, const LoaderOptions& options);
  /// `dataset` must outlive the loader.
  DataLoader(World& world, const Dataset& dataset, const LoaderOptions& options)
      : DataLoader(world, std::shared_ptr<const Dataset>(std::shared_ptr<void>(), &dataset),
                   options) {}
  /// Takes over a temporary.
  template <std::derived_from<Dataset> Temporary>
  DataLoader(World& world, Temporary&& dataset, const LoaderOptions& options)
      : DataLoader(world, std::make_shared<const Temporary>(std::forward<Temporary>(dataset)),
                   options) {}
  DataLoader(DataLoader&&) noexcept;
  DataLoader& operator=(DataLoader&&) noexcept;
  ~DataLoader();

  /// A loop goes on from where the last one stopped.
  detail::Cursor<DataLoader, Step> begin();
  static std::default_sentinel_t end() { return {}; }

  /// The samples of all steps handed out so far, over all ranks, dropped ones included. It is the
  /// loader's whole state.
  std::int64_t position() const;
  /// Goes on from `position`, without reading what lies before it.
  void seek(std::int64_t position);
  /// How long the caller has waited for batches in all.
  double wait_seconds() const;
  /// The bad samples that this rank has skipped in the batches handed out so far. Of the ranks that
  /// split a sequence only the first counts them, so that the sum over ranks is right.
  std::int64_t skipped() const;

  /// For Tandem's own use. After `resume`, the next loop is the rest of the one that was under way.
  detail::LoaderMark mark() const;
  void resume(const detail::LoaderMark& mark);
  /// For Tandem's own use. Taken at the first call, and empty except on each host's first rank.
  const detail::FileStamps& stamps() const;

 private:
  friend class detail::Cursor<DataLoader, Step>;
  Step* advance();

  std::unique_ptr<detail::LoaderState> state_;
};

}  // namespace tandem
