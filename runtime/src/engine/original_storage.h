#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "engine/parameter.h"

namespace tandem::detail {

/// The storages that parameters had before they were sharded, as far as the program still has views
/// of them. In plain libtorch such a view follows its parameter. Here it is correct until the
/// weights first change, and any use of it throws from then on.
class OriginalStorage {
 public:
  /// Before `parameters` are sharded.
  void add(const std::vector<Parameter>& parameters);
  /// Once all are sharded and named.
  void set_names(const std::vector<Parameter*>& parameters);
  /// Throws if a view has been written to.
  void check() const;
  enum Changed : std::uint8_t { kTrained, kAll };
  /// Makes the views of the parameters that have changed throw.
  void invalidate(Changed changed);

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
