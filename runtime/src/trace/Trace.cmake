# Timelines as files.
tandem_sources(tandem_plain trace.cpp)
