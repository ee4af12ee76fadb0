#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace tandem::detail {

class Unit;

/// A moment in forward or backward, for an observer that measures a step.
struct PassEvent {
  enum class Kind : std::uint8_t {
    kPause,        // the model's own work stops: the engine is about to gather, reduce or wait
    kCall,         // `unit` is bound and its forward is about to run; `tensors` are its inputs
    kReturn,       // that forward has returned, and its graph is whole; `tensors` are its outputs
    kCallEnd,      // its gate is installed, which has freed the graph if it is `recomputed`
    kBackward,     // this engine's backward is about to start autograd
    kGate,         // `unit` is bound for its part of backward
    kGradient,     // autograd has made the gradient in `tensors`, of a parameter of `unit`
    kBackwardEnd,  // autograd has returned
  };

  Kind kind;
  const Unit* unit = nullptr;
  at::TensorList tensors;
  bool recomputed = false;
};

}  // namespace tandem::detail
