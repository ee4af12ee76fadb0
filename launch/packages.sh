# shellcheck shell=bash
# Sourced by launch/setup: the compiler, MPI and libraries, from the system or from conda-forge.
: "${cache:?}" "${for_tests:?}" "${for_full:?}" "${for_lint:?}"

has_program() { command -v "$1" >/dev/null; }
has_header() { echo "#if !__has_include(<$1>)
#error
#endif" | "${CXX:-c++}" -E -x c++ - >/dev/null 2>&1; }
has_mpi() { has_program mpirun && has_program mpicc; }
has_venv() { python3 -c 'import ensurepip, venv' 2>/dev/null; }

conda=$cache/conda
conda_tool=''
# In a shell that has been set up for them, these are functions, and the variables name the programs.
for tool in micromamba "${MAMBA_EXE:-}" mamba conda "${CONDA_EXE:-}"; do
  if [[ -z $conda_tool ]] && has_program "$tool"; then conda_tool=$tool; fi
done

missing=() welcome=() conda_packages=()
need() { # Debian's packages, conda-forge's, then the check
  local debian forge
  read -ra debian <<<"$1"
  read -ra forge <<<"$2"
  shift 2
  conda_packages+=("${forge[@]}")
  $from_conda || "$@" || missing+=("${debian[@]}")
}

list_packages() {
  # The torch wheel needs glibc 2.28.
  need g++ 'gxx=13 sysroot_linux-64=2.28' has_program "${CXX:-c++}"
  need cmake cmake has_program cmake
  need ninja-build ninja has_program ninja
  need python3-venv python=3.12 has_venv
  need libspdlog-dev spdlog has_header spdlog/spdlog.h
  need libcli11-dev cli11 has_header CLI/CLI.hpp
  need libtomlplusplus-dev tomlplusplus has_header toml++/toml.h
  need nlohmann-json3-dev nlohmann_json has_header nlohmann/json.hpp
  need libxxhash-dev xxhash has_header xxhash.h
  need zlib1g-dev zlib has_header zlib.h
  need libcurl4-openssl-dev libcurl has_header curl/curl.h
  need libjpeg-dev libjpeg-turbo has_header jpeglib.h
  need libpng-dev libpng has_header png.h
  need libwebp-dev libwebp-base has_header webp/decode.h
  need libpugixml-dev pugixml has_header pugixml.hpp
  if [[ -n ${MPI_HOME:-} ]]; then
    [[ -x $MPI_HOME/bin/mpirun ]] || fail "MPI_HOME is '$MPI_HOME', which has no bin/mpirun"
  else
    need 'libopenmpi-dev openmpi-bin' openmpi=4.1 has_mpi
  fi
  if $for_tests; then need 'libgtest-dev libgmock-dev' 'gtest gmock' has_header gmock/gmock.h; fi
  if $for_lint; then need shellcheck shellcheck has_program shellcheck; fi
  [[ $(uname -m) != aarch64 ]] || conda_packages=("${conda_packages[@]/linux-64/linux-aarch64}")

  # No reason to stop: the tests and benchmarks that need these say so.
  if $for_tests && ! has_program ip; then welcome+=(iproute2); fi
  if $for_full && ((EUID == 0)) && ! has_program sbatch; then
    welcome+=(slurmctld slurmd slurm-client munge)
  fi
}

conda_install() { # a prefix, then the packages
  local verb=create
  [[ ! -d $1/conda-meta ]] || verb=install
  "$conda_tool" "$verb" --quiet --yes --prefix "$1" --override-channels --channel conda-forge "${@:2}" >/dev/null
}

# All from there, since its libraries are built for its own compiler and C++ library.
install_from_conda() {
  local package absent=()
  for package in "${conda_packages[@]}"; do
    grep -qxF "$package" "$conda/installed" 2>/dev/null || absent+=("$package")
  done
  ((${#absent[@]})) || return 0
  [[ -n $conda_tool ]] || fail "there is no micromamba, mamba or conda to install ${absent[*]}"
  [[ $conda != *[[:space:]]* ]] ||
    fail "conda's compiler cannot live in '$conda'; set TANDEM_CACHE to a path without spaces"
  say "installing ${absent[*]} from conda-forge into $conda"
  conda_install "$conda" "${conda_packages[@]}" || fail "$conda_tool could not install them"
  printf '%s\n' "${absent[@]}" >>"$conda/installed"
}

apt_command() { echo "apt-get update -qq && apt-get install -y -qq --no-install-recommends $*"; }

apt_install() {
  local as_root=()
  ((EUID == 0)) || as_root=(sudo -n)
  say "$(apt_command "$@")"
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive sh -c "$(apt_command "$@")" >/dev/null
}

can_use_apt() { has_program apt-get && { ((EUID == 0)) || sudo -n true 2>/dev/null; }; }

# Leaves $from_conda true if the packages are those in $conda. That choice holds while it exists.
install_packages() {
  if [[ -f $conda/installed ]]; then from_conda=true; fi
  list_packages
  if ((${#missing[@]})) && ! can_use_apt; then
    local way="Install your system's equivalents of these Debian packages: ${missing[*]}"
    if has_program apt-get; then way="Run this, then try again:"$'\n'"  sudo sh -c '$(apt_command "${missing[@]}")'"; fi
    [[ -n $conda_tool ]] ||
      fail "system packages are missing. $way"$'\n'"Or, without root, put micromamba, mamba or conda on the PATH."
    say "${missing[*]}: missing, and not to be had from apt"
    from_conda=true
  fi

  if $from_conda; then
    install_from_conda
  elif ((${#missing[@]})); then
    has_program ccache || missing+=(ccache)
    apt_install "${missing[@]}"
  fi
  if ((${#welcome[@]})) && can_use_apt; then
    apt_install "${welcome[@]}" || say "${welcome[*]} cannot be had"
  fi
}
