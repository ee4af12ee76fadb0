#include <png.h>
#include <torch/types.h>

#include <filesystem>
#include <set>
#include <string>
#include <vector>

#include "support/errors.h"
#include "support/folder.h"
#include "support/job.h"
#include "tandem/collectives.h"
#include "tandem/data_loader.h"
#include "tandem/vision.h"
#include "vision/workers.h"

namespace tandem::test {
namespace {

using vision::ImageDataset;

constexpr int kSide = 16;

/// A PNG whose pixels count up from `first`, so that a crop's first pixel tells its place.
std::string counting_png(int first, png_uint_32 format) {
  std::string pixels;
  for (int i = 0; i < kSide * kSide; ++i) {
    pixels.append(PNG_IMAGE_PIXEL_CHANNELS(format), static_cast<char>(first + i));
  }
  png_image image{.version = PNG_IMAGE_VERSION, .width = kSide, .height = kSide, .format = format};
  std::string bytes(4096, '\0');
  png_alloc_size_t size = bytes.size();
  EXPECT_TRUE(png_image_write_to_memory(&image, bytes.data(), &size, 0, pixels.data(), 0, nullptr));
  return bytes.substr(0, size);
}

/// Each image is a class of its own. They are colour, grey and RGBA in turns.
struct Images : Folder {
  explicit Images(int count) {
    constexpr png_uint_32 kFormats[] = {PNG_FORMAT_RGB, PNG_FORMAT_GRAY, PNG_FORMAT_RGBA};
    for (int i = 0; i < count; ++i) write(name(i), counting_png(i, kFormats[i % 3]));
  }
  static std::string name(int index) { return std::to_string(100 + index) + "/image.png"; }
};

/// For each label, how often it counted in one loop on any rank, and the sum of its first pixels.
torch::Tensor tally(DataLoader& loader, std::int64_t size) {
  const auto sums = torch::zeros({2, size});
  for (auto& step : loader) {
    for (auto& batch : step) {
      const auto first = (batch["image"].flatten(1).select(1, 0) * 255).round();
      sums.index_add_(1, batch["label"], torch::stack({batch.weights(), first * batch.weights()}));
    }
  }
  all_reduce(world(), sums);
  return sums;
}

TEST(ImageDataset, CheckpointsRecordAllFilesOfASmallSetAndAnEvenSampleOfALargeOne) {
  const Images images(3);
  EXPECT_EQ(ImageDataset(images.path(), {}).data_files().size(), 3);

  for (int i = 10'000; i < 29'996; ++i) {
    std::filesystem::create_hard_link(images.path() / Images::name(1),
                                      images.path() / "101" / (std::to_string(i) + ".png"));
  }
  const auto files = ImageDataset(images.path(), {}).data_files();
  ASSERT_EQ(files.size(), 10'000);
  EXPECT_EQ(files.front().path, images.path() / Images::name(0));
  EXPECT_EQ(files[5000].path, images.path() / "101/19999.png");
  EXPECT_EQ(files.back().path, images.path() / Images::name(2));
}

TEST(ImageDataset, CropsDependOnSeedEpochAndSampleButNotOnThreadsOrBatches) {
  const Images images(24);
  const ImageDataset dataset(images.path(), {.transforms = {vision::RandomCrop{4}}});
  const auto places = [&](std::uint64_t seed, int workers, std::int64_t batch) {
    DataLoader loader(world(), dataset, {.global_batch = batch, .seed = seed, .workers = workers});
    std::vector<torch::Tensor> epochs(3);
    for (auto& epoch : epochs) epoch = tally(loader, 24)[1] - torch::arange(24);
    return torch::stack(epochs);
  };
  const auto first = places(1, 0, 6);
  EXPECT_TRUE(first.equal(places(1, 4, 12)));
  const auto share_equal = [](const torch::Tensor& a, const torch::Tensor& b) {
    return a.eq(b).to(torch::kFloat).mean().item<float>();
  };
  EXPECT_LT(share_equal(first, places(2, 0, 6)), 0.2) << "another seed";
  EXPECT_LT(share_equal(first, first.roll(1, 0)), 0.2) << "another epoch";
  EXPECT_LT(share_equal(first, first.roll(1, 1)), 0.2) << "another sample";
}

TEST(ImageDataset, ABadFileStopsTheLoaderAndIsNamed) {
  for (const std::string fault : {"empty", "cut off", "No such file"}) {
    const Images images(6);
    const ImageDataset dataset(images.path());
    for (int i = 3; i < 6; ++i) {  // one for each of up to three ranks
      const auto file = images.path() / Images::name(i);
      std::filesystem::resize_file(file, fault == "empty" ? 0 : 60);
      if (fault == "No such file") std::filesystem::remove(file);
    }
    DataLoader loader(world(), dataset, {.global_batch = 3, .shuffle = false});
    const auto drain = [&] {
      for (auto& step : loader) {
        for (auto& batch : step) EXPECT_LT(batch["label"].max().item<int>(), 3);
      }
    };
    EXPECT_TRUE(refuses(drain, {images.path().string(), "/image.png", fault}));
  }
}

TEST(ImageDataset, BadFilesOnOneRankAreSkippedAndCountedWithTheRanksInStep) {
  const Images images(18);
  // The first of each step, which goes to rank 0.
  std::filesystem::resize_file(images.path() / Images::name(0), 0);
  std::filesystem::resize_file(images.path() / Images::name(6), 60);
  const ImageDataset dataset(images.path());
  std::filesystem::remove(images.path() / Images::name(12));

  DataLoader loader(world(), dataset, {.global_batch = 6, .shuffle = false, .max_bad_samples = 3});
  const auto good = (torch::arange(18) % 6 != 0).to(torch::kFloat);
  EXPECT_TRUE(tally(loader, 18).equal(torch::stack({good, good * torch::arange(18)})));
  EXPECT_EQ(loader.skipped(), world().rank() == 0 ? 3 : 0);
}

TEST(ImageDataset, ASplitIsSpreadOverTheClassesAndLosesNoSample) {
  const Images images(20);
  const ImageDataset whole(images.path());
  const auto [most, rest] = whole.split(0.2);
  std::vector<std::int64_t> aside(rest.size());
  for (std::int64_t i = 0; i < rest.size(); ++i) aside[i] = rest.label(i).value_or(-1);
  EXPECT_THAT(aside, testing::ElementsAre(0, 5, 10, 18));

  const LoaderOptions options{.global_batch = 3, .last_batch = LastBatch::kFill};
  DataLoader first(world(), most, options);
  DataLoader second(world(), rest.with({vision::CenterCrop{kSide}}), options);
  EXPECT_TRUE((tally(first, 20) + tally(second, 20))
                  .equal(torch::stack({torch::ones(20), torch::arange(20.0)})));
  EXPECT_EQ(std::set({whole.fingerprint(), most.fingerprint(), rest.fingerprint()}).size(), 3);
  EXPECT_EQ(rest.fingerprint(), "images da7afd19b091e8fc part d84eec9b89880e75")
      << "checkpoints hold this";
  EXPECT_TRUE(refuses([&] { whole.split(1); }, {"fraction", "between 0 and 1"}));
  EXPECT_TRUE(refuses([&, part = rest] { part.label(4); }, {"no sample 4 in 4"}));
}

TEST(ImageDataset, BoxesArePaddedToTheMostInTheBatch) {
  const Folder folder;
  folder.write("a.png", counting_png(0, PNG_FORMAT_RGB));
  const auto annotations = folder.write("boxes.json", R"({
    "images": [{"id": 1, "file_name": "a.png"}, {"id": 2, "file_name": "a.png"}],
    "categories": [{"id": 7, "name": "cat"}],
    "annotations": [{"image_id": 1, "category_id": 7, "bbox": [1, 2, 3, 4]},
                    {"image_id": 1, "category_id": 7, "bbox": [20, 20, 3, 4]}]})");
  const ImageDataset dataset(folder.path(),
                             {.transforms = {vision::RandomFlip{1}}, .annotations = annotations});
  DataLoader loader(
      world(), dataset,
      {.global_batch = 2 * world().size(), .shuffle = false, .last_batch = LastBatch::kWrap});
  const auto& batch = *loader.begin()->begin();
  EXPECT_TRUE(batch["boxes"].equal(torch::tensor({{{12., 2., 15., 6.}}, {{0., 0., 0., 0.}}})));
  EXPECT_TRUE(batch["labels"].equal(torch::tensor({{0}, {-1}})));
  EXPECT_TRUE(batch.lengths("boxes").equal(torch::tensor({1, 0})));
}

TEST(LoadImage, FillsATensorOfTheRightShapeAndRefusesOthers) {
  const Images images(1);
  const auto file = images.path() / Images::name(0);
  const auto image = torch::empty({3, kSide, kSide});
  vision::load_image(file, {vision::RandomFlip{1}}, 0, image);
  EXPECT_TRUE(image[2].equal(torch::arange(256.0).view({kSide, kSide}).flip(1) / 255));
  EXPECT_TRUE(refuses([&] { vision::load_image(file, {vision::Resize{8}}, 0, image); },
                      {"image.png", "8 x 8 pixels, not 16 x 16"}));
  EXPECT_TRUE(
      refuses([&] { vision::load_image(file, {}, 0, image.transpose(1, 2)); }, {"contiguous"}));
}

TEST(ImageWorkers, GetTheCoresThatTrainingLeaves) {
  using vision::detail::workers_for;
  EXPECT_EQ(workers_for(16, DeviceKind::kCuda, 16), 14);
  EXPECT_EQ(workers_for(16, DeviceKind::kCuda, 1), 14);
  EXPECT_EQ(workers_for(1, DeviceKind::kCuda, 1), 2);
  EXPECT_EQ(workers_for(192, DeviceKind::kCuda, 192), 32);
  EXPECT_EQ(workers_for(16, DeviceKind::kCpu, 16), 2);
  EXPECT_EQ(workers_for(16, DeviceKind::kCpu, 10), 6);
}

}  // namespace
}  // namespace tandem::test
