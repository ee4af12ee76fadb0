#pragma once

#include <exception>
#include <string>

namespace tandem::detail {

/// An exception's message, without the stack trace that libtorch appends to its own.
std::string cause_of(const std::exception_ptr& exception);

/// Makes an exception that nobody catches end the job with the rank and the cause.
void report_uncaught_exceptions();

/// Says which rank is leaving after an error, unless tandem::run is there to say it with the cause.
void report_leaving(int rank);

}  // namespace tandem::detail
