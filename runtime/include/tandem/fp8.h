#pragma once

#include <torch/nn/module.h>

#include <vector>

// Which weights an engine with `EngineOptions::fp8` may keep in FP8. `shard` reads these marks.
// They do nothing without that option, nor in the root. The calls are local, but all ranks make the
// same ones.
namespace tandem {

/// Declares that these matrices, of shapes [out, in] with one `in`, are used only as weights of the
/// linear layers of `tandem::nn`, joined in this order. They share one scale. In a unit that holds
/// them in FP8, any other use of their values throws, except inside `engine.edit`.
///
/// It replaces a matrix's earlier mark. `nn::Linear` and `nn::SwiGLU` mark their own weights.
/// Throws if an engine has one of them already.
void allow_fp8(const std::vector<at::Tensor>& weights);

/// Removes the mark, so that the weight stays in bf16.
void forbid_fp8(const at::Tensor& weight);
/// Removes those of all parameters under `module`.
void forbid_fp8(const torch::nn::Module& module);

/// Whether it has a mark, whatever an engine makes of that.
bool allows_fp8(const at::Tensor& weight);

}  // namespace tandem
