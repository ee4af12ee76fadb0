// The kernels that exist in every format.
#include "kernels/cuda/prelude.cu"
#include "kernels/cuda/cross_entropy.cu"
#include "kernels/cuda/experts.cu"
#include "kernels/cuda/gate.cu"
#include "kernels/cuda/norm.cu"
#include "kernels/cuda/qk_norm.cu"
#include "kernels/cuda/rotary.cu"
#include "kernels/cuda/routing.cu"
