#include <algorithm>
#include <atomic>
#include <cstdint>
#include <string>

#include "engine/declaration.h"
#include "engine/module_tree.h"
#include "tandem/error.h"
#include "tandem/fp8.h"

namespace tandem {
namespace {

void remove_fp8_mark(const at::Tensor& weight, const std::string& what) {
  if (allows_fp8(weight) || !weight.defined())
    detail::declaration_for("forbid_fp8", weight, what).fp8_mark = {};
}

}  // namespace

void allow_fp8(const std::vector<at::Tensor>& weights) {
  std::vector<detail::Declaration*> declarations;
  for (const auto& weight : weights) {
    const auto what = detail::concat("weight number ", declarations.size() + 1);
    auto* declaration = &detail::declaration_for("allow_fp8", weight, what);
    if (weight.dim() != 2 || weight.size(1) != weights.front().size(1)) {
      throw Error("[allow_fp8] ", what, " has shape ", weight.sizes(),
                  "; pass matrices of shapes [out, in], all with the same in");
    }
    if (std::ranges::count(declarations, declaration) > 0)
      throw Error("[allow_fp8] ", what, " is in the list twice; pass each once");
    declarations.push_back(declaration);
  }
  static std::atomic<std::uint64_t> groups = 0;
  detail::Fp8Mark mark{.group = ++groups};
  for (auto* declaration : declarations) {
    declaration->fp8_mark = mark;
    ++mark.position;
  }
}

void forbid_fp8(const at::Tensor& weight) { remove_fp8_mark(weight, "the weight"); }

void forbid_fp8(const torch::nn::Module& module) {
  detail::walk_tensors(module, [](const detail::TensorVisit& member) {
    if (member.shardable) remove_fp8_mark(member.tensor, "'" + member.name + "'");
  });
}

bool allows_fp8(const at::Tensor& weight) { return static_cast<bool>(detail::fp8_mark(weight)); }

}  // namespace tandem
