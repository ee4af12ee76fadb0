# shellcheck shell=bash
# Sourced by a bundle's scripts, with $root at its top. TANDEM_PYTHON names the Python that has torch.
: "${root:?}"
python=${TANDEM_PYTHON:-python3}
if [[ -z ${TANDEM_WHEELS:-} ]]; then
  TANDEM_WHEELS=$("$python" - "$(<"$root/torch-version")" <<'PYTHON'
import importlib.util, pathlib, runpy, sys
found = importlib.util.find_spec("torch")
if found is None:
    sys.exit("bundle: this Python has no torch; set TANDEM_PYTHON to one that has")
folder = pathlib.Path(found.origin).parent
version = runpy.run_path(str(folder / "version.py"))["__version__"]
if version != sys.argv[1]:
    sys.exit(f"bundle: it was built for torch {sys.argv[1]}, but this Python has {version}")
print(folder.parent)
PYTHON
  )
fi
export TANDEM_WHEELS TANDEM_BIN=$root/bin TANDEM_MPIRUN=$root/bin/mpirun
export OPAL_PREFIX=$root/mpi OPAL_PKGDATADIR=$root/mpi/share OPAL_SYSCONFDIR=$root/mpi/etc
export OMPI_MCA_mca_base_component_path=$root/mpi/openmpi PMIX_MCA_mca_base_component_path=$root/mpi/pmix
export OMPI_MCA_plm_rsh_agent=false
export PMIX_PREFIX=$root/mpi PMIX_PKGDATADIR=$root/mpi/pmix-help PMIX_PKGLIBDIR=$root/mpi/pmix PMIX_SYSCONFDIR=$root/mpi/etc
# One host needs neither PMIx's store in shared memory, whose locks and changes of owner fail in
# sandboxes, nor munge, nor compression.
export PMIX_MCA_gds=hash PMIX_MCA_psec=native PMIX_MCA_pcompress_base_silence_warning=1
