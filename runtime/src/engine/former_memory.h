#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "engine/parameter.h"

namespace tandem::detail {

/// The memory that parameters had before they were sharded, where views from that time still use
/// it. In plain libtorch such a view follows its parameter. Here it is right until the weights
/// first change, and refuses every use from then on.
class FormerMemory {
 public:
  /// Before `parameters` are sharded.
  void note(const std::vector<Parameter>& parameters);
  /// Once all are sharded and named.
  void name(const std::vector<Parameter*>& parameters);
  /// Throws if a view has been written to.
  void check() const;
  enum Changed : std::uint8_t { kTrained, kAll };
  void expire(Changed changed);

 private:
  struct Memory {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    std::size_t sharded_bytes = 0;
    std::vector<at::Tensor> parameters;
    std::string name;
    c10::VariableVersion counter{c10::VariableVersion::DISABLED};
    std::uint32_t version = 0;
  };

  std::unordered_map<const c10::StorageImpl*, Memory> memories_;
};

}  // namespace tandem::detail
