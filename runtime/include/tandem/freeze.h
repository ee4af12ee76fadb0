#pragma once

#include <torch/nn/module.h>

#include <string>

#include "tandem/name_patterns.h"

// What an engine is told of single parameters, before `shard` or `attach` takes them. The calls are
// local, but all ranks make the same ones.
namespace tandem {

/// Freezes a floating-point parameter for good. An engine stores it once, sharded, in the dtype
/// that it computes in, with no fp32 copy, gradient or reduction. It is not among
/// `engine.parameters()` and in no checkpoint; `import_weights` and `engine.edit` can still write
/// it.
///
/// It turns `requires_grad` off, and turning that on again is an error. For a parameter that will
/// be trained later, call `requires_grad_(false)` instead. Throws if an engine has the parameter
/// already, unless it is frozen.
void freeze(const at::Tensor& parameter);
/// Freezes all floating-point parameters under `module`.
void freeze(const torch::nn::Module& module);
/// Freezes those whose names match; a tied one if any of its names does. `prefix`, such as
/// "layers.3.", goes before each name, for a module that is not yet part of its model. It may be
/// called for each unit before `shard`, and again for the model before `attach`. Then call
/// `patterns.check_all_matched()`.
void freeze(const torch::nn::Module& module, NamePatterns& patterns,
            const std::string& prefix = "");

/// Whether `freeze` was called on it, and not just `requires_grad_(false)`.
bool is_frozen(const at::Tensor& parameter);

/// Declares that the model computes with `weight` + `scale` · `b` · `a`, as LoRA does. They are its
/// parameters, of shapes [out, in], [rank, in] and [out, rank]. Exports can then merge the three,
/// checkpoints record the scale, and imports accept files without adapters. The layers of
/// `tandem::nn` apply it wherever they are given `weight`. It freezes nothing.
void declare_adapter(const at::Tensor& weight, const at::Tensor& a, const at::Tensor& b,
                     double scale);

}  // namespace tandem
