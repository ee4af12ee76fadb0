#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <utility>

#include "tandem/data_file.h"

namespace tandem::detail {

using Sink = std::function<void(std::string_view)>;

/// Bytes that can be read at any offset and from any thread: a file, or an object on a server.
class Blob {
 public:
  virtual ~Blob() = default;
  Blob(const Blob&) = delete;
  Blob& operator=(const Blob&) = delete;

  /// For messages, so it holds no credentials.
  const std::string& name() const { return name_; }
  std::int64_t size() const { return size_; }
  /// Differs between blobs and between versions of one, for keys of the cache.
  std::uint64_t identity() const { return identity_; }
  /// A file's modification time, or an object's ETag. Unlike `identity`, it outlasts a remount, a
  /// change of owner and a new signature on a URL.
  virtual std::string version() const { return {}; }
  DataFile data_file() const { return {name_, std::to_string(size_) + ' ' + version()}; }
  virtual bool is_remote() const { return false; }
  /// False if a read must start at byte 0 to be cheap.
  virtual bool has_ranges() const { return true; }

  /// Reads exactly `bytes`.
  virtual void read(std::int64_t offset, void* to, std::int64_t bytes) const = 0;
  /// The same, handed to `sink` in parts.
  virtual void stream(std::int64_t offset, std::int64_t bytes, const Sink& sink) const;
  /// Up to `most` bytes from `offset`; fewer at the end.
  std::string some(std::int64_t offset, std::int64_t most) const;

 protected:
  Blob(std::string name, std::int64_t size, std::uint64_t identity = 0)
      : name_(std::move(name)), size_(size), identity_(identity) {}

 private:
  std::string name_;
  std::int64_t size_;
  std::uint64_t identity_;
};

/// Bytes in memory that someone else owns.
class MemoryBlob final : public Blob {
 public:
  MemoryBlob(std::string name, std::string_view bytes)
      : Blob(std::move(name), std::ssize(bytes)), bytes_(bytes) {}
  void read(std::int64_t offset, void* to, std::int64_t bytes) const override;

 private:
  std::string_view bytes_;
};

}  // namespace tandem::detail
