// What FlashAttention's packed form takes and promises, for CPU tensors. It shows whether that call
// gets the right arguments, and nothing about its kernels.
#include <ATen/ATen.h>
#include <torch/library.h>

#include "tandem/error.h"

namespace tandem::test {
namespace {

// The places of its arguments, to which later versions of libtorch add.
enum Argument : std::uint8_t {
  kQuery,
  kKey,
  kValue,
  kQueryBounds,
  kKeyBounds,
  kLongestQuery,
  kLongestKey,
  kDropout,
  kCausal,
  kDebugMask,
  kScale,
  kWindowLeft,
  kWindowRight
};

void packed_attention(const c10::OperatorHandle& call, torch::jit::Stack* stack) {
  const auto in = torch::jit::pop(*stack, call.schema().arguments().size());
  const auto bounds = in[kQueryBounds].toTensor();
  const auto lengths = bounds.diff();
  const auto tokens = in[kQuery].toTensor().size(0);
  bool is_valid =
      bounds.scalar_type() == at::kInt && bounds.equal(in[kKeyBounds].toTensor()) &&
      bounds[0].item<int>() == 0 && bounds[-1].item<int>() == tokens &&
      lengths.max().item<int>() <= std::min(in[kLongestQuery].toInt(), in[kLongestKey].toInt());
  std::vector<at::Tensor> heads;
  for (const int place : {kQuery, kKey, kValue}) {
    const auto& x = in[place].toTensor();
    is_valid = is_valid && x.dim() == 3 && x.element_size() == 2 && x.stride(2) == 1 &&
               x.size(2) % 8 == 0 && x.size(2) <= 256 && x.storage_offset() % 8 == 0;
    const auto group = in[kQuery].toTensor().size(1) / x.size(1);
    heads.push_back(x.to(at::kFloat).transpose(0, 1).repeat_interleave(group, 0));
  }
  if (!is_valid) throw Error("FlashAttention would refuse these arguments");

  const auto document = at::repeat_interleave(lengths);
  const auto behind = at::arange(tokens).unsqueeze(1) - at::arange(tokens);
  const auto left = in[kWindowLeft].toOptional<std::int64_t>().value_or(tokens);
  const auto right =
      in[kCausal].toBool() ? 0 : in[kWindowRight].toOptional<std::int64_t>().value_or(tokens);
  const auto seen = (document.unsqueeze(1) == document) & (behind <= left) & (behind >= -right);
  const auto scores = heads[0].matmul(heads[1].mT()) * in[kScale].toDouble();
  const auto y = scores.masked_fill(~seen, -INFINITY).softmax(-1).matmul(heads[2]);
  stack->emplace_back(y.transpose(0, 1).contiguous().type_as(in[kQuery].toTensor()));
  for (std::size_t i = 1; i < call.schema().returns().size(); ++i)
    stack->emplace_back(at::empty({0}));
}

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
TORCH_LIBRARY_IMPL(aten, AutogradCPU, library) {
  library.impl("_flash_attention_forward",
               torch::CppFunction::makeFromBoxedFunction<packed_attention>());
}

}  // namespace
}  // namespace tandem::test
