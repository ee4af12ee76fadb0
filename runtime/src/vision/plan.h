#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "tandem/transforms.h"
#include "vision/image.h"

namespace tandem::vision::detail {

/// What a pass does in one direction: it takes a part of its input, scales that, looks at the
/// result through a window, and may mirror what it sees.
struct Axis {
  explicit Axis(int input) : taken(input), scaled(input), high(input), length(input) {}

  /// Narrows or widens the output to `count` pixels from `first` on.
  void crop(int first, int count);
  /// Only for an axis that is neither scaled nor padded yet.
  void resize(int count);
  bool is_scaled() const { return scaled != taken; }
  bool is_padded() const { return shown() != length; }
  int shown() const { return high - low; }
  /// The black pixels at the start of the output.
  int leading() const { return mirrored ? offset + length - high : low - offset; }
  /// Where a position in the input ends up; with `clip`, at the nearest place that is shown.
  double map(double position, bool clip) const;

  int start = 0;
  int taken;
  int scaled;
  // In the scaled part: [low, high) is shown, and the window is [offset, offset + length).
  int low = 0;
  int high;
  int offset = 0;
  int length;
  bool mirrored = false;
};

struct Pass {
  explicit Pass(Extent input) : x(input.width), y(input.height) {}
  Extent output() const { return {x.length, y.length}; }

  Axis x;
  Axis y;
};

struct Hole {
  Rect rect;
  bool is_after_normalize = false;
};

/// The corners of a box.
struct Corners {
  float left = 0;
  float top = 0;
  float right = 0;
  float bottom = 0;
};

/// What transforms do to one image, with all their random choices made. It takes one pass, unless
/// an image is scaled after it was scaled or padded.
struct Plan {
  /// `transforms` have passed `check_transforms`, and outlive the plan.
  Plan(std::span<const Transform> transforms, Extent input, std::uint64_t seed);

  Extent output() const { return passes.back().output(); }
  /// The part of a box that is still seen, if any.
  std::optional<Corners> map(const Corners& box) const;
  void map_point(float& x, float& y) const;
  /// Whether left and right have changed places in the end.
  bool mirrors() const;

  std::vector<Pass> passes;
  std::vector<Hole> holes;
  const Normalize* normalize = nullptr;
};

/// Throws unless the transforms' values and order are valid for images of so many channels.
void check_transforms(std::span<const Transform> transforms, int channels);
/// The size of the transforms' output, if it is the same for every input.
std::optional<Extent> fixed_output(std::span<const Transform> transforms);

}  // namespace tandem::vision::detail
