#pragma once

#include <string>

#include "plan/plan.h"

namespace tandem::detail::cost {

std::string plan_text(const Plan& plan);
std::string plan_json(const Plan& plan);

}  // namespace tandem::detail::cost
