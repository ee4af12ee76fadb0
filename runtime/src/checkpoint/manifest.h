#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "io/safetensors.h"
#include "tandem/error.h"

namespace tandem::detail {

using Texts = std::map<std::string, std::string>;

/// A checkpoint of a later release. It is not damaged, so `resume` must not skip it.
class NewerFormat : public CannotRead {
 public:
  using CannotRead::CannotRead;
};

/// What a checkpoint holds, and where. docs/checkpoint-format.md describes the file.
struct Manifest {
  /// A checkpoint is written in the earliest format that can describe it. The second adds `bases`.
  static constexpr int kVersionWithBases = 2;
  /// In the latest, a later rank may hold earlier elements, as with experts that are shared out.
  static constexpr int kVersion = 3;
  static constexpr const char* kName = "manifest.json";
  static constexpr std::int64_t kLargest = 128 << 20;
  /// The folder of the files that go with the weights.
  static constexpr std::string_view kAttached = "files/";

  /// Elements [begin, end) of a flattened tensor, which are in the part of `rank`.
  struct Range {
    int rank;
    std::int64_t begin;
    std::int64_t end;
  };
  struct Tensor : TensorSpec {
    /// Each rank has a whole one of its own, in place of `ranges`. The shape is that of rank 0's.
    bool per_rank = false;
    /// In the order of their ranks.
    std::vector<Range> ranges;
  };
  struct File {
    std::int64_t bytes;
    std::string checksum;
  };

  /// A parameter that is frozen for good, and so is not among `tensors`.
  struct Frozen {
    std::vector<std::int64_t> shape;
    std::uint64_t fingerprint = 0;
    /// The file or folder that it was imported from, and its name there; empty if it was not. One
    /// that was stored in several parts has no name.
    std::string path;
    std::string name;
  };
  /// The names of the matrices in `scale` · `b` · `a`.
  struct Adapter {
    std::string a;
    std::string b;
    double scale = 1;
  };
  /// What a model needs beside its saved weights. Both maps go by the weight's name.
  struct Base {
    std::map<std::string, Frozen> frozen;
    std::map<std::string, Adapter> adapters;

    bool empty() const { return frozen.empty() && adapters.empty(); }
  };

  std::int64_t version = 1;
  std::int64_t step = 0;
  int ranks = 0;
  /// The kind of each thing that was tracked, by its name.
  Texts entries;
  Texts settings;
  /// The names of these start with that of their entry and a slash.
  Texts values;
  std::map<std::string, Tensor> tensors;
  std::map<std::string, File> files;
  /// How many checkpoints its job kept; 0 for all. Early checkpoints lack this and `engines`.
  std::optional<std::int64_t> keep;
  /// What is known of each engine's training, by the name of its entry.
  std::map<std::string, Texts> engines;
  /// The step of the run's best checkpoint when this one was saved.
  std::optional<std::int64_t> best;
  /// Of the engines that have frozen parameters or adapters, by the name of the entry.
  std::map<std::string, Base> bases;

  static std::string part_name(int rank);
  /// Empty if that engine has none.
  const Base& base_of(const std::string& entry) const;

  /// With a checksum of itself on the first line.
  std::string text() const;
  static Manifest parse(std::string_view text);
  /// Adds the tensors and files of the next rank's manifest.
  void merge(const Manifest& part);
  /// Throws unless every rank has its file, and every element of every tensor is in exactly one.
  void check_complete() const;
};

/// Throws unless `name` can be that of a file in a folder.
void check_file_name(const std::string& name);

}  // namespace tandem::detail
