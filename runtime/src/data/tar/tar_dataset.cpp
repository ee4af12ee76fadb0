#include "tandem/tar_dataset.h"

#include <exception>
#include <new>
#include <utility>

#include "data/source_error.h"
#include "data/tar/tar_shards.h"
#include "failure.h"
#include "tandem/error.h"

namespace tandem {

TarDataset::TarDataset(const std::string& shards, std::vector<Field> fields, Decoder decoder,
                       const TarOptions& options) try
    : shards_(std::make_shared<detail::TarShards>(shards, options.shuffle_window, options.storage,
                                                  options.held_out)),
      fields_(std::move(fields)),
      decoder_(std::move(decoder)) {
} catch (const Error& error) {
  throw Error("[TarDataset] ", error.what());
}

void TarDataset::write_indexes(const std::string& shards, const StorageOptions& options) try {
  detail::Storage storage(options);
  detail::write_indexes_beside(storage, shards);
} catch (const Error& error) {
  throw Error("[TarDataset] ", error.what());
}

TarSample TarDataset::members(std::int64_t index) const { return shards_->read(index); }

std::int64_t TarDataset::size() const { return shards_->size(); }

void TarDataset::read(std::int64_t index, const Sample& sample) const {
  if (!decoder_) throw detail::SourceError("[TarDataset] it has no decoder; give it one");
  const auto stored = members(index);
  try {
    decoder_(stored, sample);
  } catch (const std::bad_alloc&) {
    throw;
  } catch (...) {
    std::throw_with_nested(Error("'", stored.key(), "' in '", stored.shard(),
                                 "': ", detail::cause_of(std::current_exception())));
  }
}

std::optional<std::int64_t> TarDataset::label(std::int64_t index) const {
  return shards_->label(index);
}

std::string TarDataset::fingerprint() const {
  return detail::concat("in tar shards ", std::hex, shards_->digest());
}

std::shared_ptr<const Order> TarDataset::order() const { return shards_->order(); }

std::vector<DataFile> TarDataset::data_files() const { return shards_->data_files(); }

}  // namespace tandem
