#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "checkpoint/manifest.h"
#include "checkpoint/parts.h"
#include "io/safetensors.h"
#include "tandem/weights.h"

// The tensors of an export, whether they come from an engine or from a checkpoint.
namespace tandem::detail {

/// Makes the next elements of a tensor. Only the process that writes the files calls it.
using MakePiece = std::function<at::Tensor()>;
using PieceSink = std::function<void(const MakePiece&)>;
/// Passes a tensor's elements on, in order and in pieces. All processes run it.
using PieceStream = std::function<void(const PieceSink&)>;
/// Runs work on the files, in the process that writes them.
using OnDisk = std::function<void(const std::function<void()>&)>;

struct ExportedTensor {
  TensorSpec spec;
  PieceStream stream;
  bool is_parameter = true;
};

/// Reads a frozen parameter from the base's files. Unless its values have `fingerprint`, the last
/// piece throws an error that ends with `remedy`.
PieceStream stream_from_base(const StoredParts& stored, std::uint64_t fingerprint,
                             const std::string& remedy);

/// Merges, renames, splits and writes `tensors` as `options` say. They have the model's names.
void write_export(std::vector<ExportedTensor> tensors, const Manifest::Base& base,
                  const std::filesystem::path& folder, const ExportOptions& options,
                  const OnDisk& on_disk);

/// Throws if a parameter's values are not finite, or a buffer's are NaN.
void check_values(const std::string& name, const at::Tensor& values, bool is_parameter);

}  // namespace tandem::detail
