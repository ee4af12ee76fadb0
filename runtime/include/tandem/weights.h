#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <string>

#include "tandem/engine.h"

namespace tandem {

struct ImportOptions {
  /// Returns true for stored tensors to ignore. Any other that the model lacks is an error.
  std::function<bool(const std::string&)> ignore;
};

/// Loads the attached model's parameters by name from a safetensors file, or from a folder as
/// Hugging Face writes it. Each rank reads only its own ranges. Buffers are loaded if they are
/// there. Names, shapes and dtypes are all checked before anything changes. All ranks call it.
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
};

/// Writes the parameters, a tied one under its first name, and rank 0's buffers into a folder as
/// Hugging Face does. They stream through rank 0 in small pieces. It replaces an earlier export,
/// and refuses to replace any other file or to write into a checkpoint. It throws, and leaves the
/// earlier export, where `check_weights` would, and if a weight is too large for the dtype. All
/// ranks call it.
void export_weights(Engine& engine, const std::filesystem::path& folder,
                    const ExportOptions& options = {});

/// Throws if a parameter is not finite, if a buffer holds NaN, or if the engine has skipped every
/// step that it took, counting those before a resume. All ranks call it.
void check_weights(Engine& engine);

/// Makes `folder`, and throws now if an export into it would be refused later. All ranks call it.
void prepare_export(World& world, const std::filesystem::path& folder,
                    const ExportOptions& options = {});

}  // namespace tandem
