#include "data/storage/selection.h"

#include "data/storage/address.h"
#include "tandem/error.h"
#include "tandem/log.h"

namespace tandem::detail {

Selection select_files(std::span<const Found> files, std::span<const Role> roles, HeldOut held_out,
                       const std::string& pattern, std::string_view dataset) {
  std::vector<std::size_t> training;
  std::vector<std::size_t> validation;
  std::vector<std::size_t> test;
  for (std::size_t i = 0; i < files.size(); ++i)
    (roles[i] == Role::kTest ? test : is_held_out(roles[i]) ? validation : training).push_back(i);
  const auto& held = validation.empty() ? test : validation;
  if (held.empty()) return {training};
  if (held_out == HeldOut::kPrefer) return {held};

  for (const auto i : held) {
    if (!training.empty() || held_out != HeldOut::kLeaveOut || files[i].is_named) continue;
    throw Error(
        "'", without_secrets(pattern), "' has only validation or test files, such as '",
        without_secrets(files[i].address),
        "'; add training files, or name that file, or the folder of its split, to train on it");
  }
  if (!test.empty() && !(training.empty() && validation.empty())) {
    log::info(concat("[", dataset, "] leaving out ", test.size(), " test file(s), such as '",
                     without_secrets(files[test.front()].address), "'"));
  }
  return training.empty() ? Selection{held} : Selection{training, validation};
}

}  // namespace tandem::detail
