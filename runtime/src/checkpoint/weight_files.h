#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/manifest.h"
#include "io/output_file.h"

namespace tandem::detail {

/// Writes a stream of tensors as Hugging Face lays them out: in one file, or in several with an
/// index. Until `commit`, an earlier export in the folder stays as it is.
class WeightFiles {
 public:
  /// Makes `folder`. Throws if that cannot be written to, or if the weights or `attached` would
  /// replace a file that is from no earlier export.
  static void check_folder(const std::filesystem::path& folder, const Texts& attached,
                           const std::string& file_name);

  /// With a `file_name`, all tensors go into that file.
  WeightFiles(std::filesystem::path folder, const std::vector<TensorSpec>& tensors,
              std::int64_t file_bytes, Texts attached, const std::string& file_name);
  /// Deletes what was not committed.
  ~WeightFiles();
  WeightFiles(const WeightFiles&) = delete;
  WeightFiles& operator=(const WeightFiles&) = delete;

  /// The next bytes of the tensors, in their order.
  void append(std::string_view bytes);
  /// Sets `dtype`, such as "float32", in a config.json among the attached files.
  void commit(const std::string& dtype);

 private:
  struct File {
    std::string name;
    std::vector<TensorSpec> tensors;
    std::int64_t bytes = 0;
  };

  void open_next();
  std::string index() const;

  std::filesystem::path folder_;
  std::filesystem::path draft_;
  Texts attached_;
  std::vector<File> files_;
  std::size_t opened_ = 0;
  std::optional<OutputFile> output_;
  std::int64_t room_ = 0;
};

}  // namespace tandem::detail
