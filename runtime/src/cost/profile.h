#pragma once

#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "cost/workload.h"

// One measured forward and backward of a model: its file, and its scaling to other jobs.
namespace tandem::detail::cost {

/// A profile's "format", and the bytes that its file starts with.
inline constexpr std::string_view kProfileFormat = "tandem-profile";
inline constexpr std::string_view kProfileSignature = R"({"format":"tandem-profile")";

struct Profile {
  /// A stretch of the model's own code, between two of the engine's. Bytes count from its start.
  struct Span {
    struct Peak {
      double bytes;
      /// The part that was weights' gradients, which does not grow with the batch.
      double fixed;
    };

    double seconds = 0;
    double change = 0;
    std::vector<Peak> peaks;
  };

  struct UnitCall {
    /// -1 if it has no weights.
    int unit = -1;
    bool recomputed = false;
    bool has_backward = false;
    /// What its graph held, and recomputation frees at its end.
    double graph_bytes = 0;
    /// Inputs that were freed before backward, which recomputation would keep.
    double freed_input_bytes = 0;
    Span forward;
    /// From its end to the next call, or to backward.
    Span after;
    /// From its gate to the next, or to the end of backward.
    Span backward;
  };

  Measurement measurement;
  Weights root;
  std::vector<Weights> units;
  /// Up to the first call.
  Span before;
  std::deque<UnitCall> calls;
  /// Backward, up to the first gate.
  Span head;
};

std::string profile_text(const Profile& profile);
/// Its errors leave naming the file to the caller.
Profile parse_profile(std::string_view text);

/// Times and activations are taken to grow in proportion to the samples.
Model profiled_model(Profile profile);

}  // namespace tandem::detail::cost
