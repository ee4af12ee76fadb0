#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "tandem/storage_options.h"

namespace tandem::detail {

struct Request {
  /// For messages, in place of the URL.
  std::string name;
  std::string url;
  bool is_s3 = false;
  /// The bytes wanted, unless `end` is 0.
  std::int64_t begin = 0;
  std::int64_t end = 0;
};

/// What the headers of an answer say.
struct Reply {
  int status = 0;
  /// The offset of the body in the object, and the object's size if that is given.
  std::int64_t begin = 0;
  std::optional<std::int64_t> size;
  /// The ETag, or else the time of the last change.
  std::string version;
  std::string bucket_region;
  /// The headers of these names, as they are written.
  std::string retry_after;
  std::string date;
};

/// GET requests over connections that are kept open, with retries. Thread-safe.
class HttpClient {
 public:
  /// Takes a part of a good answer's body, and says whether it wants more.
  using Receiver = std::function<bool(const Reply&, std::string_view)>;

  explicit HttpClient(StorageOptions options);

  /// Repeats `request` until an answer is complete, and returns that if its status is below 300 or
  /// among `expected`. Otherwise it throws. `receive` may move `request.begin` on, which counts as
  /// progress; `restart` is called before each attempt.
  Reply get(Request& request, const Receiver& receive, const std::vector<int>& expected = {},
            const std::function<void()>& restart = {});
  S3Options account();
  void cancel();

 private:
  using Handle = std::unique_ptr<void, void (*)(void*)>;
  struct Attempt;

  void perform(Attempt& attempt);
  void pause(int failures, std::chrono::seconds asked);
  /// Reads the key anew, since temporary ones are replaced. Says whether it differs from `used`.
  bool renew(const S3Options& used);

  StorageOptions options_;
  std::atomic<bool> cancelled_ = false;
  std::atomic<bool> answered_ = false;
  std::mutex mutex_;
  std::condition_variable cancelling_;
  std::optional<S3Options> account_;
  std::vector<Handle> idle_;
};

}  // namespace tandem::detail
