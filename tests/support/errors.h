#pragma once

#include <gmock/gmock.h>

#include <exception>
#include <functional>
#include <initializer_list>
#include <string>

#include "tandem/error.h"

namespace tandem::test {

/// Whether `action` throws an `Expected` whose message has all of `words`.
template <typename Expected = Error>
testing::AssertionResult refuses(const std::function<void()>& action,
                                 std::initializer_list<std::string> words) {
  try {
    action();
  } catch (const Expected& error) {
    const std::string message = error.what();
    for (const auto& word : words) {
      if (message.find(word) == std::string::npos) {
        return testing::AssertionFailure() << "'" << word << "' is not in: " << message;
      }
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace tandem::test
