#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tandem/dataset.h"
#include "tandem/held_out.h"
#include "tandem/storage_options.h"
#include "tandem/tar_sample.h"

namespace tandem {

struct TarOptions {
  /// Pieces of the shards are shuffled, then samples within windows of this many. 0 takes as many
  /// as fill a sixteenth of the data, or 256 MiB if that is less.
  std::int64_t shuffle_window = 0;
  StorageOptions storage;
  HeldOut held_out = HeldOut::kLeaveOut;
};

/// WebDataset shards: tar files, plain or gzipped. All calls are local.
class TarDataset final : public Dataset {
 public:
  /// Fills the fields from a sample's members. Several threads call it at once. What it throws is
  /// reported with the shard and the key.
  using Decoder = std::function<void(const TarSample&, const Sample&)>;

  /// `shards` is a file, a folder, a pattern such as "train-{000..146}.tar" or "train-*.tar", or
  /// such an http, https or s3 URL. Without a decoder it serves `members` and the index alone.
  explicit TarDataset(const std::string& shards, std::vector<Field> fields = {},
                      Decoder decoder = {}, const TarOptions& options = {});

  /// Writes NAME.index beside each local shard. Where those lie beside the shards, on a disk or a
  /// server, nobody needs to scan the shards before training.
  static void write_indexes(const std::string& shards, const StorageOptions& options = {});

  /// A sample as it is stored. Thread-safe.
  TarSample members(std::int64_t index) const;

  std::int64_t size() const override;
  std::vector<Field> fields() const override { return fields_; }
  void read(std::int64_t index, const Sample& sample) const override;
  /// The number in the sample's member "cls".
  std::optional<std::int64_t> label(std::int64_t index) const override;
  std::string fingerprint() const override;
  std::shared_ptr<const Order> order() const override;
  std::vector<DataFile> data_files() const override;

 private:
  std::shared_ptr<const detail::TarShards> shards_;
  std::vector<Field> fields_;
  Decoder decoder_;
};

}  // namespace tandem
