"""NumPy behind the interfaces of the NVIDIA libraries that the back end calls."""

from simulator.libraries.blas import Cublas, CublasLt
from simulator.libraries.dnn import Cudnn
from simulator.libraries.fft import Cufft
from simulator.libraries.nccl import Nccl
from simulator.libraries.solver import Cusolver

LIBRARIES = {
    "cublas": Cublas,
    "cublasLt": CublasLt,
    "cudnn": Cudnn,
    "cufft": Cufft,
    "cusolverDn": Cusolver,
    "nccl": Nccl,
}
