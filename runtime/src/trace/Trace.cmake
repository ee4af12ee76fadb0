# Timelines as files, and measurements of a step.
tandem_sources(tandem_plain trace.cpp)
tandem_sources(tandem_runtime out_of_memory.cpp step_profile.cpp)
