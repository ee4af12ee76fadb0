#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <string>

namespace tandem {

/// What is left empty comes from the AWS_* variables, then from ~/.aws/credentials and
/// ~/.aws/config. With no key anywhere, requests are anonymous.
struct S3Options {
  /// Such as "https://s3.example.org"; Amazon's by default.
  std::string endpoint;
  std::string region;
  std::string access_key_id;
  std::string secret_access_key;
  std::string session_token;
  /// The section of the two files to read.
  std::string profile;
};

/// How shards are found and fetched, and where remote and compressed ones are kept. None of it
/// changes the order of samples.
struct StorageOptions {
  /// On a disk of the host, whose ranks share it. The default is TANDEM_DATA_CACHE, or else a
  /// folder in the temporary directory.
  std::filesystem::path cache_folder;
  /// The most that the cache holds, for all data sets together.
  std::int64_t cache_bytes = std::int64_t{8} << 30;
  /// Requests at a time that read ahead, for each rank.
  int connections = 16;
  /// Retries of a request that fails without progress, after pauses that double from 0.1 to 10 s.
  int retries = 10;
  /// An attempt has failed when the server has sent nothing for this long.
  std::chrono::seconds timeout{30};
  S3Options s3;
  /// Takes the shards that a folder or a wildcard gives, even if their series lacks some.
  bool allow_missing_shards = false;
};

}  // namespace tandem
