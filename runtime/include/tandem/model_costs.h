#pragma once

#include <memory>

namespace tandem {
namespace detail::cost {
struct Model;
}

/// What the planner knows of a model. `tandem::models` makes it, for the decoder or from a file. It
/// is empty for a model of which nothing is known.
struct ModelCosts {
  /// For Tandem's own use.
  std::shared_ptr<const detail::cost::Model> model;
};

}  // namespace tandem
