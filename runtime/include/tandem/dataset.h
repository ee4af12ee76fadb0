#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tandem/data_file.h"

namespace tandem {
namespace detail {
class BatchWriter;
}

/// How a data set wants to be shuffled and read ahead. Only Tandem's own data sets make one.
class Order;

/// One tensor of every sample.
struct Field {
  std::string name;
  std::vector<std::int64_t> shape;
  at::ScalarType dtype = at::kFloat;
  /// If set, the first dimension varies by sample, from 0 to `shape[0]`. A batch is as long as its
  /// longest sample, and the others are padded with this value.
  std::optional<double> padding;
};

/// The place that a data set writes one sample to.
class Sample {
 public:
  /// For reading without a loader: a contiguous CPU tensor for each field, of its shape and dtype.
  Sample(const std::vector<Field>& fields, std::vector<at::Tensor> tensors, std::uint64_t seed);

  /// A contiguous CPU tensor to fill in place, with `copy_` or through `data_ptr`. It holds old
  /// data.
  const at::Tensor& operator[](std::string_view field) const;
  /// The same memory, at the cost of no tensor operation. `T` must be the field's type.
  template <typename T>
  std::span<T> values(std::string_view field) const {
    const auto memory = bytes(field, c10::CppTypeToScalarType<T>::value);
    return {reinterpret_cast<T*>(memory.data()), memory.size() / sizeof(T)};
  }
  /// Sets the first dimension of a field that has padding. Call it before writing the field.
  void set_length(std::string_view field, std::int64_t length) const;
  /// The first dimension of a field, which is its limit until `set_length` is called.
  std::int64_t length(std::string_view field) const;
  /// Says that a new document starts at `position` of the first dimension, which is above 0 and
  /// above that of the last call. Only a loader that packs passes it on, in `Batch::documents`.
  void start_document(std::int64_t position) const;
  /// For augmentation: a function of the loader's seed, the epoch and the sample's index.
  std::uint64_t seed() const { return seed_; }

 private:
  friend class detail::BatchWriter;
  struct Target {
    std::byte* data = nullptr;
    std::int64_t length = 0;
    at::Tensor tensor;  // made on demand
    at::Tensor owner;   // undefined under a loader
  };

  explicit Sample(const std::vector<Field>& fields) : fields_(fields), targets_(fields.size()) {}
  std::span<std::byte> bytes(std::string_view field, at::ScalarType dtype) const;

  const std::vector<Field>& fields_;
  mutable std::vector<Target> targets_;
  mutable std::vector<std::int64_t> document_starts_;
  std::uint64_t seed_ = 0;
};

/// Samples by index.
class Dataset {
 public:
  virtual ~Dataset() = default;
  virtual std::int64_t size() const = 0;
  virtual std::vector<Field> fields() const = 0;
  /// Fills every field. Several threads call it at once. To keep runs repeatable, take randomness
  /// from `sample.seed()` alone, and not from libtorch's default generator.
  virtual void read(std::int64_t index, const Sample& sample) const = 0;
  /// A sample's class, if that is known without decoding the sample.
  virtual std::optional<std::int64_t> label(std::int64_t /*index*/) const { return std::nullopt; }
  /// Tells these samples from others of the same size and fields, so that resuming a run on
  /// other data is noticed. It is cheap, and stays the same when the files move.
  virtual std::string fingerprint() const { return {}; }
  /// Null for a plain shuffle. A data set that wraps another, index for index, returns the other's.
  virtual std::shared_ptr<const Order> order() const { return nullptr; }
  /// The files that the samples come from, so that resuming a run notices if one was
  /// edited in place. A data set that wraps others returns theirs.
  virtual std::vector<DataFile> data_files() const { return {}; }
  /// The first dimension that `read` gives all fields, if that is known without reading. A loader
  /// that packs asks every rank for every sample's, so it must be cheap.
  virtual std::optional<std::int64_t> sample_length(std::int64_t /*index*/) const {
    return std::nullopt;
  }
};

}  // namespace tandem
