#pragma once

#include <array>
#include <variant>
#include <vector>

namespace tandem::vision {

/// A height and a width in pixels, or one number, which means what it does in torchvision.
struct Size {
  // NOLINTNEXTLINE(google-explicit-constructor)
  Size(int side) : height(side), width(side), is_one_number(true) {}
  Size(int rows, int columns) : height(rows), width(columns), is_one_number(false) {}

  int height;
  int width;
  bool is_one_number;
};

/// Scales bilinearly, with antialiasing. One number is the shorter side, and keeps the aspect.
struct Resize {
  Size size;
};

/// Keeps the middle. An image that is too small is padded with black.
struct CenterCrop {
  Size size;
};

/// Adds `padding` black pixels on every side, then keeps a random part.
struct RandomCrop {
  Size size;
  int padding = 0;
};

/// Keeps a part of random area and aspect, and scales it to `size`.
struct RandomResizedCrop {
  Size size;
  /// The least and the most area, as a share of the image's.
  std::array<double, 2> scale = {0.08, 1};
  /// The least and the most width over height.
  std::array<double, 2> ratio = {3.0 / 4, 4.0 / 3};
};

/// Mirrors left and right. Left and right landmarks change places.
struct RandomFlip {
  double probability = 0.5;
};

/// Sets a rectangle around a random pixel to 0: black before `Normalize`, the mean after it.
struct Cutout {
  Size size;
  double probability = 1;
};

/// Makes (value - mean) / std of values from 0 to 1. Give one number, or one for each channel.
struct Normalize {
  std::vector<double> mean;
  std::vector<double> std;
};

/// Transforms apply in the order given. Resizing and cropping come before `Cutout` and `Normalize`.
using Transform =
    std::variant<Resize, CenterCrop, RandomCrop, RandomResizedCrop, RandomFlip, Cutout, Normalize>;

}  // namespace tandem::vision
