#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tandem/engine.h"

namespace tandem {

/// A stored tensor that holds consecutive elements of a parameter, such as one expert of a stack.
struct WeightPart {
  std::string name;
  std::vector<std::int64_t> shape;
};

/// Returns the parts that make up a parameter, in the order of its elements; or none, for one that
/// is stored whole.
using WeightParts =
    std::function<std::vector<WeightPart>(const std::string& name, at::IntArrayRef shape)>;

struct ImportOptions {
  /// Returns true for stored tensors to ignore. Any other that the model lacks is an error.
  std::function<bool(const std::string&)> ignore;
  /// Returns the model's name for a stored tensor that is not ignored.
  std::function<std::string(const std::string&)> rename;
  /// Returns true for the model's parameters and buffers that keep their values, whatever the files
  /// hold under their names, such as a new head. A tied one keeps them if any of its names says so.
  std::function<bool(const std::string&)> keep;
  /// For files that may hold a parameter in parts, whose names are those before `rename`. They must
  /// hold either all of its parts or the whole, and not both.
  WeightParts parts;
};

/// Loads the attached model's parameters by name from a safetensors file, or from a folder as
/// Hugging Face writes it. Each rank reads only its own ranges. Buffers are loaded if they are
/// there. Names, shapes and dtypes are all checked before anything changes. Adapters keep
/// their values if the files hold none.
///
/// Checkpoints do not hold frozen parameters, so a job that has any calls it before `resume`, every
/// time. All ranks call it.
void import_weights(Engine& engine, const std::filesystem::path& path,
                    const ImportOptions& options = {});

struct ExportOptions {
  /// Of the parameters: fp32, bf16 or fp16. Buffers keep theirs.
  at::ScalarType dtype = at::kFloat;
  /// More bytes than this are split over several files, between tensors.
  std::int64_t file_bytes = 5'000'000'000;
  /// The contents, by name, of files to write beside the weights. In a Hugging Face config.json,
  /// the dtype is set to that of the export.
  std::map<std::string, std::string> files;
  /// Adds each adapter to its weight, and leaves it out. Otherwise all are written as they are.
  bool merge_adapters = true;
  /// Returns the name to write a parameter or buffer under, or nothing to leave it out.
  std::function<std::optional<std::string>(const std::string&)> rename;
  /// If set, all tensors go into one file of this name, such as "adapter_model.safetensors".
  std::string file_name;
  /// Writes parameters in parts. It gets the names that `rename` has returned.
  WeightParts parts;
};

/// Writes the parameters, a tied one under its first name, and rank 0's buffers into a folder as
/// Hugging Face does. They stream through rank 0 in small pieces. It replaces an earlier export,
/// and refuses to replace any other file or to write into a checkpoint. It throws, and leaves the
/// earlier export, where `check_weights` would, and if a weight is too large for the dtype.
///
/// A frozen parameter that was rounded when it was imported is read from its file again, so it
/// loses no precision. That file must not have been written to. All ranks call it.
void export_weights(Engine& engine, const std::filesystem::path& folder,
                    const ExportOptions& options = {});

/// Throws if a parameter is not finite, if a buffer holds NaN, or if the engine has skipped every
/// step that it took, counting those before a resume. All ranks call it.
void check_weights(Engine& engine);

/// Makes `folder`, and throws now if an export into it would be refused later. All ranks call it.
void prepare_export(World& world, const std::filesystem::path& folder,
                    const ExportOptions& options = {});

}  // namespace tandem
