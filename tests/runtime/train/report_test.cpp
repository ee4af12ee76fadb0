#include "tandem/train/report.h"

#include <gmock/gmock.h>

#include "io/file.h"
#include "support/errors.h"
#include "support/folder.h"

namespace tandem::test {
namespace {

using testing::HasSubstr;

std::string shown_of_three_steps(const train::ReportOptions& options) {
  testing::internal::CaptureStdout();
  {
    train::Report report(0, options);
    report.start_after(0);
    report.add({.step = 1, .loss = 2.5, .step_ms = 1000, .items_per_s = 8, .own = {{"kl", 2e-7}}});
    report.say("a note");
    report.add({.step = 2, .loss = 2, .validation = {{"fid", 30.5}, {"val_loss", 1.0}}});
    report.add({.step = 3, .loss = 1.5});
  }
  return testing::internal::GetCapturedStdout();
}

TEST(Report, AProgramsOwnMetricsReachTheLogTheFileAndTensorBoard) {
  const Folder folder;
  const auto out = folder.path() / "new";
  const auto shown =
      shown_of_three_steps({.folder = out, .steps = 3, .items = "cats", .bar = false});
  EXPECT_THAT(shown, testing::StartsWith(
                         "step 1/3  loss 2.5000  8 cats/s  0:02 left  kl 2e-07\na note\nstep 2/3"));
  EXPECT_THAT(shown, HasSubstr("\nvalidation fid 30.5000  loss 1.0000\nstep 3/3  loss 1.5000"));
  const auto lines = detail::read_file(out / "metrics.jsonl", 1);
  EXPECT_THAT(lines, HasSubstr(R"("cats_per_s":8.0,"peak_rss_mib":0.0,"kl":2e-07})"));
  EXPECT_THAT(lines, HasSubstr(R"("val_fid":30.5,"val_loss":1.0})"));
  const auto events =
      detail::read_file(*std::filesystem::directory_iterator(out / "tensorboard"), 1);
  EXPECT_THAT(events, testing::AllOf(HasSubstr("\x02kl"), HasSubstr("val_fid")));
}

TEST(Report, PaddingIsShownAndWrittenUnlessTheProgramHasItsOwn) {
  const Folder folder;
  testing::internal::CaptureStdout();
  {
    train::Report report(0, {.folder = folder.path(), .steps = 2, .bar = false});
    report.start_after(0);
    report.add({.step = 1, .padding = 0.25});
    report.add({.step = 2, .own = {{"padding", 7.0}}, .padding = 0});
  }
  EXPECT_THAT(testing::internal::GetCapturedStdout(), HasSubstr("left  padding 0.250\n"));
  EXPECT_THAT(
      detail::read_file(folder.path() / "metrics.jsonl", 1),
      testing::AllOf(HasSubstr(R"(0.0,"padding":0.25})"), HasSubstr(R"(0.0,"padding":7.0})")));
  EXPECT_THAT(
      detail::read_file(*std::filesystem::directory_iterator(folder.path() / "tensorboard"), 1),
      HasSubstr("padding"));
}

TEST(Report, TheBarIsErasedForLinesThatStay) {
  const auto shown = shown_of_three_steps({.steps = 3, .bar = true});
  EXPECT_THAT(shown, testing::StartsWith("\r\x1b[Kstep 1/3 [#######"));
  EXPECT_THAT(shown, HasSubstr("\x1b[A\r\n\r\x1b[Ka note\nstep 2/3  loss 2.0000"));
  EXPECT_THAT(shown, testing::EndsWith("0:00 left\n"));
}

TEST(Report, AKeyThatIsTakenOrUnreadableIsRefusedOnAnyRank) {
  train::Report report(1, {.steps = 3});
  const auto refused = [&](const char* key, const char* reason) {
    return refuses([&] { report.add({.step = 1, .own = {{key, 1.0}}}); }, {reason});
  };
  EXPECT_TRUE(refused("loss", "two metrics called 'loss'"));
  EXPECT_TRUE(refused("step", "two metrics called 'step'"));
  EXPECT_TRUE(refused("mfu", "'mfu' is kept"));
  EXPECT_TRUE(refused("val_loss", "'val_loss' is kept"));
  EXPECT_TRUE(refused("a\nb", "'a?b'"));
  EXPECT_TRUE(
      refuses([&] { report.add_validation(1, {{"a", 1.0}, {"val_a", 2.0}}); }, {"'val_a'"}));
}

}  // namespace
}  // namespace tandem::test
