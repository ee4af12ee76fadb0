# Muon, whose matrices are orthogonalised whole, each on one rank.
tandem_sources(tandem_runtime matrices.cpp muon.cpp newton_schulz.cpp orthogonalizer.cpp round.cpp)
